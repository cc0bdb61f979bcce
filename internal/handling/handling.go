// Package handling lets a call find out that a transactional handler made it.
package handling

import "context"

type key struct{}

// InTransaction marks the context of a handler that runs in a transaction. The
// context must end when the handler returns, since it may have been passed on.
func InTransaction(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, ctx) }

// HoldsTransaction reports whether ctx comes from such a handler, which is still running.
func HoldsTransaction(ctx context.Context) bool {
	handler, marked := ctx.Value(key{}).(context.Context)
	return marked && handler.Err() == nil
}

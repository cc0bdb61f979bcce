package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/examples/parcelflow/app"
	"github.com/parcelflow/waybill/examples/parcelflow/order"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// operator may see every tenant.
const operator = "olga"

var access = deadletter.Config{Authorizer: app.Authorize}

// script is a stage with an operator's tools. Its helpers end the script at the first failure, so that steps read as a list.
type script struct {
	*stage
	outbox                    *outbox.Admin
	fulfillment, notification *inbox.Admin
	letters                   *deadletter.Registry
}

// failure is the panic with which a script ends early.
type failure struct{ err error }

func check(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func (s *stage) perform(ctx context.Context, steps func(context.Context, *script)) (err error) {
	ctx, s.abort = context.WithCancel(ctx)
	defer s.abort()
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			if ctx.Err() == nil { // Otherwise it is Ctrl-C, or a service has failed and close says why.
				err = r.err
			}
		default:
			panic(r)
		}
	}()
	db := s.app.DB
	steps(ctx, &script{
		stage:        s,
		outbox:       must(outbox.NewAdmin(db.Order, access)),
		fulfillment:  must(inbox.NewAdmin(db.Fulfillment, access)),
		notification: must(inbox.NewAdmin(db.Notification, access)),
		letters:      must(deadletter.NewRegistry(db.Fulfillment, access)),
	})
	return nil
}

// verify is for state that has settled, so that waiting could not mend it.
func verify[T comparable](what string, want, got T) T {
	if got != want {
		check(fmt.Errorf("stored state is wrong: %s should be [%v], and is [%v]; -log warn may show why", what, want, got))
	}
	return got
}

// await reads stored state until it is what is wanted.
func await[T comparable](ctx context.Context, s *script, what string, want T, read func() T) T {
	deadline := time.Now().Add(s.patience)
	for {
		got := read()
		if got == want {
			return got
		}
		if time.Now().After(deadline) {
			verify(what, want, got)
		}
		check(ctx.Err())
		time.Sleep(20 * time.Millisecond)
	}
}

// expect is await, and prints what it read.
func expect[T comparable](ctx context.Context, s *script, what string, want T, read func() T) {
	confirm(s, what, want, await(ctx, s, what, want, read))
}

// confirm is verify, and prints what was read.
func confirm[T comparable](s *script, what string, want, got T) {
	s.say("   ✓ %-16s %v", what, verify(what, want, got))
}

func (s *script) expectOrder(ctx context.Context, o order.Order, want app.Progress) {
	expect(ctx, s, o.Tenant+"/"+o.ID, want, func() app.Progress { return must(s.app.Progress(ctx, o.Tenant, o.ID)) })
}

func (s *script) expectEvent(ctx context.Context, o order.Order, want outbox.State) {
	expect(ctx, s, eventID(o), want, func() outbox.State { return s.publication(ctx, o).State })
}

// expectLetter waits for Fulfillment's letter about an order.
func (s *script) expectLetter(ctx context.Context, o order.Order, state deadletter.State, cause deadletter.Cause) (letter deadletter.Letter) {
	expect(ctx, s, "dead letter", fmt.Sprintf("%s: %s, %s", o.ID, cause, state), func() string {
		filter := deadletter.Filter{Tenant: o.Tenant, Aggregate: o.ID, Cause: cause}
		letters := must(s.letters.List(ctx, operator, filter, deadletter.Page{})).Letters
		if len(letters) != 1 {
			return fmt.Sprint(len(letters), " letters")
		}
		letter = letters[0]
		return fmt.Sprintf("%s: %s, %s", letter.Stream.Aggregate, letter.Cause, letter.State)
	})
	return letter
}

func (s *script) publication(ctx context.Context, o order.Order) outbox.Publication {
	return must(s.outbox.Publication(ctx, operator, o.Tenant, eventID(o)))
}

func eventID(o order.Order) string { return "evt-" + o.ID[len("ord-"):] }

func (s *script) client(user string) app.Client { return app.Client{URL: s.url, User: user} }

func parcel(country string) order.Request {
	return order.Request{SKU: "teapot", Quantity: 1, Country: country, Email: "customer@example.com"}
}

func (s *script) place(ctx context.Context, user string, request order.Request) order.Order {
	return must(s.client(user).Place(ctx, rand.Text(), request))
}

// placeDuring places an order for Alice, and keeps a fault of the broker on until its event is published.
func (s *script) placeDuring(ctx context.Context, fault *atomic.Bool, request order.Request) order.Order {
	fault.Store(true)
	defer fault.Store(false)
	o := s.place(ctx, "alice", request)
	await(ctx, s, eventID(o), outbox.Published, func() outbox.State { return s.publication(ctx, o).State })
	return o
}

func (s *script) republish(ctx context.Context, o order.Order) {
	must(s.outbox.Republish(ctx, deadletter.Decision{Actor: operator, Reason: "the demo"},
		outbox.RepublishRequest{Tenant: o.Tenant, Aggregate: o.ID}))
}

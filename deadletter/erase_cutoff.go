package deadletter

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/ident"
)

// cutOff is the time up to which an erasure takes events.
type cutOff struct {
	at time.Time
	// byProducer is whether an outbox's clock told that time.
	byProducer bool
}

const idTime = "20060102T150405.000000Z"

// id spells the cut-off out, so that a database that has never heard of the
// erasure can use it. The hash ties it to what it was fixed for.
func (c cutOff) id(scope Filter) string {
	at := c.at.UTC().Format(idTime)
	hash := ident.Of(at, strconv.FormatBool(c.byProducer), scope.Tenant, scope.Aggregate, scope.Source, scope.Topic)
	return fmt.Sprintf("%s-%x", at, hash[:6])
}

// parseErasureID returns the cut-off in id, and the one of scopes that it was fixed for.
func parseErasureID(id string, scopes []Filter) (cutOff, Filter, error) {
	text, _, _ := strings.Cut(id, "-")
	at, err := time.Parse(idTime, text)
	if err != nil {
		return cutOff{}, Filter{}, audit.Invalid("%.64q is not the ID of an erasure: leave it out to start a new one", id)
	}
	for _, scope := range scopes {
		for _, c := range []cutOff{{at, true}, {at, false}} {
			if c.id(scope) == id {
				return c, scope, nil
			}
		}
	}
	return cutOff{}, Filter{}, audit.Invalid(
		"erasure %.64q is mistyped, or is not about %s: give the tenant, aggregate, source and topic that it reported", id, scopes[0])
}

// newCutOff reads the producers' clocks, since those stamp the events, or else
// every database's. It takes the latest, which leaves out no event so far.
func newCutOff(ctx context.Context, sites []*site) (cutOff, error) {
	c := cutOff{byProducer: slices.ContainsFunc(sites, (*site).isProducer)}
	for _, s := range sites {
		if c.byProducer && !s.isProducer() {
			continue
		}
		now, err := s.now(ctx)
		if err != nil {
			return cutOff{}, s.named(err)
		}
		if now.After(c.at) {
			c.at = now
		}
	}
	return c, nil
}

// seal returns once the outbox can get no further event from before the cut-off.
func (s *site) seal(ctx context.Context, at, deadline time.Time) error {
	var now time.Time
	passed, err := await(ctx, deadline, func() (_ bool, err error) {
		now, err = s.now(ctx)
		return !now.Before(at), err
	})
	if err != nil {
		return err
	}
	if !passed {
		return fmt.Errorf("nothing was erased: this outbox's clock is %s behind the cut-off, which another database gave: set the clocks right, or wait longer",
			at.Sub(now).Round(time.Millisecond))
	}
	return s.awaitAppends(ctx, deadline)
}

// awaitAppends waits until the transactions that have appended so far have
// ended. Each holds this lock from before its events get their time.
func (s *site) awaitAppends(ctx context.Context, deadline time.Time) error {
	open, err := s.outwait(ctx, deadline, `l.relation = 'waybill.events'::regclass AND l.mode = 'RowExclusiveLock'`)
	if err != nil || open == "" {
		return err
	}
	return fmt.Errorf("nothing was erased: %s has appended and is still open, so its events would be missed: end it, or wait longer", open)
}

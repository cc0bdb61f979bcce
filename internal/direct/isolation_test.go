package direct_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/parcelflow/waybill/envelope"
)

// many returns an event for each of n streams of a tenant.
func many(tenant string, n int) []envelope.Draft {
	drafts := make([]envelope.Draft, n)
	for i := range drafts {
		drafts[i] = draft(orders, tenant, fmt.Sprint("a", i))
	}
	return drafts
}

func TestAStreamWhoseHandlerHangsHoldsUpNoOther(t *testing.T) {
	s := newService(t)
	var calls atomic.Int32
	hanging, release := context.WithCancel(t.Context())
	defer release()
	s.start(s.consumerThat("ledger", func(ctx context.Context, e event) error {
		if e.AggregateID == "slow" {
			calls.Add(1)
			select {
			case <-hanging.Done():
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return nil
	}, orders))
	for round := 1; round <= 3; round++ {
		s.commit(append(many("tn-a", 10), draft(orders, "tn-a", "slow"))...)
		s.awaitEffects("ledger", 10*round)
	}
	s.awaitPublished()
	assert.Zero(t, s.count(`$.parked`), "the handler has not timed out")
	release()
	s.awaitEffects("ledger", 33)
	assert.EqualValues(t, 3, calls.Load())
}

func TestATenantDoesNotWaitOutAnothersBurst(t *testing.T) {
	s := newService(t)
	const burst = 12_000 // several reads of the log
	s.commit(many("tn-a", burst)...)
	s.commit(draft(orders, "tn-b", "b"))
	s.start(s.consumerThat("ledger", func(context.Context, event) error {
		time.Sleep(20 * time.Millisecond)
		return nil
	}, orders))
	s.await(1, `$.effects WHERE stream LIKE '%tn-b%'`)
	assert.Less(t, s.count(`$.effects`), burst/2)
}

func TestEventsThatAlwaysFailHoldUpNoHealthyOneOfTheirTenant(t *testing.T) {
	s := newService(t)
	s.start(s.consumerThat("ledger", func(_ context.Context, e event) error {
		if e.AggregateID != "healthy" {
			return errors.New("it always fails")
		}
		return nil
	}, orders))
	s.commit(many("tn-a", 200)...)
	s.await(200, `$.parked`)
	s.commit(draft(orders, "tn-a", "healthy"))
	s.awaitEffects("ledger", 1)
}

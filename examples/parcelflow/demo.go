package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/examples/parcelflow/app"
	"github.com/parcelflow/waybill/examples/parcelflow/fulfillment"
	"github.com/parcelflow/waybill/examples/parcelflow/notification"
	"github.com/parcelflow/waybill/examples/parcelflow/order"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// onlyConfirmed is an order that Notification has dealt with and Fulfillment has not.
var onlyConfirmed = app.Progress{Order: order.Accepted, Confirmations: 1, Sent: 1}

func demo(ctx context.Context, s *script) {
	s.app.Fulfillment.BeforeExpress = true
	first := s.stopAfterCommit(ctx)
	s.deliverTwice(ctx, first)
	s.loseAnEvent(ctx)
	s.sendUnknownVersion(ctx)
	s.replay(ctx)
	s.hangAProvider(ctx)
	s.showEvidence(ctx, first)
	s.reconcile(ctx)
}

func (s *script) stopAfterCommit(ctx context.Context) order.Order {
	s.say("\n1. A stop after commit")
	s.say("   Alice of tn-a places an order over HTTP. No relay runs, as if the service died right after COMMIT.")
	o := must(s.client("alice").Place(ctx, "checkout-1", parcel("NL")))
	s.expectOrder(ctx, o, app.Progress{Order: order.Accepted})
	s.expectEvent(ctx, o, outbox.Pending)
	s.say("   The services start, and a new relay finds the event.")
	s.start(ctx)
	s.expectEvent(ctx, o, outbox.Published)
	s.expectOrder(ctx, o, app.Fulfilled)
	return o
}

func (s *script) deliverTwice(ctx context.Context, o order.Order) {
	s.say("\n2. A duplicate delivery")
	s.say("   Alice repeats her request with the same key, and the broker delivers %s a second time.", eventID(o))
	again := must(s.client("alice").Place(ctx, "checkout-1", parcel("NL")))
	confirm(s, "same order", o.ID, again.ID)
	s.republish(ctx, o)
	expectDuplicate := func(admin *inbox.Admin, consumer string) {
		expect(ctx, s, consumer, "saw the duplicate", func() string {
			for _, status := range must(admin.Status(ctx, operator, deadletter.AllTenants)) {
				if status.Consumer == consumer && status.Duplicates > 0 {
					return "saw the duplicate"
				}
			}
			return "saw no duplicate"
		})
	}
	expectDuplicate(s.fulfillment, fulfillment.Consumer)
	expectDuplicate(s.notification, notification.Consumer)
	s.expectOrder(ctx, o, app.Fulfilled)
}

func (s *script) loseAnEvent(ctx context.Context) {
	s.say("\n3. A gap holds one stream, and no other")
	s.say("   The broker loses an order's first event. Its second, the cancellation, arrives.")
	o := s.placeDuring(ctx, &s.broker.losing, parcel("FR"))
	must(s.client("alice").Cancel(ctx, o.ID))
	gap := s.expectLetter(ctx, o, deadletter.Quarantined, deadletter.SequenceGap)
	confirm(s, "sequence", "expected 1, observed 2", fmt.Sprintf("expected %d, observed %d", gap.ExpectedSequence, gap.Sequence))
	s.say("   Bob of tn-b places an order meanwhile.")
	s.expectOrder(ctx, s.place(ctx, "bob", parcel("DE")), app.Fulfilled)
	s.expectOrder(ctx, o, app.Progress{Order: order.Cancelled})
	s.say("   The outbox sends the lost event again. The gap closes by itself, and both apply in order.")
	s.republish(ctx, o)
	s.expectLetter(ctx, o, deadletter.Resolved, deadletter.SequenceGap)
	s.expectOrder(ctx, o, app.Progress{Order: order.Cancelled, Jobs: 1, Job: "cancelled", Confirmations: 1, Sent: 1})
}

func (s *script) sendUnknownVersion(ctx context.Context) {
	s.say("\n4. A version that a consumer does not know")
	s.say("   An express order is OrderAccepted v2. Notification can read that, and Fulfillment cannot yet.")
	express := parcel("DE")
	express.Express = true
	o := s.place(ctx, "alice", express)
	s.expectLetter(ctx, o, deadletter.Quarantined, deadletter.UnsupportedVersion)
	s.expectOrder(ctx, o, onlyConfirmed)
	s.say("   Fulfillment's new release is deployed, and picks the event up by itself.")
	check(s.stop())
	s.app.Fulfillment.BeforeExpress = false
	s.start(ctx)
	s.expectLetter(ctx, o, deadletter.Resolved, deadletter.UnsupportedVersion)
	s.expectOrder(ctx, o, app.Fulfilled)
}

func (s *script) replay(ctx context.Context) {
	s.say("\n5. A replay, under authority")
	s.say("   Alice sends a parcel to Iceland, where there is no depot.")
	o := s.place(ctx, "alice", parcel("IS"))
	letter := s.expectLetter(ctx, o, deadletter.Quarantined, deadletter.PermanentFailure)
	s.say("   A depot opens. Bob of tn-b tries to replay tn-a's letter, and then Alice does.")
	check(s.app.Fulfillment.OpenDepot(ctx, "IS"))
	if _, err := s.letters.Replay(ctx, deadletter.Decision{Actor: "bob", Reason: "trying to help"}, letter.ID); !errors.Is(err, deadletter.ErrDenied) {
		check(errors.Join(errors.New("bob's replay should have been denied"), err))
	}
	ticket := must(s.letters.Replay(ctx, deadletter.Decision{Actor: "alice", Reason: "the depot is open"}, letter.ID))
	for i, want := range []string{"bob: replay denied", "alice: replay requested", fulfillment.Consumer + ": outcome applied"} {
		expect(ctx, s, "audit trail", want, func() string {
			trail := must(s.letters.Evidence(ctx, operator, letter.ID)).Trail
			if len(trail) <= i {
				return "missing"
			}
			return fmt.Sprintf("%s: %s %s", trail[i].Actor, trail[i].Action, trail[i].Outcome)
		})
	}
	s.say("     %-16s %s, for the same event %s", "replay ID", ticket.ReplayID, letter.EventID)
	s.expectOrder(ctx, o, app.Fulfilled)
}

func (s *script) hangAProvider(ctx context.Context) {
	const orders = 5 // more than Notification has workers
	s.say("\n6. One tenant's provider hangs, and the other tenant goes on")
	s.say("   The e-mail provider of tn-a stops answering. Alice places %d orders.", orders)
	answer := s.provider.Hang("tn-a")
	defer answer()
	var held []order.Order
	for range orders {
		held = append(held, s.place(ctx, "alice", parcel("NL")))
	}
	expect(ctx, s, "calls hanging", orders, s.provider.Hanging)
	s.say("   Bob of tn-b places an order, and gets his e-mail while those calls still hang.")
	s.expectOrder(ctx, s.place(ctx, "bob", parcel("DE")), app.Fulfilled)
	unsent := app.Fulfilled
	unsent.Sent = 0
	s.expectOrder(ctx, held[0], unsent)
	confirm(s, "calls hanging", orders, s.provider.Hanging())
	s.say("   The provider answers again.")
	answer()
	for _, o := range held {
		s.expectOrder(ctx, o, app.Fulfilled)
	}
}

package main

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/examples/parcelflow/order"
	"github.com/parcelflow/waybill/inbox"
)

const timeLayout = "2006-01-02 15:04:05.000 MST"

func (s *script) showEvidence(ctx context.Context, o order.Order) {
	s.say("\n7. The evidence for %s", o.ID)
	var actor, state, requestTrace, jobID, jobTrace, notificationID, mailID, notificationTrace string
	db := s.app.DB
	check(db.Order.QueryRow(ctx, `SELECT actor, state, trace_id FROM orders WHERE tenant = $1 AND id = $2`,
		o.Tenant, o.ID).Scan(&actor, &state, &requestTrace))
	check(db.Fulfillment.QueryRow(ctx, `SELECT id, trace_id FROM jobs WHERE tenant = $1 AND order_id = $2`,
		o.Tenant, o.ID).Scan(&jobID, &jobTrace))
	check(db.Notification.QueryRow(ctx, `SELECT id, provider_message_id, trace_id FROM notifications WHERE tenant = $1 AND order_id = $2`,
		o.Tenant, o.ID).Scan(&notificationID, &mailID, &notificationTrace))
	published := s.publication(ctx, o)
	event := published.Event

	s.field("Order", "%s of tenant %s, placed by %s", event.AggregateID, event.TenantID, actor)
	s.field("Environment", "demo, in %s*", s.prefix)
	s.field("State", "expected %s, observed %s", order.FulfillmentStarted, verify("the state", order.FulfillmentStarted, state))
	s.field("Event", "%s, %s v%d, sequence %d", event.EventID, event.EventType, event.EventVersion, event.AggregateSequence)
	s.field("Appended", "%s", event.AppendedAt.UTC().Format(timeLayout))
	s.field("Published as", "%s", published.BrokerMessageID)
	s.field("Broker's answer", "%s reached the relay (a consumer can have the event sooner)", published.PublishedAt.UTC().Format(timeLayout))
	for _, admin := range []*inbox.Admin{s.fulfillment, s.notification} {
		receipts := must(admin.Receipts(ctx, operator, o.Tenant, event.EventID))
		verify("the number of receipts", 1, len(receipts))
		r := receipts[0]
		s.field(r.Consumer, "%s %s, position %d", r.AppliedAt.UTC().Format(timeLayout), r.Result, r.Position)
	}
	s.field("Fulfillment", "%s", jobID)
	s.field("Notification", "%s, sent as %s", notificationID, mailID)
	for _, trace := range []string{event.TraceID, jobTrace, notificationTrace} {
		verify("the trace", requestTrace, trace)
	}
	s.field("Trace", "%s in the request, the event and both handlers", requestTrace)
}

// reconcile compares whole databases, which also finds what no step was looking for.
func (s *script) reconcile(ctx context.Context) {
	s.say("\n8. Nothing lost, nothing twice")
	list := func(pool *pgxpool.Pool, sql string) []string {
		return must(pgx.CollectRows(must(pool.Query(ctx, sql+" ORDER BY 1")), pgx.RowTo[string]))
	}
	db := s.app.DB
	orders := list(db.Order, `SELECT id FROM orders`)
	want := strings.Join(orders, " ")
	s.say("     %-16s %s", "orders", want)
	confirm(s, "jobs", want, strings.Join(list(db.Fulfillment, `SELECT order_id FROM jobs`), " "))
	confirm(s, "confirmations", want, strings.Join(list(db.Notification, `SELECT order_id FROM notifications`), " "))
	confirm(s, "e-mails sent", len(orders), s.provider.Sent())
	expect(ctx, s, "open letters", 0, func() (open int) {
		for _, pool := range []*pgxpool.Pool{db.Order, db.Fulfillment, db.Notification} {
			registry := must(deadletter.NewRegistry(pool, access))
			open += len(must(registry.List(ctx, operator, deadletter.Filter{States: deadletter.OpenStates()}, deadletter.Page{})).Letters)
		}
		return open
	})
	s.say("\nEach of the %d orders started one fulfillment and sent one confirmation.", len(orders))
}

package sixstops

import (
	"context"
	"errors"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/outbox"
)

// No constraint hides a second order or a second job.
const tables = `
	CREATE TABLE orders (id text);
	CREATE TABLE jobs (order_id text);
	CREATE TABLE hand_made_outbox (order_id text, sent bool NOT NULL DEFAULT false)`

const orderID = "ord-701"

// The places at which the order service can be stopped.
const (
	beforeCommit  = "before commit"
	afterCommit   = "after commit"
	beforePublish = "before publish"
	afterPublish  = "after publish"
)

// service is the order service. It calls reach at each place.
type service struct {
	pool   *pgxpool.Pool
	broker bus.Publisher
	topic  string
	reach  func(place string)
}

// design is a way to take an order and tell others of it.
type design struct {
	// record runs in the order's transaction, and send after it.
	record func(*service, context.Context, pgx.Tx) error
	send   func(*service, context.Context) error
	// resends means that send also runs at a restart.
	resends    bool
	pendingSQL string
}

var (
	waybill = design{
		record: (*service).append, send: (*service).relay, resends: true,
		pendingSQL: `SELECT count(*) FROM waybill.events, waybill.checkpoint WHERE pending @> position`,
	}
	directSend = design{
		record: func(*service, context.Context, pgx.Tx) error { return nil }, send: (*service).sendByHand,
		pendingSQL: unsentSQL,
	}
	markThenPublish = design{
		record: (*service).recordByHand, resends: true, pendingSQL: unsentSQL,
		send: func(s *service, ctx context.Context) error { return s.ifUnsent(ctx, s.markSent, s.sendByHand) },
	}
	publishThenMark = design{
		record: (*service).recordByHand, resends: true, pendingSQL: unsentSQL,
		send: func(s *service, ctx context.Context) error { return s.ifUnsent(ctx, s.sendByHand, s.markSent) },
	}
)

func accepted(topic string) envelope.Definition[string] {
	return envelope.Define[string](topic, "OrderAccepted", 1)
}

func (s *service) takeOrder(ctx context.Context, d design) error {
	err := pgx.BeginFunc(ctx, s.pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, orderID)
		if err = errors.Join(err, d.record(s, ctx, tx)); err == nil {
			s.reach(beforeCommit)
		}
		return err
	})
	if err != nil {
		return err
	}
	s.reach(afterCommit)
	return d.send(s, ctx)
}

func (s *service) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	s.reach(beforePublish)
	results := s.broker.Publish(ctx, messages)
	if results[0].Err == nil {
		s.reach(afterPublish)
	}
	return results
}

func (s *service) append(ctx context.Context, tx pgx.Tx) error {
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "order-service"})
	if err == nil {
		_, err = writer.Append(ctx, tx, accepted(s.topic).New(envelope.Key{Tenant: "tn-a", Aggregate: orderID}, orderID))
	}
	return err
}

func (s *service) relay(ctx context.Context) error {
	relay, err := outbox.NewRelay(s.pool, s, outbox.RelayConfig{LeaseDuration: time.Second})
	if err != nil {
		return err
	}
	return relay.Drain(ctx)
}

const unsentSQL = `SELECT count(*) FROM hand_made_outbox WHERE NOT sent`

func (s *service) recordByHand(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, `INSERT INTO hand_made_outbox VALUES ($1)`, orderID)
	return err
}

func (s *service) sendByHand(ctx context.Context) error {
	return s.Publish(ctx, []bus.Message{{Topic: s.topic, Key: orderID, Body: []byte(orderID)}})[0].Err
}

func (s *service) markSent(ctx context.Context) error {
	_, err := s.pool.Exec(ctx, `UPDATE hand_made_outbox SET sent = true`)
	return err
}

func (s *service) ifUnsent(ctx context.Context, first, second func(context.Context) error) error {
	var unsent int
	if err := s.pool.QueryRow(ctx, unsentSQL).Scan(&unsent); err != nil || unsent == 0 {
		return err
	}
	if err := first(ctx); err != nil {
		return err
	}
	return second(ctx)
}

package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// handInbox is the inbox that a team writes for itself: a transaction for each event, of four round trips. It takes
// no digest, and only stores the events that fail, with nothing to retry them.
type handInbox struct {
	pool    *pgxpool.Pool
	handler handler
}

var handConsumer = consumer{
	name: "hand-written inbox",
	settings: fmt.Sprintf("%d workers that share out the streams; for each event: begin, "+
		"one statement for receipt and position, the handler, commit", workers),
	parked: "inbox_failed",
	open: func(t *trial, pool *pgxpool.Pool, topic string, h handler, from bus.Subscriber) service {
		inbox := newHandInbox(t, pool, h)
		return func(ctx context.Context) error {
			return from.Subscribe(ctx, bus.Subscription{Group: consumerName, Topics: []string{topic}}, inbox.receiveAll)
		}
	},
}

func newHandInbox(t *trial, pool *pgxpool.Pool, h handler) handInbox {
	t.exec(pool, `
		CREATE TABLE inbox_receipts (
			consumer text COLLATE "C", tenant text COLLATE "C", event_id uuid, received_at timestamptz NOT NULL DEFAULT now(),
			PRIMARY KEY (consumer, tenant, event_id));
		CREATE TABLE inbox_positions (
			consumer text COLLATE "C", tenant text COLLATE "C", aggregate text COLLATE "C", sequence int8 NOT NULL,
			PRIMARY KEY (consumer, tenant, aggregate));
		CREATE TABLE inbox_failed (
			consumer text, event_id uuid, event jsonb NOT NULL, error text NOT NULL, PRIMARY KEY (consumer, event_id))`)
	return handInbox{pool, h}
}

func (in handInbox) receiveAll(ctx context.Context, messages []bus.Message) error {
	var shares [workers][]bus.Message
	for _, m := range messages {
		// Not the checksum that the broker partitions by, which could leave workers idle.
		worker := crc32.Checksum([]byte(m.Key), crc32.MakeTable(crc32.Castagnoli)) % workers
		shares[worker] = append(shares[worker], m)
	}
	var group errgroup.Group
	for _, share := range shares {
		group.Go(func() error {
			for _, m := range share {
				e, err := envelope.CloudEvents{}.Decode(m)
				if err == nil {
					err = in.receive(ctx, e)
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

func (in handInbox) receive(ctx context.Context, e envelope.Event) error {
	failure := pgx.BeginFunc(ctx, in.pool, func(tx pgx.Tx) error { return in.apply(ctx, tx, e) })
	if failure == nil {
		return nil
	}
	_, err := in.pool.Exec(ctx, "INSERT INTO inbox_failed VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
		consumerName, e.EventID, e, failure.Error())
	return err
}

func (in handInbox) apply(ctx context.Context, tx pgx.Tx, e envelope.Event) error {
	var position int64
	err := tx.QueryRow(ctx, `
		WITH receipt AS (
			INSERT INTO inbox_receipts VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING consumer, tenant
		)
		INSERT INTO inbox_positions AS p SELECT consumer, tenant, $4, 1 FROM receipt
		ON CONFLICT (consumer, tenant, aggregate) DO UPDATE SET sequence = p.sequence + 1
		RETURNING sequence`, consumerName, e.TenantID, e.EventID, e.AggregateID).Scan(&position)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
		return nil // a duplicate
	case err != nil:
		return err
	case position != e.AggregateSequence:
		return fmt.Errorf("got sequence %d, want %d", e.AggregateSequence, position)
	}
	typed := delivery{Header: e.Header}
	if err := json.Unmarshal(e.Data, &typed.Data); err != nil {
		return err
	}
	return in.handler.onTx(ctx, tx, typed)
}

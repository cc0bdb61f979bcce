package main

import (
	"context"
	"database/sql"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// workers is a consumer's default for our pools, which the hand-written inbox gets too.
const workers = poolSize / 2

const eventsTable, openParked = "waybill.events", "waybill.parked WHERE closed_at IS NULL"

var (
	waybillAppend = waybillProducer("Append on a pgx.Tx", func(_ *trial, pool *pgxpool.Pool, writer *outbox.Writer) commitFunc {
		return inPgxTx(pool, func(ctx context.Context, tx pgx.Tx, events []event) error {
			_, err := writer.Append(ctx, tx, convert(events, event.draft)...)
			return err
		})
	})
	waybillAppendSQL = waybillProducer("AppendSQL on a *sql.Tx", func(t *trial, pool *pgxpool.Pool, writer *outbox.Writer) commitFunc {
		return inSQLTx(t.sqlDB(pool), func(ctx context.Context, tx *sql.Tx, events []event) error {
			_, err := writer.AppendSQL(ctx, tx, convert(events, event.draft)...)
			return err
		})
	})
	waybillQueue = waybillProducer("Queue on a pgx.Batch", func(_ *trial, pool *pgxpool.Pool, writer *outbox.Writer) commitFunc {
		return func(ctx context.Context, events []event) error {
			var batch pgx.Batch
			batch.Queue(insertOrder, events[0].orderRow()...)
			if err := writer.Queue(ctx, &batch, convert(events, event.draft)...); err != nil {
				return err
			}
			return pool.SendBatch(ctx, &batch).Close()
		}
	})
)

func waybillProducer(settings string, open func(*trial, *pgxpool.Pool, *outbox.Writer) commitFunc) producer {
	return producer{
		name: "Waybill", settings: settings, table: eventsTable,
		migrate: func(t *trial, pool *pgxpool.Pool) { check(outbox.Migrate(t.ctx, pool, outbox.DefaultSchema)) },
		open:    func(t *trial, pool *pgxpool.Pool) commitFunc { return open(t, pool, newWriter()) },
	}
}

func newWriter() *outbox.Writer { return must(outbox.NewWriter(outbox.WriterConfig{Source: source})) }

var waybillRelay = relay{
	name: "Waybill", settings: "defaults", producer: waybillAppend,
	open:    func(_ *trial, pool *pgxpool.Pool, to *sink) service { return newRelay(pool, to) },
	settled: "SELECT max(position) < waybill.frontier() FROM " + eventsTable, stopToSettle: true,
}

func newRelay(pool *pgxpool.Pool, to bus.Publisher) service {
	return must(outbox.NewRelay(pool, to, outbox.RelayConfig{})).Run
}

var (
	waybillHandle       = waybillConsumer("Handle, with defaults", inbox.Config{}, handleOnTx)
	waybillMixTenants   = waybillConsumer("Handle, with MaxBatch 500 and MixTenants", inbox.Config{MaxBatch: 500, MixTenants: true}, handleOnTx)
	waybillHandleQueued = waybillConsumer("HandleQueued, with defaults", inbox.Config{}, handleQueued)
	waybillShared       = waybillConsumer("Handle, with MaxBatch 500", inbox.Config{MaxBatch: 500}, handleOnTx)
	waybillSharedQueued = waybillConsumer("HandleQueued, with MaxBatch 500", inbox.Config{MaxBatch: 500}, handleQueued)
	waybillHandleSQL    = waybillConsumer("HandleSQL, with defaults", inbox.Config{}, handleSQL)
)

type registration func(c *inbox.Consumer, topic string, h handler)

func handleOnTx(c *inbox.Consumer, topic string, h handler) {
	inbox.Handle(c, definedOn(topic), h.onTx)
}

func handleQueued(c *inbox.Consumer, topic string, h handler) {
	inbox.HandleQueued(c, definedOn(topic), func(_ context.Context, batch *pgx.Batch, e delivery) error {
		batch.Queue(h.statement, h.args(e)...)
		return h.outcome(e)
	})
}

func handleSQL(c *inbox.Consumer, topic string, h handler) {
	inbox.HandleSQL(c, definedOn(topic), func(ctx context.Context, tx *sql.Tx, e delivery) error {
		if _, err := tx.ExecContext(ctx, h.statement, h.args(e)...); err != nil {
			return err
		}
		return h.outcome(e)
	})
}

func waybillConsumer(settings string, config inbox.Config, register registration) consumer {
	return consumer{
		name: "Waybill", settings: settings, parked: openParked,
		open: func(t *trial, pool *pgxpool.Pool, topic string, h handler, from bus.Subscriber) service {
			c := t.newConsumer(pool, config)
			register(c, topic, h)
			return func(ctx context.Context) error { return c.Run(ctx, from) }
		},
	}
}

func (t *trial) newConsumer(pool *pgxpool.Pool, config inbox.Config) *inbox.Consumer {
	check(inbox.Migrate(t.ctx, pool, inbox.DefaultSchema))
	config.Name = consumerName
	return must(inbox.NewConsumer(pool, config))
}

package inbox_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

type PostedV1 struct {
	Euros int `json:"euros"`
}

type PostedV2 struct {
	Cents int `json:"cents"`
}

var (
	PostedInEuros = envelope.Define[PostedV1]("accounts", "Posted", 1)
	Posted        = envelope.Define[PostedV2]("accounts", "Posted", 2)
)

var account = envelope.Key{Tenant: "tn-a", Aggregate: "acc-1"}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// ledgerService returns a consumer on an empty database with an entries table.
func ledgerService(ctx context.Context) (pool *pgxpool.Pool, consumer *inbox.Consumer, done func()) {
	dsn, drop := pgtest.NewDatabase()
	pool, err := pgxpool.New(ctx, dsn)
	check(err)
	_, err = pool.Exec(ctx, `CREATE TABLE entries (n serial, account text, cents int)`)
	check(err)
	check(inbox.Migrate(ctx, pool, inbox.DefaultSchema))
	consumer, err = inbox.NewConsumer(pool, inbox.Config{Name: "ledger-v1"})
	check(err)
	return pool, consumer, func() {
		pool.Close()
		drop()
	}
}

func addEntry(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[PostedV2]) error {
	_, err := tx.Exec(ctx, `INSERT INTO entries (account, cents) VALUES ($1, $2)`, e.AggregateID, e.Data.Cents)
	return err
}

func printEntries(ctx context.Context, pool *pgxpool.Pool) {
	var cents []int
	check(pool.QueryRow(ctx, `SELECT array_agg(cents ORDER BY n) FROM entries`).Scan(&cents))
	fmt.Println("entries:", cents)
}

// published returns the message that a relay would send for a stream's nth event.
func published(ctx context.Context, n int64, draft envelope.Draft) bus.Message {
	event, err := draft.Seal(ctx, "bank", "")
	check(err)
	event.AggregateSequence, event.AppendedAt = n, event.OccurredAt
	message, err := envelope.CloudEvents{}.Encode(event)
	check(err)
	return message
}

// printOutcomes applies messages one at a time. A service calls consumer.Run instead.
func printOutcomes(ctx context.Context, consumer *inbox.Consumer, messages ...bus.Message) {
	for _, message := range messages {
		outcomes, err := consumer.Apply(ctx, message)
		check(err)
		if outcome := outcomes[0]; outcome.Cause == "" {
			fmt.Println(outcome.Result)
		} else {
			fmt.Println(outcome.Result, outcome.Cause)
		}
	}
}

// The second event comes early and the first comes twice. Each takes effect
// once, and in order.
func Example() {
	ctx := context.Background()
	pool, consumer, done := ledgerService(ctx)
	defer done()
	inbox.Handle(consumer, Posted, addEntry)

	first := published(ctx, 1, Posted.New(account, PostedV2{Cents: 500}))
	second := published(ctx, 2, Posted.New(account, PostedV2{Cents: -200}))
	printOutcomes(ctx, consumer, second, first, first)
	printEntries(ctx, pool)
	// Output:
	// quarantined SEQUENCE_GAP
	// applied
	// duplicate
	// entries: [500 -200]
}

func ExampleHandleQueued() {
	ctx := context.Background()
	pool, consumer, done := ledgerService(ctx)
	defer done()

	inbox.HandleQueued(consumer, Posted, func(_ context.Context, b *pgx.Batch, e envelope.DomainEvent[PostedV2]) error {
		b.Queue(`INSERT INTO entries (account, cents) VALUES ($1, $2)`, e.AggregateID, e.Data.Cents)
		return nil
	})

	printOutcomes(ctx, consumer, published(ctx, 1, Posted.New(account, PostedV2{Cents: 500})))
	printEntries(ctx, pool)
	// Output:
	// applied
	// entries: [500]
}

// The provider's first answer is lost. The retry has the same key, so the
// provider can tell that it has sent this e-mail.
func ExampleHandleExternal() {
	ctx := context.Background()
	_, consumer, done := ledgerService(ctx)
	defer done()
	sent := map[string]bool{}
	sendEmail := func(_ context.Context, key, text string) error {
		if sent[key] {
			fmt.Println("already sent")
			return nil
		}
		sent[key] = true
		fmt.Println("sent:", text)
		return inbox.RetryAfter(errors.New("no answer"), time.Microsecond)
	}

	inbox.HandleExternal(consumer, Posted, func(ctx context.Context, key string, e envelope.DomainEvent[PostedV2]) error {
		return sendEmail(ctx, key, fmt.Sprint(e.Data.Cents, " cents were posted"))
	}, inbox.WithTimeout(10*time.Second))

	printOutcomes(ctx, consumer, published(ctx, 1, Posted.New(account, PostedV2{Cents: 500})))
	check(consumer.Drain(ctx)) // Run retries by itself
	// Output:
	// sent: 500 cents were posted
	// retrying HANDLER_FAILED
	// already sent
}

// A rejection lets the stream go on. A permanent failure holds it up.
func ExampleReject() {
	ctx := context.Background()
	pool, consumer, done := ledgerService(ctx)
	defer done()

	inbox.Handle(consumer, Posted, func(ctx context.Context, tx pgx.Tx, e envelope.DomainEvent[PostedV2]) error {
		switch {
		case e.Data.Cents == 0:
			return inbox.Reject(errors.New("nothing to post"))
		case e.Data.Cents > 1_000_000:
			return inbox.Permanent(errors.New("over the limit: raise it, then replay"))
		}
		return addEntry(ctx, tx, e)
	})

	for i, cents := range []int{0, 500, 2_000_000, 700} {
		printOutcomes(ctx, consumer, published(ctx, int64(i+1), Posted.New(account, PostedV2{Cents: cents})))
	}
	printEntries(ctx, pool)
	// Output:
	// rejected
	// applied
	// quarantined PERMANENT_FAILURE
	// waiting BEHIND
	// entries: [500]
}

func ExampleUpcast() {
	ctx := context.Background()
	pool, consumer, done := ledgerService(ctx)
	defer done()

	inbox.Handle(consumer, Posted, addEntry)
	inbox.Upcast(consumer, PostedInEuros, Posted, func(old PostedV1) (PostedV2, error) {
		return PostedV2{Cents: 100 * old.Euros}, nil
	})
	inbox.Ignore(consumer, "accounts", "Renamed")

	printOutcomes(ctx, consumer,
		published(ctx, 1, PostedInEuros.New(account, PostedV1{Euros: 5})),
		published(ctx, 2, envelope.Define[string]("accounts", "Renamed", 1).New(account, "savings")),
		published(ctx, 3, envelope.Define[string]("accounts", "Frozen", 1).New(account, "by court order")))
	printEntries(ctx, pool)
	// Output:
	// applied
	// ignored
	// quarantined UNHANDLED_TYPE
	// entries: [500]
}

func ExampleAdmin_Pause() {
	ctx := context.Background()
	pool, consumer, done := ledgerService(ctx)
	defer done()
	inbox.Handle(consumer, Posted, addEntry)
	printOutcomes(ctx, consumer, published(ctx, 1, Posted.New(account, PostedV2{Cents: 500})))

	admin, err := inbox.NewAdmin(pool, deadletter.Config{
		Authorizer: func(_ context.Context, actor string, _ deadletter.Action, tenant string) bool {
			return actor == "alice" && tenant == "tn-a"
		},
	})
	check(err)
	decision := deadletter.Decision{Actor: "alice", Reason: "the accounts are being audited"}
	check(admin.Pause(ctx, decision, "ledger-v1", "tn-a"))
	printOutcomes(ctx, consumer, published(ctx, 2, Posted.New(account, PostedV2{Cents: -200})))

	check(admin.Resume(ctx, decision, "ledger-v1", "tn-a"))
	check(consumer.Drain(ctx)) // Run goes on by itself
	printEntries(ctx, pool)
	// Output:
	// applied
	// waiting PAUSED
	// entries: [500 -200]
}

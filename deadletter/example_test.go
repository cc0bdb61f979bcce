package deadletter_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func ExampleRegistry_Repair() {
	ctx := context.Background()
	pool, stop := serviceWithADeadLetter()
	defer stop()

	registry, err := deadletter.NewRegistry(pool, deadletter.Config{
		Authorizer: func(_ context.Context, actor string, _ deadletter.Action, tenant string) bool {
			return actor == "alice" && tenant == "tn-a"
		},
	})
	check(err)

	filter := deadletter.Filter{Tenant: "tn-a", States: []deadletter.State{deadletter.Quarantined}}
	listing, err := registry.List(ctx, "alice", filter, deadletter.Page{})
	check(err)
	letter := listing.Letters[0]
	fmt.Println(letter.EventID, letter.Cause)

	_, err = registry.Replay(ctx, deadletter.Decision{Actor: "bob"}, letter.ID)
	fmt.Println("bob is denied:", errors.Is(err, deadletter.ErrDenied))

	decision := deadletter.Decision{Actor: "alice", Reason: "the producer mislabelled it"}
	ticket, err := registry.Repair(ctx, decision, letter.ID, deadletter.Repair{Version: 1})
	check(err)
	entry, err := registry.Await(ctx, "alice", ticket)
	check(err)
	fmt.Println(entry.Actor, entry.Outcome)

	// Output:
	// evt-701 UNSUPPORTED_VERSION
	// bob is denied: true
	// fulfillment-v1 applied
}

// serviceWithADeadLetter runs a consumer of version 1 that was sent a version 7.
func serviceWithADeadLetter() (pool *pgxpool.Pool, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	dsn, drop := pgtest.NewDatabase()
	pool, err := pgxpool.New(ctx, dsn)
	check(err)
	check(inbox.Migrate(ctx, pool, inbox.DefaultSchema))
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "fulfillment-v1"})
	check(err)
	inbox.Handle(consumer, envelope.Define[struct{}]("orders", "OrderAccepted", 1),
		func(context.Context, pgx.Tx, envelope.DomainEvent[struct{}]) error { return nil })
	_, err = consumer.Apply(ctx, bus.Message{Topic: "orders", Body: []byte(`{"specversion": "1.0", "id": "evt-701",
		"source": "order-service", "type": "OrderAccepted", "eventversion": 7, "tenantid": "tn-a", "subject": "ord-701", "data": {}}`)})
	check(err)

	done := make(chan error)
	go func() { done <- consumer.Run(ctx, membus.New()) }()
	return pool, func() {
		cancel()
		check(<-done)
		pool.Close()
		drop()
	}
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

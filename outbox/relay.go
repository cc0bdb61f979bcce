package outbox

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/direct"
	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/retry"
)

const (
	firstOutageDelay = 50 * time.Millisecond
	maxOutageDelay   = 5 * time.Second
	// After this many failed terms in a row, the fault may be this replica's own.
	failuresBeforeYielding = 6
)

// Relay publishes an outbox's events, each at least once, and each stream's in
// order. Run one in every replica: one is active and the others stand by.
type Relay struct {
	db        *database
	publisher bus.Publisher
	// route is nil unless the publisher is an inbox.Direct.
	route     *direct.Route
	config    RelayConfig
	telemetry *telemetry
	wake      chan struct{}
	// sleepers has the wake channel of each feed that is reading, as a key.
	sleepers sync.Map

	running         atomic.Bool
	publishingSince atomic.Pointer[time.Time]
}

// NewRelay checks config and returns a relay. It holds a connection of pool
// only for the length of a statement, and never while it publishes.
func NewRelay(pool *pgxpool.Pool, publisher bus.Publisher, config RelayConfig) (*Relay, error) {
	if publisher == nil {
		return nil, errors.New("outbox: the publisher is nil")
	}
	db, err := newDatabase(pool, config.Schema)
	if err != nil {
		return nil, err
	}
	if config, err = config.withDefaults(publisher); err != nil {
		return nil, err
	}
	telemetry, err := newTelemetry(config, db.schema.Name())
	if err != nil {
		return nil, err
	}
	config.Logger = config.Logger.With("schema", db.schema.Name())
	r := &Relay{db: db, publisher: publisher, route: direct.RouteOf(publisher), config: config, telemetry: telemetry, wake: make(chan struct{}, 1)}
	if r.route != nil {
		if err := r.route.Attach(direct.Outbox{Pool: pool, Schema: db.schema.Name()}, r.serve); err != nil {
			return nil, fmt.Errorf("outbox: %w", err)
		}
	}
	return r, nil
}

// Run publishes, retries, republishes and prunes until ctx ends, and returns
// nil once work in flight has settled. It rides out outages of the database and
// the broker. It returns an error only for wrong wiring, such as [ErrNotMigrated].
func (r *Relay) Run(ctx context.Context) error {
	if !r.running.CompareAndSwap(false, true) {
		return errors.New("outbox: this relay is already running")
	}
	defer r.running.Store(false)
	feeds, err := r.storingFeeds()
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, f := range feeds {
		group.Go(func() error { return f.run(ctx) })
	}
	group.Go(func() error { return r.runTerms(ctx) })
	return group.Wait()
}

// runTerms is active whenever it can have the lease.
func (r *Relay) runTerms(ctx context.Context) error {
	holder := parked.UUID(uuid.New())
	graced, cancel := retry.WithGrace(ctx, r.config.ShutdownTimeout)
	defer cancel()
	defer r.release(graced, holder, false)

	for failures, started := 0, false; ; {
		began := time.Now()
		t, err := r.awaitTerm(ctx, holder)
		if err == nil {
			started = true
			r.config.Logger.DebugContext(ctx, "outbox relay is active")
			err = t.run(ctx, t.relayLog, t.retryParked, t.republish, t.maintain)
			if t.delivered.Load() || time.Since(began) > time.Minute {
				failures = 0
			}
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, ErrNotMigrated):
			return err
		case !started && pg.Code(err) == "42501":
			return fmt.Errorf("outbox: the relay's role needs SELECT, INSERT, UPDATE and DELETE on the tables in %q: %w", r.db.schema.Name(), err)
		case pg.IsReadOnly(err):
			r.db.pool.Reset() // they all lead to a demoted primary
		}
		failures++
		delay := retry.Delay(failures, firstOutageDelay, maxOutageDelay)
		r.telemetry.interrupted(ctx, err)
		r.config.Logger.WarnContext(ctx, "outbox relay was interrupted", "error", escaped.Text(fmt.Sprint(err)), "retryIn", delay)
		if failures >= failuresBeforeYielding {
			r.release(ctx, holder, true)
		}
		if !retry.Sleep(ctx, delay) {
			return nil
		}
	}
}

// awaitTerm stands by until it has the lease.
func (r *Relay) awaitTerm(ctx context.Context, holder pgtype.UUID) (*term, error) {
	if err := r.db.check(ctx); err != nil {
		return nil, err
	}
	for {
		held, _, err := r.claim(ctx, holder)
		if err != nil {
			return nil, err
		}
		if held {
			return r.newTerm(ctx, holder)
		}
		if !retry.Sleep(ctx, r.leasePeriod()) {
			return nil, ctx.Err()
		}
	}
}

// Wake makes an idle relay read now. Call it after a commit to save up to
// [RelayConfig.PollInterval]. It never blocks, and does nothing on a standby.
// With no broker it wakes the consumers that this process is reading for.
func (r *Relay) Wake() {
	signal(r.wake)
	for wake := range r.sleepers.Range {
		signal(wake.(chan struct{}))
	}
}

// Ready is for readiness probes: it checks that the database answers and has
// usable tables. A broker's outage does not count, since appends go on through it.
func (r *Relay) Ready(ctx context.Context) error { return r.db.check(ctx) }

// Healthy is for liveness probes, and does no I/O. It fails for what a restart
// could mend: [Relay.Run] is not running, or the publisher ignores its deadline.
func (r *Relay) Healthy() error {
	if !r.running.Load() {
		return errors.New("outbox: the relay is not running")
	}
	if since := r.publishingSince.Load(); since != nil && time.Since(*since) > 10*r.config.PublishTimeout {
		return fmt.Errorf("outbox: the publisher has not returned for %s", time.Since(*since).Round(time.Millisecond))
	}
	return nil
}

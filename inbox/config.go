package inbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/retention"
)

// Config sets up a [Consumer]. Only Name is required.
type Config struct {
	// Name is the consumer's identity: its replicas share it, and its
	// positions, receipts and broker offsets are kept under it. A new name
	// starts again from the oldest event that the broker has, or with
	// [Direct] that the outbox has.
	Name string
	// Schema holds the tables. The default is [DefaultSchema].
	Schema string

	// Codec reads messages. The default is [envelope.CloudEvents].
	Codec envelope.Codec
	// DefaultTenant is given to events that name none. By default they are quarantined.
	DefaultTenant string
	// MaxEventBytes quarantines larger events. The default is [envelope.DefaultMaxBytes].
	MaxEventBytes int
	// IgnoreOtherTypes drops the types of its topics that have no handler. By default they
	// are quarantined until a replica handles them or names them in [Ignore].
	IgnoreOtherTypes bool
	// NewestWins applies any event above the stream's position and drops
	// those below it. The default is strict order.
	NewestWins bool
	// StartAtFirstSeen starts a new stream at whichever event comes first, and
	// drops earlier ones. By default a stream starts at 1.
	StartAtFirstSeen bool

	// Workers is how many handlers run at once. By default transactions get half
	// the pool, and at most 16, and outside calls have slots of their own; see
	// [WithConcurrency]. Whatever is set, the consumers on a pool together leave
	// a quarter of its connections to the service.
	Workers int
	// MaxBatch is the most events in one transaction. The default is 1. More is
	// faster, but the handlers in a transaction then share all that lasts as long
	// as it does: now(), the snapshot, locks, SET LOCAL settings and roles,
	// temporary tables, and deferred constraints and triggers, which see only the
	// last state. If one fails or takes over half a second, they all run again.
	MaxBatch int
	// MixTenants lets tenants share a transaction too, which is faster when
	// there are many. It matters only if MaxBatch is above 1.
	MixTenants bool
	// Isolation is the level that handlers run at. The default is READ COMMITTED.
	Isolation pgx.TxIsoLevel
	// Middleware wraps every handler that has a transaction, the first outermost.
	Middleware []Middleware

	// HandlerTimeout limits one run of a handler. The default is 30 seconds.
	HandlerTimeout time.Duration
	// Retry says how a failing event is retried.
	Retry RetryPolicy
	// OutageThreshold is how many new events in a row must fail in one handler,
	// for one tenant or for all, before that counts as an outage. During one,
	// retries slow down and spend no attempts, for a day at most. New events are
	// still tried. The default is 20; -1 turns it off.
	OutageThreshold int
	// ShutdownTimeout is how long running handlers get after Run's context
	// ends. The default is 15 seconds.
	ShutdownTimeout time.Duration
	// Retention says how long finished work is remembered.
	Retention Retention

	// OnQuarantine is called after an event is quarantined. It gets 15 seconds,
	// and a panic is logged. A crash can lose a call, so alert on the metrics as well.
	OnQuarantine func(context.Context, deadletter.Notice)
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// TracerProvider and MeterProvider default to OpenTelemetry's global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// RetryPolicy is exponential backoff with jitter. The defaults span about two hours.
type RetryPolicy struct {
	// MaxAttempts is how often an event may fail before it is quarantined. The default is 22.
	MaxAttempts int
	// FirstDelay follows the first failure, and then doubles. The default is 1 second.
	FirstDelay time.Duration
	// MaxDelay stops the doubling. The default is 10 minutes, or FirstDelay if that is longer.
	MaxDelay time.Duration
}

func (p RetryPolicy) or(other RetryPolicy) RetryPolicy {
	return RetryPolicy{
		MaxAttempts: cmp.Or(p.MaxAttempts, other.MaxAttempts),
		FirstDelay:  cmp.Or(p.FirstDelay, other.FirstDelay),
		MaxDelay:    cmp.Or(p.MaxDelay, max(other.MaxDelay, p.FirstDelay)),
	}
}

func (p RetryPolicy) isNegative() bool {
	return p.MaxAttempts < 0 || p.FirstDelay < 0 || p.MaxDelay < 0
}

// Retention is what [Consumer.Run] prunes by. Open letters are never pruned.
type Retention struct {
	// Receipts is how long receipts, and the positions of closed streams, are
	// kept. It must be longer than ReplayWindow. The default is 30 days.
	Receipts time.Duration
	// ReplayWindow is how long the producers and the broker can send an event
	// again. The default is the outbox's, 7 days.
	ReplayWindow time.Duration
	// ClosedLetters is how long a resolved or waived letter keeps its payload
	// and error text. The default is 7 days.
	ClosedLetters time.Duration
}

func (c Config) withDefaults() Config {
	if c.Codec == nil {
		c.Codec = envelope.CloudEvents{}
	}
	c.MaxBatch = cmp.Or(c.MaxBatch, 1)
	c.Isolation = cmp.Or(c.Isolation, pgx.ReadCommitted)
	c.HandlerTimeout = cmp.Or(c.HandlerTimeout, 30*time.Second)
	c.Retry = c.Retry.or(RetryPolicy{MaxAttempts: 22, FirstDelay: time.Second, MaxDelay: 10 * time.Minute})
	c.OutageThreshold = cmp.Or(c.OutageThreshold, 20)
	c.ShutdownTimeout = cmp.Or(c.ShutdownTimeout, 15*time.Second)
	c.Retention.Receipts = cmp.Or(c.Retention.Receipts, retention.Receipts)
	c.Retention.ReplayWindow = cmp.Or(c.Retention.ReplayWindow, retention.ReplayWindow)
	c.Retention.ClosedLetters = cmp.Or(c.Retention.ClosedLetters, retention.ClosedLetters)
	c.Logger = cmp.Or(c.Logger, slog.Default()).With("consumer", c.Name)
	return c
}

func (c Config) validate() error {
	for field, negative := range map[string]bool{
		"MaxEventBytes": c.MaxEventBytes < 0, "Workers": c.Workers < 0, "MaxBatch": c.MaxBatch < 0,
		"HandlerTimeout": c.HandlerTimeout < 0, "Retry": c.Retry.isNegative(), "ShutdownTimeout": c.ShutdownTimeout < 0,
		"Retention": c.Retention.ReplayWindow < 0 || c.Retention.ClosedLetters < 0,
	} {
		if negative {
			return fmt.Errorf("inbox: Config.%s must not be negative; leave it zero for the default", field)
		}
	}
	switch {
	case envelope.CheckIdentifier("", c.Name) != nil:
		return errors.New(`inbox: Config.Name must be 1 to 255 bytes with no control characters, such as "billing-v1"`)
	case c.Name == deadletter.RelayOwner:
		return fmt.Errorf("inbox: Config.Name must not be %q, which is the relay's", c.Name)
	case c.DefaultTenant != "" && (envelope.CheckIdentifier("", c.DefaultTenant) != nil || c.DefaultTenant == deadletter.AllTenants):
		return errors.New(`inbox: Config.DefaultTenant must be at most 255 bytes with no control characters, and not "*"`)
	case c.Isolation != pgx.ReadCommitted && c.Isolation != pgx.RepeatableRead && c.Isolation != pgx.Serializable:
		return errors.New("inbox: Config.Isolation must be pgx.ReadCommitted, pgx.RepeatableRead or pgx.Serializable")
	}
	if err := retention.Check(c.Retention.ReplayWindow, c.Retention.Receipts); err != nil {
		return fmt.Errorf("inbox: Config.Retention: %w", err)
	}
	return nil
}

package outbox

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"net/url"
	"regexp"

	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/schema"
)

// WriterConfig configures a [Writer]. Only Source is required.
type WriterConfig struct {
	// Source names the service, as a URI reference such as "order-service".
	// It is part of every stream's name, so changing it starts new streams.
	Source string
	// Schema holds the tables. The default is [DefaultSchema].
	Schema string
	// DefaultTenant is the tenant of events that name none. By default such an
	// event is an error.
	DefaultTenant string
	// MaxEventBytes limits a whole event. The default is
	// [envelope.DefaultMaxBytes]. Brokers and consumers have limits of their own.
	MaxEventBytes int
	// TracerProvider defaults to the global one.
	TracerProvider trace.TracerProvider
}

// Writer appends events inside its caller's transaction. It holds no
// connection, and is safe for concurrent use.
type Writer struct {
	config     WriterConfig
	tracer     trace.Tracer
	statements map[appendShape]string
}

var uriCharacters = regexp.MustCompile(`^[\w\-.~:/?#\[\]@!$&'()*+,;=%]+$`)

// NewWriter checks config and returns a writer.
func NewWriter(config WriterConfig) (*Writer, error) {
	if err := envelope.CheckIdentifier("source", config.Source); err != nil {
		return nil, fmt.Errorf("outbox: WriterConfig.Source must name the service: %w", err)
	}
	if _, err := url.Parse(config.Source); err != nil || !uriCharacters.MatchString(config.Source) {
		return nil, fmt.Errorf(`outbox: WriterConfig.Source %q must be a URI reference, such as "order-service"`, config.Source)
	}
	if tenant := config.DefaultTenant; tenant == "*" || tenant != "" && envelope.CheckIdentifier("tenantId", tenant) != nil {
		return nil, fmt.Errorf(`outbox: WriterConfig.DefaultTenant %.64q must be an identifier other than "*"`, tenant)
	}
	if config.MaxEventBytes < 0 {
		return nil, errors.New("outbox: WriterConfig.MaxEventBytes must not be negative")
	}
	s, err := schema.New(config.Schema)
	if err != nil {
		return nil, err
	}
	return &Writer{config: config, tracer: newTracer(config.TracerProvider), statements: newAppendStatements(s)}, nil
}

// Append stores events in tx with one statement, and returns them as stored.
// They exist, and will be published, if and only if tx commits.
//
// It locks each event's stream until tx ends. One call takes its locks in a
// fixed order, but two calls in one transaction can meet [ErrContended].
//
// After any error, roll back. An invalid draft is an [*envelope.FieldError],
// found before any SQL is sent.
func (w *Writer) Append(ctx context.Context, tx pgx.Tx, drafts ...envelope.Draft) ([]envelope.Event, error) {
	return w.append(ctx, drafts, func(ctx context.Context, a *appending) error {
		rows, err := tx.Query(ctx, a.sql, a.args...)
		if err != nil {
			return err
		}
		defer rows.Close()
		return a.scan(rows)
	})
}

// AppendSQL is [Writer.Append] for database/sql, on pgx's driver or lib/pq.
func (w *Writer) AppendSQL(ctx context.Context, tx *sql.Tx, drafts ...envelope.Draft) ([]envelope.Event, error) {
	return w.append(ctx, drafts, func(ctx context.Context, a *appending) error {
		if err := a.spellArrays(); err != nil {
			return err
		}
		rows, err := tx.QueryContext(ctx, a.sql, a.args...)
		if err != nil {
			return err
		}
		defer rows.Close()
		return a.scan(rows)
	})
}

// Queue adds the statement of [Writer.Append] to a batch, so that a business
// change and its events take one round trip. A batch sent outside a transaction
// is a transaction of its own.
//
// If Queue returns an error, do not send the batch. What the database refuses
// undoes the whole batch, and is the error of closing its results.
func (w *Writer) Queue(ctx context.Context, batch *pgx.Batch, drafts ...envelope.Draft) error {
	_, err := w.append(ctx, drafts, func(_ context.Context, a *appending) error {
		batch.Queue(a.sql, a.args...).Fn = func(results pgx.BatchResults) error {
			_, err := results.Exec()
			return Explain(err)
		}
		return nil
	})
	return err
}

func (w *Writer) append(ctx context.Context, drafts []envelope.Draft, run func(context.Context, *appending) error) (events []envelope.Event, err error) {
	if len(drafts) == 0 {
		return nil, nil
	}
	ctx, span := w.tracer.Start(ctx, "create", producerSpan...)
	defer func() { endAppendSpan(span, events, err) }()

	a, err := w.prepare(ctx, drafts)
	if err != nil {
		return nil, err
	}
	if err := run(ctx, a); err != nil {
		return nil, Explain(err)
	}
	return a.events, nil
}

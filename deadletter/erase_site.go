package deadletter

import (
	"context"
	"fmt"
	"maps"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// site is one database's part in an erasure.
type site struct {
	*Registry
	// name is for errors. It is empty if the erasure has no other database.
	name                string
	hasOutbox, hasInbox bool
	consumers           []subscriber
	// args has the erasure's values, for every statement.
	args pgx.NamedArgs
	// fewEvents is whether the aggregate's events can be dealt with in one piece.
	fewEvents bool
	// produced is the channels in which its outbox has had matching events.
	produced []channel
	erased   Erased
}

// channel is what tells the streams of one aggregate ID apart.
type channel struct{ Source, Topic string }

// subscriber is a consumer that has run in a database.
type subscriber struct {
	Name   string
	Topics []string
}

// isNewTopic is whether a consumer, named c, added a topic so lately that it has pruned none of its receipts.
const isNewTopic = `((c.topics_added ->> topic)::timestamptz > now() - c.keep_receipts) IS TRUE`

func (s *site) isProducer() bool { return len(s.produced) > 0 }

func (s *site) named(err error) error {
	if err == nil || s.name == "" {
		return err
	}
	return fmt.Errorf("database %s: %w", s.name, err)
}

// open finds out what the database holds.
func (s *site) open(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pg.Timeout)
	defer cancel()
	versions, err := s.schema.Versions(ctx, s.pool)
	if err != nil {
		return err
	}
	_, s.hasOutbox = versions["outbox"]
	_, s.hasInbox = versions["inbox"]
	// Older tables would let it miss events, and so report a false success.
	if versions[parked.Tables.Name].Current < 2 || s.hasOutbox && versions["outbox"].Current < 2 || s.hasInbox && versions["inbox"].Current < 2 {
		return fmt.Errorf("%w: the tables in schema %q are missing or out of date: check its name, or run `waybill migrate`", ErrNotMigrated, s.schema.Name())
	}
	if s.hasInbox {
		// The topics are those of the replica that started last, which in a deploy or a rollback may lack a new one.
		s.consumers, err = query(ctx, s.store, pgx.RowToStructByPos[subscriber], `
			SELECT name, topics || ARRAY(SELECT topic FROM jsonb_object_keys(topics_added) AS topic WHERE `+isNewTopic+`)
			FROM waybill.consumers c ORDER BY name`, pgx.NamedArgs{})
	}
	return err
}

func (s *site) with(more pgx.NamedArgs) pgx.NamedArgs {
	args := maps.Clone(s.args)
	maps.Copy(args, more)
	return args
}

// inScope selects the rows, of a table named t, that an erasure is about.
const inScope = `t.tenant_id = @tenant::text AND @aggregate::text IN ('', t.aggregate_id)
	AND @source::text IN ('', t.source) AND @topic::text IN ('', t.topic)`

// receivedOnChannel selects letters or backlog rows by source and topic. A
// message that did not decode may have neither.
const receivedOnChannel = `(@source::text = '' OR source IN ('', @source::text)) AND (@topic::text = '' OR topic IN ('', @topic::text))`

// receivedInScope is inScope for such rows.
const receivedInScope = `tenant_id = @tenant::text AND (@aggregate::text = '' OR aggregate_id = @aggregate::text) AND ` + receivedOnChannel

// stampedByProducer is whether the cut-off was read from the clock of a row's own
// producer. If not, having been stored by then counts as before the cut-off too.
const stampedByProducer = `(@producers::text[] IS NULL OR source = ANY (@producers::text[]))`

// lettersInScope selects from parked, named p.
const lettersInScope = operators + ` AND ` + receivedInScope

// coveredLetters is those of them from before the cut-off.
const coveredLetters = lettersInScope + ` AND @cut_off::timestamptz >=
	CASE WHEN ` + stampedByProducer + ` THEN coalesce(appended_at, parked_at) ELSE least(appended_at, parked_at) END`

// table says how to walk through a table that has no index by tenant.
type table struct{ name, key, keyType string }

var (
	eventsTable    = table{"waybill.events", "position", "int8"}
	streamsTable   = table{"waybill.streams", "stream", "uuid"}
	positionsTable = table{"waybill.positions", "line", "uuid"}
	backlogTable   = table{"waybill.backlog", "stream", "uuid"}
	receiptsTable  = table{"waybill.receipts", "event_id", "text"}
)

// pieceRows keeps each statement of a walk short, however large the table is.
const pieceRows = 5000

// piece is the rows in scope in one stretch of a table named t.
type piece struct {
	where string
	args  pgx.NamedArgs
}

const ofAggregate = `t.stream BETWEEN @first_stream::uuid AND @last_stream::uuid`

// walk visits every row in scope, a piece at a time.
func (s *site) walk(ctx context.Context, t table, visit func(piece) error) error {
	if s.args["aggregate"] != "" && (t == streamsTable || t == eventsTable && s.fewEvents) {
		return visit(piece{ofAggregate + ` AND ` + inScope, s.args})
	}
	return s.stretches(ctx, t, func(p piece) error { return visit(piece{p.where + ` AND ` + inScope, p.args}) })
}

// stretches is walk for all rows.
func (s *site) stretches(ctx context.Context, t table, visit func(piece) error) error {
	after := fmt.Sprintf(`(@after::text IS NULL OR t.%s > @after::text::%s)`, t.key, t.keyType)
	until := fmt.Sprintf(`(@until::text IS NULL OR t.%s <= @until::text::%s)`, t.key, t.keyType)
	for args := s.with(pgx.NamedArgs{"rows": pieceRows}); ; args["after"] = args["until"] {
		ends, err := query(ctx, s.store, pgx.RowTo[string], fmt.Sprintf(
			`SELECT t.%[1]s::text FROM %[2]s t WHERE %[3]s ORDER BY t.%[1]s OFFSET @rows::int4 - 1 LIMIT 1`, t.key, t.name, after), args)
		if err != nil {
			return err
		}
		if args["until"] = nil; len(ends) > 0 {
			args["until"] = ends[0]
		}
		if err := visit(piece{after + ` AND ` + until, args}); err != nil || len(ends) == 0 {
			return err
		}
	}
}

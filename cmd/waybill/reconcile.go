package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"
	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/outbox"
)

// chunkSize is how many streams are in memory at once.
const chunkSize = 1000

// reconciliation counts pairs of a consumer and a stream.
type reconciliation struct {
	Level int64 `json:"level"`
	// InFlight lack only events that are younger than the grace period.
	InFlight int64 `json:"inFlight"`
	// Pruned are closed streams, old enough for the consumer to have forgotten them.
	Pruned int64 `json:"pruned"`
	Behind int64 `json:"behind"`
	Ahead  int64 `json:"ahead"`
	// NoConsumer counts streams, not pairs: those of the UnhandledTopics, which
	// no consumer in a given database handles.
	NoConsumer      int64    `json:"noConsumer"`
	UnhandledTopics []string `json:"unhandledTopics,omitempty"`
	// OtherSources were consumed, and no given outbox has a stream of theirs.
	OtherSources []string     `json:"otherSources,omitempty"`
	Differences  []difference `json:"differences"`
}

type difference struct {
	Database string          `json:"database"`
	Consumer string          `json:"consumer"`
	Stream   envelope.Stream `json:"stream"`
	Produced int64           `json:"produced"`
	Applied  int64           `json:"applied"`
}

type consumer struct {
	db *database
	inbox.Status
}

type reconciler struct {
	*app
	reconciliation
	tenant, only string
	limit        int
	grace        time.Duration

	producers []*database
	consumers []consumer
	// sources is true for those of the given outboxes, and false for others that were consumed.
	sources map[string]bool
	// topics is true for those of any consumer, whatever --consumer says, and false for others that were produced.
	topics map[string]bool
	tell   func(string, ...any)
}

func (a *app) reconcileCommand() *cobra.Command {
	r := &reconciler{app: a, sources: map[string]bool{}, topics: map[string]bool{}, Differences: []difference{}}
	cmd := command("reconcile", `Compare what was produced with what was applied, stream by stream

Give the producers' and the consumers' databases, each with --database.
It exits with 3 if a consumer is behind its producer, or ahead of it.
Topics that no given consumer handles are named, and do not change the exit code.`, cobra.NoArgs, r.run)
	tenantFlag(cmd, &r.tenant)
	cmd.Flags().StringVar(&r.only, "consumer", "", "only this consumer")
	cmd.Flags().IntVarP(&r.limit, "limit", "n", 50, "how many differences to show; all are counted")
	durationFlag(cmd, &r.grace, "grace", "1m", "how long an event may be on its way")
	return cmd
}

func (r *reconciler) run(ctx context.Context, _ []string) error {
	inboxes, err := r.findParties(ctx)
	if err != nil {
		return err
	}
	r.tell = r.progress()
	for _, db := range r.producers {
		if err := inChunks(db.outbox.Streams(ctx, r.actor, r.tenant), func(produced []outbox.StreamCount) error { return r.findBehind(ctx, db, produced) }); err != nil {
			return err
		}
	}
	for _, db := range inboxes {
		if err := inChunks(db.inbox.AllPositions(ctx, r.actor, r.tenant), func(applied []inbox.Position) error { return r.findAhead(ctx, db, applied) }); err != nil {
			return err
		}
	}
	r.OtherSources, r.UnhandledTopics = falseKeys(r.sources), falseKeys(r.topics)
	return cmp.Or(r.report(r.reconciliation, r.print), attentionIf(r.Behind+r.Ahead > 0 || r.compared() == 0 && len(r.OtherSources) > 0))
}

func falseKeys(set map[string]bool) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(set)), func(key string) bool { return set[key] })
}

func (r *reconciler) compared() int64 { return r.Level + r.InFlight + r.Pruned + r.Behind + r.Ahead }

func (r *reconciler) findParties(ctx context.Context) (inboxes []*database, err error) {
	databases, err := r.all(ctx)
	if err != nil {
		return nil, err
	}
	for _, db := range databases {
		if db.has(partOutbox) {
			r.producers = append(r.producers, db)
		}
		if !db.has(partInbox) {
			continue
		}
		statuses, err := db.inbox.Status(ctx, r.actor, r.tenant)
		if err != nil {
			return nil, err
		}
		inboxes = append(inboxes, db)
		for _, s := range statuses {
			for _, topic := range s.Topics {
				r.topics[topic] = true
			}
			if r.covers(s.Consumer) {
				r.consumers = append(r.consumers, consumer{db, s})
			}
		}
	}
	switch {
	case len(r.producers) == 0:
		return nil, errors.New("no given database has an outbox: add the producer's with --database")
	case len(r.consumers) == 0 && r.only != "":
		return nil, fmt.Errorf("no given database has a consumer %q", r.only)
	case len(r.consumers) == 0:
		return nil, errors.New("no given database has a consumer: add the consumer's with --database")
	}
	return inboxes, nil
}

func (r *reconciler) covers(consumer string) bool { return r.only == "" || r.only == consumer }

func inChunks[T any](all iter.Seq2[T, error], each func([]T) error) error {
	chunk := make([]T, 0, chunkSize)
	for item, err := range all {
		if chunk = append(chunk, item); err == nil && len(chunk) == chunkSize {
			err, chunk = each(chunk), chunk[:0]
		}
		if err != nil {
			return err
		}
	}
	return each(chunk)
}

// findBehind reads the positions after the counters. A position that is higher
// may have moved since, so it is left to findAhead.
func (r *reconciler) findBehind(ctx context.Context, producer *database, produced []outbox.StreamCount) error {
	counts := map[envelope.Stream]outbox.StreamCount{}
	for _, p := range produced {
		r.sources[p.Stream.Source], counts[p.Stream] = true, p
		if !r.topics[p.Stream.Topic] {
			r.topics[p.Stream.Topic] = false
			r.NoConsumer++
		}
	}
	for _, c := range r.consumers {
		var streams []envelope.Stream
		for _, p := range produced {
			if slices.Contains(c.Topics, p.Stream.Topic) {
				streams = append(streams, p.Stream)
			}
		}
		positions, err := c.db.inbox.Positions(ctx, r.actor, c.Consumer, streams...)
		if err != nil {
			return err
		}
		positions = slices.DeleteFunc(positions, func(p inbox.Position) bool { return p.LastSequence >= counts[p.Stream].LastSequence })
		r.Level += int64(len(streams) - len(positions))
		if err := r.judge(ctx, producer, c, positions, counts); err != nil {
			return err
		}
	}
	r.tell("Compared %d with their producers.", r.compared())
	return nil
}

// judge says why each position is below its counter.
func (r *reconciler) judge(ctx context.Context, producer *database, c consumer, positions []inbox.Position, counts map[envelope.Stream]outbox.StreamCount) error {
	if len(positions) == 0 {
		return nil
	}
	logs, err := producer.logs(ctx, positions)
	if err != nil {
		return err
	}
	lines := make([]pgtype.UUID, len(positions))
	for i, p := range positions {
		lines[i] = parked.UUID(parked.Line(c.Consumer, p.Stream))
	}
	// A stream that still has its row has not been forgotten.
	forgotten, err := query[struct{ Through *time.Time }](ctx, c.db, `
		SELECT (SELECT pruned_through FROM waybill.consumers
			WHERE name = $2::text AND NOT EXISTS (SELECT FROM waybill.positions WHERE line = wanted.line))
		FROM unnest($1::uuid[]) WITH ORDINALITY AS wanted (line, n) ORDER BY n`, lines, c.Consumer)
	if err != nil {
		return err
	}
	for i, p := range positions {
		log, through := logs[i], forgotten[i].Through
		switch {
		case counts[p.Stream].Closed && through != nil && (log.LastAt == nil || !log.LastAt.After(*through)):
			r.Pruned++
		case log.NextAt != nil && log.Now.Sub(*log.NextAt) < r.grace:
			r.InFlight++
		default:
			r.Behind++
			r.note(c.db, p, counts[p.Stream].LastSequence)
		}
	}
	return nil
}

// findAhead reads the counters after the positions, so a higher position is really ahead.
func (r *reconciler) findAhead(ctx context.Context, db *database, positions []inbox.Position) error {
	positions = slices.DeleteFunc(positions, func(p inbox.Position) bool {
		if !r.covers(p.Consumer) || p.LastSequence == 0 {
			return true
		}
		given := r.sources[p.Stream.Source]
		r.sources[p.Stream.Source] = given
		return !given
	})
	produced := make([]int64, len(positions))
	for _, producer := range r.producers {
		logs, err := producer.logs(ctx, positions)
		if err != nil {
			return err
		}
		for i, log := range logs {
			produced[i] = max(produced[i], log.Last)
		}
	}
	for i, p := range positions {
		if p.LastSequence <= produced[i] {
			continue
		}
		r.Ahead++
		r.note(db, p, produced[i])
		if produced[i] > 0 && slices.ContainsFunc(r.consumers, func(c consumer) bool {
			return c.db == db && c.Consumer == p.Consumer && slices.Contains(c.Topics, p.Stream.Topic)
		}) {
			r.Level-- // findBehind counted it
		}
	}
	r.tell("Checking the positions in %s: %d ahead.", db.name, r.Ahead)
	return nil
}

// streamLog is a stream in an outbox. A time is nil if that event is not retained.
type streamLog struct {
	Last int64
	// NextAt is when the event after the consumer's position was appended, and LastAt the last one.
	NextAt, LastAt *time.Time
	Now            time.Time
}

func (db *database) logs(ctx context.Context, positions []inbox.Position) ([]streamLog, error) {
	var sources, topics, tenants, aggregates []string
	var applied []int64
	for _, p := range positions {
		sources, topics = append(sources, p.Stream.Source), append(topics, p.Stream.Topic)
		tenants, aggregates = append(tenants, p.Stream.Tenant), append(aggregates, p.Stream.Aggregate)
		applied = append(applied, p.LastSequence)
	}
	return query[streamLog](ctx, db, `
		SELECT coalesce(s.last_sequence, 0),
			(SELECT appended_at FROM waybill.events WHERE stream = s.stream AND sequence = p.applied + 1),
			(SELECT appended_at FROM waybill.events WHERE stream = s.stream AND sequence = s.last_sequence), now()
		FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::int8[]) WITH ORDINALITY AS p (source, topic, tenant, aggregate, applied, n)
		CROSS JOIN LATERAL waybill.streams_of(p.tenant, p.aggregate) AS keys
		LEFT JOIN LATERAL (
			SELECT stream, last_sequence FROM waybill.streams
			WHERE stream BETWEEN keys.low AND keys.high
				AND (source, topic, tenant_id, aggregate_id) = (p.source, p.topic, p.tenant, p.aggregate) LIMIT 1) AS s ON true
		ORDER BY n`, sources, topics, tenants, aggregates, applied)
}

func (r *reconciler) note(db *database, p inbox.Position, produced int64) {
	if len(r.Differences) < r.limit {
		r.Differences = append(r.Differences, difference{db.name, p.Consumer, p.Stream, produced, p.LastSequence})
	}
}

func (r *reconciler) print() {
	if len(r.Differences) > 0 {
		t := newTable("DATABASE", "CONSUMER", "STREAM", "PRODUCED", "APPLIED")
		for _, d := range r.Differences {
			t.add(d.Database, d.Consumer, d.Stream, d.Produced, d.Applied)
		}
		r.out.table(t)
		r.out.line("")
	}
	r.out.line("%d level, %d behind, %d ahead, %d in flight, %d closed and pruned, %d with no consumer.",
		r.Level, r.Behind, r.Ahead, r.InFlight, r.Pruned, r.NoConsumer)
	if r.Behind > 0 {
		r.out.line("Behind: see waybill status. If nothing is parked, pending or in a backlog, the broker lost events: use waybill republish.")
	}
	if r.Ahead > 0 {
		r.out.line("Ahead: the producer was restored to an earlier point, or one of its shards was not given. See waybill move --help.")
	}
	if r.NoConsumer > 0 {
		r.out.line("No consumer handles: %s. Check the spelling, or add the consumer's database with --database.", strings.Join(r.UnhandledTopics, ", "))
	}
	if len(r.OtherSources) > 0 {
		r.out.line("Not compared, since no given outbox has their streams: %s.", strings.Join(r.OtherSources, ", "))
	}
}

package check

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// ProducerTables is the producer's business schema. No constraint on changes could hide a fault.
const ProducerTables = `
	CREATE TABLE versions (stream text COLLATE "C" PRIMARY KEY, version int8 NOT NULL);
	CREATE TABLE changes (
		event_id text NOT NULL, stream text NOT NULL, version int8 NOT NULL, amount int8 NOT NULL,
		poison text NOT NULL, victim text NOT NULL, mendable bool NOT NULL, manner text NOT NULL,
		at timestamptz NOT NULL DEFAULT now());
	CREATE INDEX ON changes (event_id) WHERE poison <> '';`

// ConsumerTables is a consumer's business schema. Its effects take anything, any number of times.
const ConsumerTables = `
	CREATE TABLE turns (stream text COLLATE "C" PRIMARY KEY, turn int8 NOT NULL);
	CREATE TABLE effects (event_id text NOT NULL, stream text NOT NULL, version int8 NOT NULL, amount int8 NOT NULL, turn int8 NOT NULL);
	CREATE TABLE keys (key text PRIMARY KEY, calls int8 NOT NULL);
	CREATE TABLE mended (event_id text PRIMARY KEY);`

// WatchLetters is SQL that copies each quarantine in a schema of Waybill's as it commits. A letter that is later
// released, or pruned, would otherwise leave no trace.
func WatchLetters(schema string) string {
	return `
	CREATE TABLE IF NOT EXISTS quarantines (owner text, event_id text, cause text, at timestamptz);
	CREATE OR REPLACE FUNCTION copy_quarantine() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
		INSERT INTO public.quarantines VALUES (NEW.owner, coalesce(nullif(NEW.event_id, ''), encode(NEW.body, 'hex')), NEW.cause, clock_timestamp());
		RETURN NULL;
	END $$;
	CREATE TRIGGER copy_quarantine AFTER INSERT OR UPDATE ON ` + schema + `.parked
		FOR EACH ROW WHEN (NEW.state = 'quarantined') EXECUTE FUNCTION copy_quarantine();`
}

// Database is one service's, with the schemas that hold its dead letters.
type Database struct {
	*pgxpool.Pool
	Schemas []string
}

func appendRows[T any](ctx context.Context, to *[]T, db Database, sql string) error {
	rows, _ := db.Query(ctx, sql) // the rows carry the error
	var err error
	*to, err = pgx.AppendRows(*to, rows, pgx.RowToStructByPos[T])
	return err
}

// OpenLetters returns what is parked and not closed.
func (db Database) OpenLetters(ctx context.Context) (open []Quarantine, err error) {
	for _, schema := range db.Schemas {
		err = errors.Join(err, appendRows(ctx, &open, db, `SELECT owner, event_id, state || ' ' || cause, parked_at FROM `+
			schema+`.parked WHERE state NOT IN ('resolved', 'waived')`))
	}
	return open, err
}

// Backlog is how many events a consumer has acknowledged and not yet dealt with.
func (db Database) Backlog(ctx context.Context) (events int64, err error) {
	err = db.QueryRow(ctx, `SELECT count(*) FROM waybill.backlog`).Scan(&events)
	return events, err
}

// Read gathers the history of a run whose processes have ended.
func Read(ctx context.Context, producer Database, consumers map[string]Database, log Log) (*History, error) {
	h := &History{Effects: map[string][]Effect{}}
	err := appendRows(ctx, &h.Changes, producer, `SELECT event_id, stream, version, amount, poison, victim, mendable, at FROM changes`)
	for name, db := range consumers {
		var effects []Effect
		err = errors.Join(err, appendRows(ctx, &effects, db, `SELECT event_id, stream, version, amount, turn FROM effects`),
			appendRows(ctx, &h.Open, db, `SELECT consumer, event_id, 'backlog', stored_at FROM waybill.backlog`))
		h.Effects[name] = effects
	}
	all := maps.Clone(consumers)
	all[Relay] = producer
	for _, db := range all {
		open, openErr := db.OpenLetters(ctx)
		h.Open = append(h.Open, open...)
		err = errors.Join(err, openErr, appendRows(ctx, &h.Quarantines, db, `SELECT owner, event_id, cause, at FROM quarantines`))
	}
	if err == nil {
		h.Log, err = log.records(ctx)
	}
	return h, err
}

// Log is a topic, as another Kafka client than Waybill's sees it.
type Log struct {
	*kgo.Client
	Topic      string
	Partitions int32
}

func (l Log) ends(ctx context.Context) (map[int32]int64, error) {
	request, topic := kmsg.NewPtrListOffsetsRequest(), kmsg.ListOffsetsRequestTopic{Topic: l.Topic}
	for p := range l.Partitions {
		partition := kmsg.NewListOffsetsRequestTopicPartition()
		partition.Partition, partition.Timestamp = p, -1
		topic.Partitions = append(topic.Partitions, partition)
	}
	request.Topics = append(request.Topics, topic)
	response, err := request.RequestWith(ctx, l)
	if err != nil {
		return nil, err
	}
	ends := map[int32]int64{}
	for _, topic := range response.Topics {
		for _, p := range topic.Partitions {
			ends[p.Partition], err = p.Offset, errors.Join(err, kerr.ErrorForCode(p.ErrorCode))
		}
	}
	return ends, err
}

// Lag is how many records a group has not acknowledged.
func (l Log) Lag(ctx context.Context, group string) (lag int64, err error) {
	request := kmsg.NewPtrOffsetFetchRequest()
	request.Group = group
	response, err := request.RequestWith(ctx, l)
	if err != nil {
		return 0, err
	}
	for _, topic := range response.Topics {
		for _, p := range topic.Partitions {
			lag -= max(p.Offset, 0)
		}
	}
	ends, err := l.ends(ctx)
	for _, end := range ends {
		lag += end
	}
	return lag, errors.Join(err, kerr.ErrorForCode(response.ErrorCode))
}

func (l Log) records(ctx context.Context) (records []Record, err error) {
	ends, err := l.ends(ctx)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(ends, func(_ int32, end int64) bool { return end == 0 })
	l.AddConsumeTopics(l.Topic)
	for len(ends) > 0 {
		fetches := l.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return nil, fmt.Errorf("read the broker's log: %w", err)
		}
		for r := range fetches.RecordsAll() {
			records = append(records, recordOf(r))
			if r.Offset+1 >= ends[r.Partition] {
				delete(ends, r.Partition)
			}
		}
	}
	return records, nil
}

func recordOf(r *kgo.Record) Record {
	header := func(name string) string {
		for _, h := range r.Headers {
			if h.Key == name {
				return string(h.Value)
			}
		}
		return ""
	}
	record := Record{EventID: header("ce_id"), Marker: header("ce_type") == "waybill.Marker", Partition: r.Partition, Offset: r.Offset}
	if record.EventID == "" {
		record.EventID = fmt.Sprintf("%x", r.Value)
		return record
	}
	record.Stream = header("ce_source") + "/" + header("ce_tenantid") + "/" + header("ce_subject")
	record.Sequence, _ = strconv.ParseInt(header("ce_aggregatesequence"), 10, 64) // 0 if it has none
	return record
}

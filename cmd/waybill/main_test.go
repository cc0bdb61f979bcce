package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// typed runs a command line with some input, checks its exit code, and returns all that it printed.
func typed(t *testing.T, want int, input string, args ...string) string {
	t.Helper()
	var out bytes.Buffer
	require.Equal(t, want, run(t.Context(), args, strings.NewReader(input), &out, &out), "%q\n%s", args, &out)
	require.False(t, strings.ContainsFunc(strings.ReplaceAll(out.String(), "\n", ""), isHidden), "%q", &out)
	return out.String()
}

// on points a command line at a schema of the shared server.
func on(schema, line string, more ...string) []string {
	return slices.Concat(strings.Fields(line), more, []string{"-d", pgtest.DSN(), "--schema", schema})
}

// shell returns a function that runs a command line on a schema, with no input.
func shell(t *testing.T, schema string) func(want int, line string) string {
	t.Parallel()
	return func(want int, line string) string {
		t.Helper()
		return typed(t, want, "", on(schema, line)...)
	}
}

func TestFindAndDecide(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	const hostile = "\x1b[2J\u009b\u202e\x7f"
	s.Deliver(s.Event("tn-a", "ord-1", 1, lettertest.Order{Problem: hostile}))
	id := s.LetterID("ord-1.1")
	s.Quarantine("tn-b", "ord-2")
	assert.Regexp(t, `(?s)tn-a.*PERMANENT_FAILURE.*`+deadletter.PermanentFailure.Advice(), waybill(3, "status"))
	assert.Contains(t, waybill(0, "dl list --cause permanent-failure --state Open --since 2h"), id)
	assert.Contains(t, waybill(0, "dl show "+id), `\x1b[2J\u009b\u202e\x7f`)
	var e deadletter.Evidence
	require.NoError(t, json.Unmarshal([]byte(waybill(0, "dl show --json "+id)), &e))
	assert.Contains(t, e.History[0].Error, hostile)

	waybill(2, "dl waive --all --tenant= -y -r x")
	waybill(2, "dl waive --all -y")
	waybill(1, "dl waive --all -r x")
	assert.Contains(t, waybill(0, "dl waive --all --dry-run"), "2 letters")
	assert.Zero(t, s.Count("parked WHERE request IS NOT NULL"))
	assert.Contains(t, waybill(4, "dl replay --wait 50ms "+id), "is not running")

	s.RunConsumer()
	s.AwaitCount(0, "parked WHERE request IS NOT NULL")
	assert.Contains(t, waybill(3, "dl replay --wait 1m "+id), `PERMANENT_FAILURE: create the job: \x1b[2J`)
	waybill(0, "dl waive --all -t tn-b -y -r junk --wait 1m --actor ann")
	s.Fixed.Store(true)
	waybill(0, "dl repair --version 1 --wait 1m "+id)
	assert.Equal(t, []string{"ord-1.1"}, s.Effects())
	assert.Regexp(t, `ann .*waive.*junk`, waybill(0, "audit -t tn-b"))
}

func TestReconcileAndMend(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	stopConsumer := s.RunConsumer()
	s.AwaitCount(1, "replicas")
	id := s.Append("tn-a", "ord-1", lettertest.Order{})
	assert.Contains(t, waybill(3, "trace "+id), "no record")
	assert.Contains(t, waybill(0, "reconcile"), "1 in flight")
	assert.Contains(t, waybill(3, "reconcile --grace 0"), "1 behind")
	s.RunRelay()
	s.AwaitCount(1, "effects")
	s.AwaitCount(1, "publications")
	assert.Regexp(t, `(?s)appended.*applied`, waybill(0, "trace "+id))
	assert.Contains(t, waybill(0, "republish -y --wait 1m"), "1 of 1")
	stopConsumer()
	const move = "move fulfillment-v1 --source order-service --topic orders -t tn-a --aggregate ord-1 -y -r x --to "
	assert.Contains(t, waybill(1, move+"0"), "add --after-restore")
	waybill(0, move+"0 --after-restore")
	waybill(0, move+"5")
	assert.Contains(t, waybill(3, "reconcile"), "0 level, 0 behind, 1 ahead")
	pgtest.Exec(t, s.Pool, `SET LOCAL search_path = `+s.Schema+`; DELETE FROM positions; UPDATE streams SET closed = true`)
	waybill(3, "reconcile --grace 0")
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.consumers SET pruned_through = now()`)
	assert.Contains(t, waybill(0, "reconcile --grace 0"), "1 closed and pruned")

	waybill(0, "pause fulfillment-v1 -t tn-a")
	assert.Equal(t, 1, s.Count("pauses"))
	waybill(0, "resume fulfillment-v1 -t tn-a")
	waybill(0, "erase -t tn-a -y -r x")
	assert.Equal(t, 1, s.Count("events WHERE erased"))
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.publications SET recorded_at = now() - '10 days'::interval`)
	assert.Contains(t, waybill(0, "prune -y -r x"), "The outbox is left as it is")
	assert.Equal(t, 1, s.Count("events"), "its relay may keep events longer than the default")
	waybill(2, "prune --older-than 1M -y -r x")
	waybill(2, "republish --since today --until yesterday -y")
	waybill(0, "prune --older-than 1ms -y -r x")
	assert.Zero(t, s.Count("pauses")+s.Count("events"))
	waybill(0, "drop fulfillment-v1 -y -r x")
	assert.Zero(t, s.Count("consumers"))
}

func TestCancelARepublish(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.Append("tn-a", "ord-1", lettertest.Order{})
	broker := membus.New()
	relay, err := outbox.NewRelay(s.Pool, broker, outbox.RelayConfig{Schema: s.Schema, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	require.NoError(t, relay.Drain(t.Context()))
	broker.SetFaults(membus.Faults{PublishError: func(bus.Message) error { return errors.New("no such topic") }})
	waybill(4, "republish -y --wait 1ms")
	require.NoError(t, relay.Drain(t.Context()))

	cure := regexp.MustCompile(`(?s)cannot publish to orders.*waybill (republish cancel \S+)`).FindStringSubmatch(waybill(3, "status"))
	require.NotEmpty(t, cure)
	waybill(0, cure[1]+" --dry-run")
	require.Equal(t, 1, s.Count("republishes WHERE finished_at IS NULL"))
	assert.Contains(t, waybill(0, cure[1]+" --actor ann -r gone"), "The rest is cancelled")
	assert.Zero(t, s.Count("republishes WHERE finished_at IS NULL"))
	assert.Regexp(t, `ann .*republish.*cancelled.*gone`, waybill(0, "audit"))
	assert.Contains(t, waybill(1, "republish cancel 00000000-0000-0000-0000-000000000000"), "has no republish")
}

func TestTraceDoesNotMixEventsThatShareAnID(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.Append("tn-a", "ord-1", lettertest.Order{})
	s.Append("tn-b", "ord-2", lettertest.Order{})
	s.Append("tn-b", "ord-3", lettertest.Order{})
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.events SET event_id = 'same', source = CASE aggregate_id WHEN 'ord-3' THEN 'depot' ELSE source END`)
	assert.Contains(t, waybill(2, "trace same"), "3 events have this ID")
	assert.Contains(t, waybill(3, "trace same -t tn-a"), "ord-1")
	assert.Contains(t, waybill(2, "trace same -t tn-b"), "--tenant tn-b --source depot")
	assert.Contains(t, waybill(3, "trace same -t tn-b --source depot"), "ord-3")
}

func TestASlowEventShowsAsBacklogAndNotAsAFailure(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.RunRelay()
	s.AwaitCount(1, "lease WHERE expires_at > now()")
	s.HoldCall(s.Event("tn-a", "ord-1", 1, lettertest.Order{}))
	assert.Regexp(t, `(?s)all is well \(0 dead letters, 0 retrying, 0 waiting\).*1 in the backlog, oldest .*1 call running`, waybill(0, "status"))
	assert.NotRegexp(t, `backlog|call`, waybill(0, "status -t tn-b"))
	trace := waybill(3, "trace ord-1.1")
	assert.Contains(t, trace, "set aside")
	assert.NotContains(t, trace, "no record")
	waybill(1, "trace ord-1.1 -t tn-b")

	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.backlog SET stored_at = now() - interval '1 hour'`)
	assert.Contains(t, waybill(3, "status"), "has had events in its backlog for 1h")
}

func TestMigrateAndDoctor(t *testing.T) {
	schema, pool := pgtest.Schema(t), pgtest.Pool(t)
	waybill := shell(t, schema)
	assert.Contains(t, waybill(1, "status"), "no outbox and no inbox")
	waybill(0, "migrate outbox")
	assert.Contains(t, waybill(1, "pause billing"), "has no inbox")
	assert.Contains(t, waybill(2, "prune -y -r x"), "give --older-than")
	pgtest.Exec(t, pool, "CREATE ROLE "+schema)
	defer pgtest.Exec(t, pool, "DROP OWNED BY "+schema+"; DROP ROLE "+schema)
	report := waybill(3, "doctor --role "+schema)
	assert.Regexp(t, `(?s)lacks DELETE on events.*No relay`, report)
	cure := regexp.MustCompile("`waybill (.*)` prints").FindStringSubmatch(report)[1]
	pgtest.Exec(t, pool, typed(t, 0, "", strings.Fields(cure)...)+"ALTER TABLE "+schema+".events SET UNLOGGED")
	assert.Regexp(t, `(?s)grants +ok.*UNLOGGED`, waybill(3, "doctor --role "+schema))
	assert.Contains(t, waybill(0, "migrate inbox --dir "+t.TempDir()), "waybill_inbox.up.sql")
}

func TestPrintedMigrationsMakeTheTables(t *testing.T) {
	schema, pool := pgtest.Schema(t), pgtest.Pool(t)
	waybill := shell(t, schema)
	assert.NotContains(t, waybill(0, "migrate inbox --print"), "events_position_key")
	pgtest.Exec(t, pool, waybill(0, "migrate --print"))
	assert.Regexp(t, `(?s)no relay, 0 pending.*no consumer has run yet`, waybill(3, "status"))
	assert.Regexp(t, `schema +ok`, waybill(3, "doctor"))
}

func TestSchemaWithAnotherToolsMigrations(t *testing.T) {
	schema := pgtest.Schema(t)
	waybill := shell(t, schema)
	pgtest.Exec(t, pgtest.Pool(t), "CREATE SCHEMA IF NOT EXISTS "+schema+"; CREATE TABLE "+schema+".migrations (id int, name text)")
	assert.Contains(t, waybill(1, "migrate outbox"), "give Waybill a schema of its own")
}

func TestOnlyYesConfirms(t *testing.T) {
	t.Parallel()
	s := lettertest.New(t)
	for i, c := range []struct {
		answer    string
		confirmed bool
	}{{"y\n", true}, {" YES\r\n", true}, {"y", true}, {"\n", false}, {"n\ny\n", false}, {"yes please\n", false}, {"", false}} {
		id := s.Quarantine("tn-a", fmt.Sprint("ord-", i))
		code, requests := exitFailed, 0
		if c.confirmed {
			code, requests = exitPending, 1
		}
		assert.Contains(t, typed(t, code, c.answer, on(s.Schema, "dl waive -r junk --wait 0 "+id)...), "Go on? [y/N]")
		assert.Equal(t, requests, s.Count("parked WHERE request = 'waive' AND id = '"+id+"'"), "%q", c.answer)
	}
}

func TestRepairFromAFileAndHeaders(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	broken := s.Event("tn-a", "ord-1", 1, lettertest.Order{})
	broken.Data = []byte(`{"note": "café"`)
	mislabelled := s.Message(s.Event("tn-a", "ord-2", 1, lettertest.Order{Problem: "x"}))
	mislabelled.Headers["ce_type"] = "OrderAcepted"
	s.DeliverMessages(s.Message(broken), mislabelled)
	first, second := s.LetterID("ord-1.1"), s.LetterID("ord-2.1")
	s.RunConsumer()

	file := filepath.Join(t.TempDir(), "body.json")
	waybill(0, "dl show --save-body "+file+" "+first)
	waybill(1, "dl show --save-body "+file+" "+second)
	saved, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Equal(t, broken.Data, saved)

	waybill(1, "dl repair --body "+file+".missing "+first)
	assert.Contains(t, waybill(2, "dl repair --body - "+first), "body is empty")
	assert.Contains(t, typed(t, 2, strings.Repeat(" ", 2<<20), on(s.Schema, "dl repair --body - "+first)...), "more than the 1000000 bytes")
	waybill(2, "dl repair --header ce_type "+second)
	require.Zero(t, s.Count("parked WHERE repaired"))
	assert.Regexp(t, `MALFORMED: .*invalid character '}'`, typed(t, 3, `{"note": "x",}`, on(s.Schema, "dl repair --wait 1m --body - "+first)...))

	require.NoError(t, os.WriteFile(file, slices.Concat([]byte("\uFEFF"), saved, []byte("}\r\n")), 0o600))
	waybill(0, "dl repair --wait 1m --body "+file+" "+first)
	typed(t, 0, `{"note": "piped"}`, on(s.Schema, "dl repair --wait 1m --body - --header ce_type=OrderAccepted "+second,
		"--header", "Content-Type: application/json; charset=utf-8")...)
	assert.Equal(t, []string{"café", "piped"}, pgtest.Column[string](t, s.Pool, `SELECT note FROM `+s.Schema+`.effects ORDER BY id`))
	assert.Contains(t, waybill(0, "dl show "+second), "Content-Type: application/json; charset=utf-8")
}

func TestWaiveThatLeavesAGapNeedsAttention(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.Bus.SetFaults(membus.Faults{MaxMessageBytes: 1})
	s.RunRelay()
	id := s.LetterID(s.Append("tn-a", "ord-1", lettertest.Order{}))
	assert.Contains(t, waybill(3, "dl waive -y -r x --wait 1m "+id), "Consumers will wait")
}

func TestReconcileNamesTopicsWithNoConsumer(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.RunConsumer()
	s.AwaitCount(1, "replicas")
	for _, aggregate := range []string{"ord-1", "ord-2", "ord-3"} {
		s.Append("tn-a", aggregate, lettertest.Order{})
	}
	assert.Regexp(t, `3 in flight.* 0 with no consumer.\n$`, waybill(0, "reconcile --grace 1h"))
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.streams SET topic = 'odrers' WHERE aggregate_id <> 'ord-1'`)
	assert.Regexp(t, `1 in flight.* 2 with no consumer.\nNo consumer handles: odrers\. `, waybill(0, "reconcile --grace 1h"))
	var r reconciliation
	require.NoError(t, json.Unmarshal([]byte(waybill(0, "reconcile --grace 1h --json")), &r))
	assert.Equal(t, reconciliation{InFlight: 1, NoConsumer: 2, UnhandledTopics: []string{"odrers"}, Differences: []difference{}}, r)
}

func TestMissingTopicIsExplainedUntilItsWaiveEnds(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	failWith := func(text string) {
		s.Bus.SetFaults(membus.Faults{PublishError: func(bus.Message) error { return errors.New(text) }})
	}
	failWith("no such topic")
	s.RunRelay()
	id := s.LetterID(s.Append("tn-a", "ord-1", lettertest.Order{}))
	report := waybill(0, "status")
	assert.Contains(t, report, ": still retrying (0 dead letters, 1 retrying")
	assert.Contains(t, report, deadletter.PublishFailed.Advice())
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET parked_at = now() - interval '1 hour'`)
	assert.Equal(t, 1, strings.Count(waybill(3, "status"), deadletter.PublishFailed.Advice()))

	const waits = `The waive waits for the relay to publish its marker to topic "orders". The relay's latest error: `
	assert.Contains(t, waybill(4, "dl waive -y -r x --wait 50ms "+id), waits+"no such topic")
	failWith("no access")
	s.AwaitCount(1, "parked WHERE request = 'waive' AND history -> -1 ->> 'error' LIKE '%no access%'")
	assert.Contains(t, waybill(0, "dl show "+id), waits+"no access")
	assert.Contains(t, waybill(1, "dl waive -y -r x "+id), waits+"no access")
	s.LetterID(s.Append("tn-a", "ord-1", lettertest.Order{}))
	assert.Contains(t, waybill(4, "dl waive --all --state waiting -y -r x --wait 0"), `marker to topic "orders"`)

	s.Bus.SetFaults(membus.Faults{})
	s.AwaitCount(2, "parked WHERE state = 'waived'")
	assert.NotContains(t, waybill(0, "dl show "+id), "The waive waits")
	assert.Contains(t, waybill(0, "status"), "all is well")
}

func TestFailuresAreFoldedAndIndented(t *testing.T) {
	var history []deadletter.Attempt
	for i, text := range []string{"down", "down", "down", "panic\n\tmain.go:1\tx\x1b[2J", "down"} {
		history = append(history, deadletter.Attempt{At: time.Unix(int64(i), 0), Cause: deadletter.HandlerFailed, Error: text})
	}
	var out strings.Builder
	printFailures(printer{&out}, history)
	assert.Equal(t, `
Failures
  1970-01-01T00:00:00Z HANDLER_FAILED, recorded 3 times, last at 1970-01-01T00:00:02Z
  | down
  1970-01-01T00:00:03Z HANDLER_FAILED
  | panic
  |     main.go:1\tx\x1b[2J
  1970-01-01T00:00:04Z HANDLER_FAILED
  | down
`, out.String())
}

func TestRejectedTopicNameIsNotBlamedOnALimit(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.Bus.SetFaults(membus.Faults{PublishError: func(bus.Message) error { return fmt.Errorf("%w: bad name", bus.ErrRejected) }})
	s.RunRelay()
	id := s.LetterID(s.Append("tn-a", "ord-1", lettertest.Order{}))
	assert.Regexp(t, `What to do +Read the error\. If the event is too large.*illegal topic name`, waybill(0, "dl show "+id))
}

func TestTenantBehindAnothersBacklogIsNotCalledWell(t *testing.T) {
	assert.Empty(t, relayProblems(&outbox.Status{RelayLive: true}))
	assert.Len(t, relayProblems(&outbox.Status{RelayLive: true, Approximate: true}), 1)
}

func TestSeveralDatabases(t *testing.T) {
	t.Parallel()
	producer, consumer, empty := lettertest.New(t), lettertest.New(t), pgtest.Schema(t)
	consumer.Bus = producer.Bus
	both := func(want int, line string, more ...string) string {
		t.Helper()
		return typed(t, want, "", on(consumer.Schema, "", on(producer.Schema, line, more...)...)...)
	}
	producer.RunRelay()
	consumer.RunConsumer()
	applied := producer.Append("tn-a", "ord-1", lettertest.Order{})
	stuck := producer.Append("tn-a", "ord-2", lettertest.Order{Problem: "no depot"})
	consumer.LetterID(stuck)
	consumer.AwaitCount(1, "effects")
	pgtest.Eventually(t, func() bool { return producer.Count("publications, unnest(offsets)") == 2 })

	assert.Regexp(t, `(?s)#1: all is well.*#2: needs attention.*PERMANENT_FAILURE.*gave for \w+#2`, both(3, "status"))
	assert.Regexp(t, `(?s)#1 +order-service +appended.*#2 +fulfillment-v1 +applied`, both(0, "trace "+applied))
	assert.Regexp(t, `#2 +fulfillment-v1 +parked`, both(3, "trace "+stuck))
	assert.Regexp(t, `(?s)#2 +fulfillment-v1 .*ord-2 .*1 level, 1 behind, 0 ahead`, both(3, "reconcile --grace 0"))
	assert.Regexp(t, `(?s)#1: the outbox.*#2: the inbox`, both(0, "migrate"))
	assert.Contains(t, both(2, "dl list"), "takes one --database")
	assert.Contains(t, both(2, "status --schema "+empty), "once for each")

	// One that cannot be read spoils only its own status, and stops an erasure before it starts.
	third := on(empty, "")
	assert.Regexp(t, `(?s)#1: could not be read.*#3: needs attention`, both(1, "status", third...))
	both(1, "erase -t tn-a -y -r x", third...)
	require.Zero(t, producer.Count("erasures")+consumer.Count("erasures"))
	assert.Regexp(t, stuck+`.* is quarantined at fulfillment-v1 .* --id \S+, or add --drop-unapplied`, both(3, "erase -t tn-a -y -r x --wait 50ms"))
	require.Zero(t, producer.Count("events WHERE erased"))
	assert.Regexp(t, `2 events and 0 letters in \w+#1, 0 events and 1 letter in \w+#2`, both(0, "erase -t tn-a -y -r x --drop-unapplied"))
	assert.Zero(t, producer.Count("events WHERE NOT erased")+consumer.Count("parked WHERE body IS NOT NULL"))
}

func TestHowTheDatabaseSpellsBytesAndTimesChangesNoOutput(t *testing.T) {
	s := lettertest.New(t)
	s.Quarantine("tn-a", "ord-1")
	id := s.LetterID("ord-1.1")
	with := func(options string, want int, line string) string {
		t.Setenv("PGOPTIONS", options)
		return typed(t, want, "", on(s.Schema, line)...)
	}
	const styles = "-c DateStyle=German -c bytea_output=escape -c IntervalStyle=iso_8601"
	assert.Regexp(t, `tn-a.*PERMANENT_FAILURE`, with(styles, 3, "status"))
	with(styles, 4, "dl replay --wait 1ms "+id)
	for _, line := range []string{"dl list --json", "dl show --json " + id, "audit --json", "prune --older-than 1d --dry-run --json"} {
		assert.Equal(t, with("", 0, line), with(styles, 0, line), line)
	}
}

func TestAQueryModeInTheConnectionStringIsKept(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Database(t)
	with := dsn + " default_query_exec_mode=simple_protocol"
	if u, err := url.Parse(dsn); err == nil && u.Scheme != "" {
		u.RawQuery += "&default_query_exec_mode=simple_protocol"
		with = u.String()
	}
	db, err := open(t.Context(), with, "")
	require.NoError(t, err)
	defer db.pool.Close()
	assert.Equal(t, pgx.QueryExecModeSimpleProtocol, db.pool.Config().ConnConfig.DefaultQueryExecMode)
}

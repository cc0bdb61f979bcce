package main

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// shell returns a function that runs a command line on a schema, with no input, and checks its exit code.
func shell(t *testing.T, schema string) func(want int, line string) string {
	t.Parallel()
	return func(want int, line string) string {
		t.Helper()
		var out bytes.Buffer
		code := run(t.Context(), append(strings.Fields(line), "-d", pgtest.DSN(), "--schema", schema), strings.NewReader(""), &out, &out)
		require.Equal(t, want, code, "%s\n%s", line, &out)
		require.False(t, strings.ContainsFunc(strings.ReplaceAll(out.String(), "\n", ""), isHidden), "%q", &out)
		return out.String()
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
	waybill(3, "dl replay --wait 1m "+id)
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
	waybill(0, "move fulfillment-v1 --source order-service --topic orders -t tn-a --aggregate ord-1 --to 5 -y -r x")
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
	waybill(0, "prune --older-than 1ms -y -r x")
	assert.Zero(t, s.Count("pauses")+s.Count("events"))
	waybill(0, "drop fulfillment-v1 -y -r x")
	assert.Zero(t, s.Count("consumers"))
}

func TestMigrateAndDoctor(t *testing.T) {
	schema, pool := pgtest.Schema(t), pgtest.Pool(t)
	waybill := shell(t, schema)
	assert.Contains(t, waybill(1, "status"), "no outbox and no inbox")
	waybill(0, "migrate outbox")
	assert.Contains(t, waybill(1, "pause billing"), "has no inbox")
	pgtest.Exec(t, pool, "CREATE ROLE "+schema)
	defer pgtest.Exec(t, pool, "DROP OWNED BY "+schema+"; DROP ROLE "+schema)
	assert.Regexp(t, `(?s)lacks DELETE on events.*No relay`, waybill(3, "doctor --role "+schema))
	pgtest.Exec(t, pool, waybill(0, "migrate outbox --grants "+schema)+"ALTER TABLE "+schema+".events SET UNLOGGED")
	assert.Regexp(t, `(?s)grants +ok.*UNLOGGED`, waybill(3, "doctor --role "+schema))
	assert.Contains(t, waybill(0, "migrate inbox --dir "+t.TempDir()), "waybill_inbox.up.sql")
}

func TestTimeSpellings(t *testing.T) {
	want := time.Date(2026, 3, 1, 15, 4, 0, 0, time.UTC)
	for _, text := range []string{"2026-03-01t15:04:00z", "2026-03-01 15:04", "2026-03-01 16:04:00+01", want.String(), "1 day 2h ago", "26H"} {
		got, err := parseTime(text, want.Add(26*time.Hour))
		assert.True(t, err == nil && got.Equal(want), "%s: %v, %v", text, got, err)
	}
}

package formats_test

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

var update = flag.Bool("update", false, "write the fixture with today's code; never after the first release")

// longAgo stands for every time in the fixture, so that all is due, and past every window, whenever the test runs.
const longAgo = "2020-01-01 00:00:00+00"

var junk = bus.Message{Topic: "orders", Key: "junk", Headers: map[string]string{"odd": "\x00\xff%'"}, Body: []byte("\x00\xff\\")}

func writeFixture(t *testing.T) {
	s := migrate(t, pgtest.Connect(t, pgtest.Database(t)))
	const effects = "CREATE TABLE effects (n int8 GENERATED ALWAYS AS IDENTITY, aggregate text, data text);\n"
	pgtest.Exec(t, s.pool, effects)
	s.leaveWorkUnfinished()

	files, err := outbox.Migrations(outbox.DefaultSchema)
	require.NoError(t, err)
	more, err := inbox.Migrations(inbox.DefaultSchema)
	require.NoError(t, err)
	maps.Copy(files, more)
	parts := []string{"-- A database as the first release left it. Do not edit: see formats_test.go.\n"}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		parts = append(parts, files[name])
	}
	parts = append(append(parts, effects), s.dumpData()...)
	require.NoError(t, os.WriteFile(fixture, []byte(strings.Join(parts, "\n")+"\n"), 0o644))
}

func (s *service) leaveWorkUnfinished() {
	t, ctx := s.t, s.t.Context()
	open, err := s.pool.Begin(ctx)
	require.NoError(t, err)
	defer open.Rollback(ctx)
	_, err = s.writer.Append(ctx, open, notes("hole1")...)
	require.NoError(t, err)

	drafts := notes("closed1", "loose1", "poison1", "poison2", "refused1", "refused2", "plain1", "unavailable1", "unavailable2",
		"delayed1", "dropped1", "dropped2", "failing1", "failing2", "replayed1", "waived1", "waived2", "mended1", "gap1", "gap2")
	suffix := map[string]string{"suffix": " é%"}
	drafts[0].ClosesStream, drafts[1].Unsequenced, drafts[3].Metadata, drafts[5].Metadata = true, true, suffix, suffix
	require.NoError(t, s.append(drafts...))
	pgtest.Exec(t, s.pool, `UPDATE waybill.events SET appended_at = '`+longAgo+`', occurred_at = '`+longAgo+`'`)

	down := errors.New("it is down")
	publishFailing := func(failures map[string]error) {
		s.broker.SetFaults(membus.Faults{PublishError: func(m bus.Message) error { return failures[string(m.Body)] }})
		require.NoError(t, s.relay.Drain(ctx))
	}
	publishFailing(map[string]error{`"unavailable1"`: down, `"refused1"`: bus.ErrRejected, `"delayed1"`: down, `"dropped1"`: bus.ErrRejected})
	s.decide(s.registry.Waive, deadletter.Filter{EventID: "dropped1"})
	publishFailing(map[string]error{`"unavailable1"`: down})

	permanent := inbox.Permanent(down)
	s.failures = map[string]error{
		"failing1": inbox.RetryAfter(down, time.Hour), "poison1": permanent, "replayed1": permanent, "waived1": permanent, "mended1": permanent,
	}
	delivered := slices.DeleteFunc(s.broker.Messages("orders"), func(m bus.Message) bool { return string(m.Body) == `"gap1"` })
	s.apply(append(delivered, junk)...)
	delete(s.failures, "replayed1")
	s.decide(s.registry.Replay, deadletter.Filter{EventID: "replayed1"})
	s.decide(s.registry.Waive, deadletter.Filter{EventID: "waived1"})
	require.NoError(t, s.consumer.Drain(ctx))
	_, err = s.registry.Repair(ctx, operator, s.letter(deadletter.Filter{EventID: "mended1"}), deadletter.Repair{Body: []byte(`"as repaired"`)})
	require.NoError(t, err)

	require.NoError(t, open.Commit(ctx))
	pending := notes("plain2")[0]
	pending.Metadata = suffix
	require.NoError(t, s.append(pending))
}

// dumpData returns plain statements, since pg_dump's output needs psql and a server as new as itself.
func (s *service) dumpData() (statements []string) {
	for _, table := range pgtest.Column[string](s.t, s.pool, `
		SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname IN ('waybill', 'public') ORDER BY 1`) {
		const columns = ` FROM pg_attribute WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum`
		names := pgtest.Column[string](s.t, s.pool, `SELECT quote_ident(attname)`+columns, table)
		values := pgtest.Column[string](s.t, s.pool, `
			SELECT format(CASE atttypid
				WHEN 'timestamptz'::regtype THEN 'quote_nullable(CASE WHEN isfinite(%1$I) THEN %2$L ELSE %1$I::text END)'
				ELSE 'quote_nullable(%1$I)' END, attname, $2::text)`+columns, table, longAgo)
		rows := pgtest.Column[string](s.t, s.pool, `SELECT concat_ws(', ', `+strings.Join(values, ", ")+`) FROM `+table+` ORDER BY 1`)
		statements = append(statements, "DELETE FROM "+table+";")
		if len(rows) > 0 {
			statements = append(statements, fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES\n(%s);\n",
				table, strings.Join(names, ", "), strings.Join(rows, "),\n(")))
		}
	}
	return append(statements, pgtest.Column[string](s.t, s.pool, `
		SELECT format('SELECT setval(%L, %s);', schemaname || '.' || sequencename, last_value)
		FROM pg_sequences WHERE last_value IS NOT NULL ORDER BY 1`)...)
}

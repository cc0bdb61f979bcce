package parked

import (
	"maps"
	"slices"
	"uuid"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/pg"
	"github.com/parcelflow/waybill/internal/schema"
)

// RelayRows selects the relay's open rows, in the words of their index.
const RelayRows = `owner = 'relay' AND closed_at IS NULL`

// CodeRowChanged is the SQLSTATE with which [RelaySteps.LockUnchanged] fails.
const CodeRowChanged = "WB012"

// RelaySteps adds the relay's statements to a batch that runs as one
// transaction. A step's results are there once the batch has been sent.
type RelaySteps struct {
	Batch  *pgx.Batch
	Schema *schema.Schema
}

func (r RelaySteps) add(sql string, args ...any) *pgx.QueuedQuery {
	return r.Batch.Queue(r.Schema.SQL(sql), args...)
}

// UUIDs is [UUID] for many keys.
func UUIDs(ids []uuid.UUID) []pgtype.UUID {
	keys := make([]pgtype.UUID, len(ids))
	for i, id := range ids {
		keys[i] = UUID(id)
	}
	return keys
}

// Load reads the rows with these IDs that exist.
func (r RelaySteps) Load(ids []uuid.UUID, rows *[]*Row) {
	r.add(`SELECT `+Columns+` FROM waybill.parked AS p WHERE id = ANY ($1::uuid[])`, UUIDs(ids)).Query(pg.Into(rows, Scan))
}

// HeldLines reads which of these lines have rows.
func (r RelaySteps) HeldLines(lines []uuid.UUID, held *[]uuid.UUID) {
	scan := func(row pgx.CollectableRow) (uuid.UUID, error) { return pgx.RowTo[[16]byte](row) }
	// From the back of the line, where no dead rows are.
	r.add(`
		SELECT wanted FROM unnest($1::uuid[]) AS wanted
		CROSS JOIN LATERAL (SELECT FROM waybill.parked WHERE line = wanted ORDER BY turn DESC LIMIT 1) AS p`,
		UUIDs(lines)).Query(pg.Into(held, scan))
}

// Due reads a topic's due rows that are first in their line, each followed by
// some that wait behind it, and counts the rows that were due. A due row further
// back has a request, which it keeps until its turn.
func (r RelaySteps) Due(topic string, limit, maxBytes int, rows *[]*Row, due *int) {
	const dueSQL = `
		WITH due AS MATERIALIZED (
			SELECT id, line, turn, line IS NULL OR turn = (SELECT min(turn) FROM waybill.parked WHERE line = d.line) AS first
			FROM waybill.parked AS d
			WHERE ` + RelayRows + ` AND topic = $1::text AND coalesce(due_at, 'infinity') <= now()
			ORDER BY coalesce(due_at, 'infinity') LIMIT $2::int4
		)`
	r.add(dueSQL+`, early AS (
			UPDATE waybill.parked SET due_at = NULL WHERE id = ANY (ARRAY(SELECT id FROM due WHERE NOT first))
		)
		SELECT count(*) FROM due`, topic, limit).QueryRow(func(row pgx.Row) error { return row.Scan(due) })
	r.add(dueSQL+`
		SELECT `+Columns+` FROM (
			SELECT p.*, sum(coalesce(octet_length(p.message) + octet_length(p.body) + coalesce(octet_length(p.repair_body), 0), 0))
				OVER (ORDER BY p.turn ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
			FROM due CROSS JOIN LATERAL (
				(SELECT * FROM waybill.parked WHERE id = due.id AND due.line IS NULL)
				UNION ALL
				(SELECT * FROM waybill.parked WHERE line = due.line AND turn >= due.turn ORDER BY turn
					LIMIT $2::int4 / greatest((SELECT count(*) FROM due WHERE first), 1))
			) AS p
			WHERE due.first
		) AS p
		WHERE coalesce(before, 0) < $3::int8 ORDER BY p.turn`, topic, limit, maxBytes).Query(pg.Into(rows, Scan))
}

// RetryNow makes every row due that was to be tried again later.
func (r RelaySteps) RetryNow() {
	r.add(`UPDATE waybill.parked SET due_at = now() WHERE ` + RelayRows + ` AND due_at > now()`)
}

// LockUnchanged locks rows, and fails the transaction with [CodeRowChanged] if
// any has changed. Revisions only rise, so their sum shows that.
func (r RelaySteps) LockUnchanged(ids []uuid.UUID, sumOfRevisions int64) {
	r.add(`
		SELECT CASE WHEN sum(revision) IS DISTINCT FROM $2::int8 THEN waybill.fail('`+CodeRowChanged+`', 'a parked row has changed') END
		FROM (SELECT revision FROM waybill.parked WHERE id = ANY ($1::uuid[]) ORDER BY id FOR UPDATE) AS locked`,
		UUIDs(ids), sumOfRevisions)
}

// Postpone saves a failure and leaves the row's request open, where a plain
// [Change] would answer it.
func (r RelaySteps) Postpone(c *Change) {
	failure := *c
	failure.Row.Request = ""
	failure.Queue(r.Batch, r.Schema)
	r.add(`UPDATE waybill.parked SET request = nullif($2::text, '') WHERE id = $1::uuid`, UUID(c.Row.ID), string(c.Row.Request))
}

// Save stores changes, then makes due any waiting row that is now first in its
// line. Parking and retrying both end so, one after the other, so no row is left
// waiting behind one that has gone.
func (r RelaySteps) Save(changes []*Change) {
	lines := map[uuid.UUID]bool{}
	for _, c := range changes {
		c.Queue(r.Batch, r.Schema)
		lines[c.Row.Line()] = true
	}
	r.add(`
		UPDATE waybill.parked SET due_at = now()
		WHERE id = ANY (ARRAY(
			SELECT head.id FROM unnest($1::uuid[]) AS touched
			CROSS JOIN LATERAL (SELECT id, state, due_at FROM waybill.parked WHERE line = touched ORDER BY turn LIMIT 1) AS head
			WHERE head.state = 'waiting' AND head.due_at IS NULL))`, UUIDs(slices.Collect(maps.Keys(lines))))
}

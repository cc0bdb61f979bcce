package outbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// statusRows is how many pending rows, and how many parked ones, a status looks at.
const statusRows = 50_000

// pendingEvents selects the first $1 events that the checkpoint has as pending.
const pendingEvents = `
	SELECT e.* FROM unnest((SELECT pending FROM waybill.checkpoint ORDER BY id DESC LIMIT 1)) AS span
	CROSS JOIN LATERAL (
		SELECT position, tenant_id, appended_at FROM waybill.events
		WHERE position >= lower(span) AND position < coalesce(upper(span), 9223372036854775807)
		ORDER BY position LIMIT $1::int4) AS e
	LIMIT $1::int4`

// tenantsRelayRows selects the relay's open rows of tenant $2 by the operators'
// index, so that no other tenant's rows count towards the limit.
const tenantsRelayRows = `parked_at > '-infinity' AND state IN ('waiting', 'retrying', 'quarantined')
	AND cause IN ('BEHIND', 'PUBLISH_FAILED', 'PUBLISH_REJECTED') AND owner = 'relay' AND tenant_id = $2::text`

// Status is the state of an outbox. All times are the database's.
type Status struct {
	At time.Time `json:"at"`
	// RelayLive is whether a relay holds the lease.
	RelayLive bool `json:"relayLive"`
	// Backlog counts committed events that are neither published nor parked.
	Backlog         int64     `json:"backlog"`
	OldestPendingAt time.Time `json:"oldestPendingAt,omitzero"`
	// Parked counts events that are retrying, quarantined, or behind one that is.
	Parked         int64     `json:"parked"`
	OldestParkedAt time.Time `json:"oldestParkedAt,omitzero"`
	// Approximate is set when over 50,000 events are parked, or are pending in
	// the whole outbox. The backlog of all tenants is then estimated from
	// positions, and the other counts are lower bounds.
	Approximate bool `json:"approximate,omitzero"`
	// Republishes has the unfinished requests first, then the latest: 20 at most.
	Republishes []Republication `json:"republishes,omitempty"`

	// The rest tells of every tenant, so only a status of all tenants has it.

	LastPublishedAt time.Time `json:"lastPublishedAt,omitzero"`
	// Holes counts ranges of positions that the relay has passed and still
	// watches. They delay nothing, but thousands make its reads slow.
	Holes int64 `json:"holes"`
	// Blocker is the oldest open transaction that has appended, while there are holes.
	Blocker *Blocker `json:"blocker,omitempty"`
	// Subscribers are the consumers that read the outbox with no broker.
	Subscribers []Subscriber `json:"subscribers,omitempty"`
}

// BacklogAge returns how long the oldest pending event has waited.
func (s Status) BacklogAge() time.Duration { return s.age(s.OldestPendingAt) }

func (s Status) age(since time.Time) time.Duration {
	if since.IsZero() {
		return 0
	}
	return max(s.At.Sub(since), 0)
}

// Blocker is a transaction that keeps holes from being retired. PostgreSQL
// shows Since and State of another role's session only to pg_read_all_stats.
type Blocker struct {
	// PID is 0 for a prepared transaction, which has a PreparedID instead.
	PID         int       `json:"pid,omitzero"`
	PreparedID  string    `json:"preparedId,omitzero"`
	Since       time.Time `json:"since,omitzero"`
	Role        string    `json:"role,omitzero"`
	Application string    `json:"application,omitzero"`
	State       string    `json:"state,omitzero"`
}

// Status reports the backlog and what holds it up. Its cost does not grow with the tables.
func (a *Admin) Status(ctx context.Context, actor, tenant string) (Status, error) {
	tenant, err := a.gate.MayRead(ctx, actor, tenant)
	if err != nil {
		return Status{}, err
	}
	status, err := a.db.status(ctx, tenant)
	return status, a.gate.Explain(ctx, err)
}

func (db *database) status(ctx context.Context, tenant string) (Status, error) {
	var s Status
	var uncounted int64
	var moreParked bool
	b := db.begin()
	b.add(`
		SELECT count(*) FILTER (WHERE $2::text IN ('*', tenant_id)), min(appended_at) FILTER (WHERE $2::text IN ('*', tenant_id)),
			CASE WHEN count(*) < $1::int4 THEN 0 ELSE (SELECT max(position) FROM waybill.events) - max(position) END
		FROM (`+pendingEvents+`) AS pending`, statusRows, tenant).QueryRow(into(&s.Backlog, pg.UTC(&s.OldestPendingAt), &uncounted))
	open, args := parked.RelayRows+` ORDER BY topic`, []any{statusRows}
	if tenant != deadletter.AllTenants {
		open, args = tenantsRelayRows, append(args, tenant)
	}
	b.add(`
		SELECT count(*), min(appended_at), count(*) = $1::int4
		FROM (SELECT appended_at FROM waybill.parked WHERE `+open+` LIMIT $1::int4) AS open`,
		args...).QueryRow(into(&s.Parked, pg.UTC(&s.OldestParkedAt), &moreParked))
	b.add(republications+`
		WHERE $1::text IN ('*', tenant_id) ORDER BY parts.finished_at DESC NULLS FIRST, requested_at LIMIT 20`, tenant).Query(pg.Into(&s.Republishes, scanRepublication))
	// Without either row this fails, where the counts would say that all is well.
	b.add(`SELECT clock_timestamp(), expires_at > clock_timestamp() FROM waybill.lease WHERE waybill.frontier() IS NOT NULL`).
		QueryRow(into(pg.UTC(&s.At), &s.RelayLive))
	if tenant == deadletter.AllTenants {
		b.add(`
			SELECT (SELECT max(recorded_at) FROM waybill.publications), count(*) - 1
			FROM unnest((SELECT pending FROM waybill.checkpoint ORDER BY id DESC LIMIT 1))`).QueryRow(into(pg.UTC(&s.LastPublishedAt), &s.Holes))
		b.add(subscribersSQL).Query(pg.Into(&s.Subscribers, scanSubscriber))
	}
	if err := b.commit(ctx); err != nil {
		return Status{}, err
	}
	s.Approximate = uncounted > 0 || moreParked
	if tenant == deadletter.AllTenants {
		s.Backlog += uncounted
	}
	if s.Holes == 0 {
		return s, nil
	}
	blockers, err := all(ctx, db, scanBlocker, `
		SELECT coalesce(l.pid, 0), coalesce(p.gid, ''), coalesce(a.xact_start, p.prepared) AS since,
			coalesce(a.usename, p.owner, '')::text, coalesce(a.application_name, ''), coalesce(a.state, '')
		FROM (SELECT l.pid, l.virtualtransaction FROM `+appenders+`) AS l
		LEFT JOIN pg_stat_activity AS a ON a.pid = l.pid
		LEFT JOIN (pg_locks AS x JOIN pg_prepared_xacts AS p ON p.transaction = x.transactionid AND x.pid IS NULL)
			ON x.virtualtransaction = l.virtualtransaction
		ORDER BY since NULLS FIRST LIMIT 1`)
	if len(blockers) > 0 {
		s.Blocker = &blockers[0]
	}
	return s, err
}

func scanBlocker(row pgx.CollectableRow) (b Blocker, err error) {
	err = row.Scan(&b.PID, &b.PreparedID, pg.UTC(&b.Since), &b.Role, &b.Application, &b.State)
	return b, err
}

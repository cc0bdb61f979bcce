package store

import (
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/internal/pg"
)

// tenantsOf is a recursive query's body that hops through an index from tenant to tenant.
func tenantsOf(name, rows, at string) string {
	return `
		(SELECT tenant_id, ` + at + ` AS at FROM ` + rows + ` ORDER BY 1, 2 LIMIT 1)
		UNION ALL
		SELECT next.* FROM ` + name + ` t CROSS JOIN LATERAL (
			SELECT tenant_id, ` + at + ` FROM ` + rows + ` AND tenant_id > t.tenant_id ORDER BY 1, 2 LIMIT 1) next`
}

func scheduledTenants(name, retries string) string {
	return name + ` AS (` + tenantsOf(name, scheduledRows(retries), dueAt) + `)`
}

var surveySQL = `
	WITH RECURSIVE stored AS (` + tenantsOf("stored", `waybill.backlog WHERE consumer = $1::text AND stored_at >= $3::timestamptz`, "stored_at") + `
	), ` + scheduledTenants("woken", "0") + `, ` + scheduledTenants("retried", "1") + `
	SELECT tenant_id, at, rows, coalesce(bytes, 0), false FROM stored CROSS JOIN LATERAL (
		SELECT count(*) AS rows, sum(size) AS bytes FROM waybill.backlog
		WHERE $2::bool AND consumer = $1::text AND tenant_id = stored.tenant_id AND stored_at >= stored.at) AS counted
	UNION ALL
	SELECT tenant_id, NULL, 0, 0, retries FROM (SELECT *, false AS retries FROM woken UNION ALL SELECT *, true FROM retried) AS scheduled
	WHERE at <= now() AND (SELECT true FROM waybill.parked WHERE owner = $1::text AND due_at <= now() ORDER BY due_at LIMIT 1)`

// queueSurvey gives a tenant one entry for its backlog, and one for each kind of due row.
func (s *Store) queueSurvey(batch *pgx.Batch, count bool, from time.Time, into *[]schedule.StoredTenant) {
	batch.Queue(s.sql(surveySQL), s.config.Consumer, count, from).Query(pg.Into(into, func(row pgx.CollectableRow) (t schedule.StoredTenant, err error) {
		err = row.Scan(&t.Name, pg.UTC(&t.Oldest), &t.Rows, &t.Bytes, &t.Retries)
		return t, err
	}))
}

// horizon is a time before which the backlog has no rows. While an old snapshot
// keeps the deleted ones, a survey that began before it would visit them all.
type horizon struct {
	at      time.Time
	surveys int
}

// next returns where a survey begins. One in 60 looks at everything, since a commit that waits for a standby can be later.
func (h *horizon) next() time.Time {
	if h.surveys++; h.surveys%60 == 0 {
		return time.Time{}
	}
	return h.at
}

// queueAdvance follows a survey. A row that it could not see yet is at most pg.Timeout old.
func (h *horizon) queueAdvance(batch *pgx.Batch, found *[]schedule.StoredTenant) {
	batch.Queue(`SELECT now() - $1::interval`, pg.Timeout).QueryRow(func(row pgx.Row) error {
		err := row.Scan(&h.at)
		for _, tenant := range *found {
			if !tenant.Oldest.IsZero() && tenant.Oldest.Before(h.at) {
				h.at = tenant.Oldest
			}
		}
		return err
	})
}

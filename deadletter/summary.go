package deadletter

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/internal/pg"
)

// Summary says what is stuck, for whom, why and since when.
type Summary struct {
	// At is the database's time, to reckon ages from.
	At time.Time `json:"at"`
	// Quarantined, Retrying and Waiting count the open letters.
	Quarantined int64 `json:"quarantined"`
	Retrying    int64 `json:"retrying"`
	Waiting     int64 `json:"waiting"`
	// OldestQuarantined is when the oldest dead letter was parked.
	OldestQuarantined time.Time `json:"oldestQuarantined,omitzero"`
	// Groups has dead letters first, then retries, and the oldest first in each.
	Groups []Group `json:"groups"`
	// Failures has one entry for each of the last 24 hours, oldest first.
	Failures []Failures `json:"failures"`
}

// Group is the open letters that share an owner, a tenant, a state and a cause.
type Group struct {
	Owner string `json:"owner"`
	// Tenant is empty if it is unknown.
	Tenant string `json:"tenantId"`
	State  State  `json:"state"`
	Cause  Cause  `json:"cause"`
	Count  int64  `json:"count"`
	// Oldest is when the first of them was parked.
	Oldest time.Time `json:"oldest"`
}

// Compare orders groups by urgency, as [Summary.Groups] is.
func (g Group) Compare(other Group) int {
	order := OpenStates()
	return cmp.Or(slices.Index(order, g.State)-slices.Index(order, other.State), g.Oldest.Compare(other.Oldest))
}

// Failures counts the letters, open or closed, that were parked in one hour.
// Those that only wait for another are left out.
type Failures struct {
	Hour  time.Time `json:"hour"`
	Count int64     `json:"count"`
}

// Summary counts one tenant's letters, or for an empty tenant or [AllTenants]
// everybody's.
func (r *Registry) Summary(ctx context.Context, actor, tenant string) (Summary, error) {
	if err := r.gate.Allow(ctx, actor, ActionRead, tenant); err != nil {
		return Summary{}, err
	}
	args, err := Filter{Tenant: tenant}.args()
	if err != nil {
		return Summary{}, err
	}
	var s Summary
	if s.At, err = r.now(ctx); err != nil {
		return Summary{}, err
	}
	args["first_hour"] = s.At.Truncate(time.Hour).Add(-23 * time.Hour)
	reads, ctx := errgroup.WithContext(ctx)
	reads.Go(func() (err error) {
		s.Groups, err = query(ctx, r.store, scanGroup, groupsSQL, args)
		return err
	})
	reads.Go(func() (err error) {
		s.Failures, err = query(ctx, r.store, scanFailures, failuresSQL, args)
		return err
	})
	if err := reads.Wait(); err != nil {
		return Summary{}, err
	}
	s.total()
	return s, nil
}

func (s *Summary) total() {
	slices.SortFunc(s.Groups, Group.Compare)
	totals := map[State]*int64{Quarantined: &s.Quarantined, Retrying: &s.Retrying, Waiting: &s.Waiting}
	for _, group := range s.Groups {
		*totals[group.State] += group.Count
	}
	if s.Quarantined > 0 {
		s.OldestQuarantined = s.Groups[0].Oldest
	}
}

// groupsSQL steps from one group's first index entry, which is its oldest, to
// the next group's. GROUP BY would compare four texts for every row.
const groupsSQL = `
	WITH RECURSIVE groups AS (
		SELECT state, '' COLLATE "C" AS cause, '' COLLATE "C" AS owner, '' COLLATE "C" AS tenant_id, NULL::timestamptz AS oldest
		FROM unnest('{quarantined,retrying,waiting}'::text[]) AS state
		UNION ALL
		SELECT g.state, next.* FROM groups g, LATERAL (
			SELECT p.cause, p.owner, p.tenant_id, p.parked_at
			FROM waybill.parked p
			WHERE ` + matchesFilter + ` AND p.state = g.state AND (p.cause, p.owner, p.tenant_id) > (g.cause, g.owner, g.tenant_id)
			ORDER BY p.cause, p.owner, p.tenant_id, p.parked_at LIMIT 1
		) next
	)
	SELECT g.state, g.cause, g.owner, g.tenant_id, g.oldest, (
		SELECT count(*) FROM waybill.parked p
		WHERE ` + operators + ` AND (p.state, p.cause, p.owner, p.tenant_id) = (g.state, g.cause, g.owner, g.tenant_id))
	FROM groups g
	WHERE g.oldest IS NOT NULL`

func scanGroup(row pgx.CollectableRow) (g Group, err error) {
	err = row.Scan(&g.State, &g.Cause, &g.Owner, &g.Tenant, pg.UTC(&g.Oldest), &g.Count)
	return g, err
}

const failuresSQL = `
	SELECT hour, coalesce(count, 0)
	FROM generate_series(@first_hour::timestamptz, @first_hour::timestamptz + interval '23 hours', interval '1 hour') AS hour
	LEFT JOIN (
		SELECT date_bin('1 hour', p.parked_at, @first_hour::timestamptz) AS hour, count(*)
		FROM waybill.parked p
		WHERE ` + matchesFilter + ` AND p.state IN ('quarantined', 'retrying', 'resolved', 'waived') AND p.parked_at >= @first_hour::timestamptz
		GROUP BY 1
	) AS counts USING (hour)
	ORDER BY hour`

func scanFailures(row pgx.CollectableRow) (f Failures, err error) {
	err = row.Scan(pg.UTC(&f.Hour), &f.Count)
	return f, err
}

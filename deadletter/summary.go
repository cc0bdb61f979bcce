package deadletter

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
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
// everybody's. It reads only indexes.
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
	if s.Groups, err = r.groups(ctx, args); err != nil {
		return Summary{}, err
	}
	args["now"] = s.At
	s.Failures, err = query(ctx, r.store, func(row pgx.CollectableRow) (f Failures, err error) {
		err = row.Scan((*utc)(&f.Hour), &f.Count)
		return f, err
	}, `
		SELECT hour, (SELECT count(*) FROM waybill.parked p WHERE `+matchesFilter+` AND p.state <> 'waiting'
			AND p.parked_at >= hour AND p.parked_at < hour + interval '1 hour')
		FROM date_trunc('hour', @now::timestamptz, 'UTC') AS latest,
			generate_series(latest - interval '23 hours', latest, interval '1 hour') AS hour`, args)
	if err != nil {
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

func (s store) groups(ctx context.Context, args pgx.NamedArgs) ([]Group, error) {
	return query(ctx, s, func(row pgx.CollectableRow) (g Group, err error) {
		err = row.Scan(&g.State, &g.Cause, &g.Owner, &g.Tenant, &g.Count, (*utc)(&g.Oldest))
		return g, err
	}, `
		SELECT p.state, p.cause, p.owner, p.tenant_id, count(*), min(p.parked_at)
		FROM waybill.parked p
		WHERE `+matchesFilter+` AND p.state IN ('quarantined', 'retrying', 'waiting')
		GROUP BY p.state, p.cause, p.owner, p.tenant_id`, args)
}

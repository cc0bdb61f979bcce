package schedule

import (
	"cmp"
	"slices"
	"time"
)

// Stored work is loaded only a little ahead, which bounds memory and leaves the
// rest to other replicas. Each tenant has three supplies in each lane, so work
// that cannot run now keeps no other from being loaded.

const (
	// Loading stops while the queued events of one tenant, or of all, have so many bytes.
	tenantBytes, totalBytes = 2 << 20, 8 << 20
	// One exchange is for so many tenants, and about so many streams or rows.
	exchangeTenants, exchangeSize = 64, 1024
	// A slow search puts off the next one from the start, by so many times as long as it took.
	slowSearch, rescanFactor, longestRescanWait = 5 * time.Millisecond, 50, 10 * time.Second
)

// These index a share's supplies.
const (
	backlogRows = iota
	wokenRows
	retryRows
	supplyKinds
)

func dueRows(retries bool) int {
	if retries {
		return retryRows
	}
	return wokenRows
}

type supply struct {
	// at is set while there may be rows to load: parked ones that are due then, or
	// backlog ones that were stored since then, on the database's clock.
	at time.Time
	// Enough streams are waiting until the tenant's changes reach this number. That saves counting them each time.
	enoughUntil int
}

// Due tells that one of a tenant's parked rows, a retry or not, is due at the given time.
func (s *Scheduler) Due(tenantName string, retry bool, at time.Time) {
	t := s.tenantOf(tenantName)
	for i := range t.shares {
		s.expect(t, &t.shares[i].supplies[dueRows(retry)], at)
	}
}

// About puts a due time off a little, so that one exchange loads the rows of many tenants.
func About(at time.Time) time.Time { return at.Add(patience - time.Duration(at.UnixNano())%patience) }

// Search tells that a tenant has backlog rows from the given time on, on the database's clock.
func (s *Scheduler) Search(tenantName string, from time.Time) {
	t := s.tenantOf(tenantName)
	for i := range t.shares {
		s.expect(t, &t.shares[i].supplies[backlogRows], from)
	}
}

// searchAgain finds what other replicas have stored, and streams that were not
// free when a search passed them. The latter waits for longer, the more it costs.
func (s *Scheduler) searchAgain(t *tenant, oldest time.Time) {
	for i := range t.shares {
		sh := &t.shares[i]
		from := cmp.Or(sh.searchedTo, oldest)
		if s.now.Sub(sh.rescannedAt) >= sh.rescanWait {
			from, sh.rescannedAt, sh.rescanWait = oldest, s.now, 0
		}
		s.expect(t, &sh.supplies[backlogRows], from)
	}
}

func (s *Scheduler) expect(t *tenant, supply *supply, at time.Time) {
	if supply.at.IsZero() || at.Before(supply.at) {
		supply.at = at
	}
	if !t.waitsToLoad && s.stored.active {
		t.waitsToLoad = true
		s.stored.tenants = append(s.stored.tenants, t)
	}
}

func (t *tenant) expectsRows() bool {
	for i := range t.shares {
		if slices.ContainsFunc(t.shares[i].supplies[:], func(s supply) bool { return !s.at.IsZero() }) {
			return true
		}
	}
	return false
}

// wantStreams gives the waiting tenants their turns. One that asked goes to the back.
func (s *Scheduler) wantStreams(x *Exchange) {
	w := &s.stored
	var asked []*tenant
	fairShare := max(2*exchangeSize/max(len(w.tenants), 1), 2)
	w.tenants = slices.DeleteFunc(w.tenants, func(t *tenant) bool {
		if t.waitsToLoad = t.expectsRows(); !t.waitsToLoad {
			return true
		}
		if len(asked) == exchangeTenants || t.queuedBytes >= tenantBytes {
			return false
		}
		before := len(x.Search) + len(x.Due)
		for lane := range t.shares {
			for kind := range supplyKinds {
				s.want(x, t, lane, kind, fairShare)
			}
		}
		if len(x.Search)+len(x.Due) == before {
			return false
		}
		asked = append(asked, t)
		return true
	})
	w.tenants = append(w.tenants, asked...)
}

// want asks for more of one supply's streams if those in memory are running low.
func (s *Scheduler) want(x *Exchange, t *tenant, lane, kind, most int) {
	supply := &t.shares[lane].supplies[kind]
	if supply.at.IsZero() || t.changes < supply.enoughUntil ||
		kind == backlogRows && s.stored.paused || kind != backlogRows && !s.reached(supply.at) {
		return
	}
	want := Want{Tenant: t.name, Lane: lane, Limit: min(s.streamsAhead(t, lane), most), Retries: kind == retryRows}
	spare := -want.Limit / 2
	for key, st := range t.leased {
		if kind == backlogRows && st.followsBacklog || kind != backlogRows && st.fromParked > 0 {
			want.Skip = append(want.Skip, key)
			if st.waitsFor(lane, want.Retries) {
				spare++
			}
		}
	}
	if supply.enoughUntil = t.changes + spare; spare > 0 {
		return
	}
	if kind == backlogRows {
		want.From = supply.at
		x.Search = append(x.Search, want)
	} else {
		x.Due = append(x.Due, want)
	}
	supply.at = time.Time{}
}

// waitsFor reports whether the stream could use a slot of the lane, for a retry or not, if one were free.
func (st *stream) waitsFor(lane int, retry bool) bool {
	return st.running == 0 && st.wakeAt.IsZero() && st.lane == lane && retry == (len(st.queue) > 0 && st.queue[0].Retry)
}

// streamsAhead is about how many of a tenant's streams would keep a lane busy while more are loaded.
func (s *Scheduler) streamsAhead(t *tenant, lane int) int {
	cost := cmp.Or(t.shares[lane].cost, time.Hour)
	return min(max(s.lanes[lane].Slots*int(patience)/int(cost), 8), exchangeSize/2)
}

func (s *Scheduler) wantRefills(x *Exchange) {
	w := &s.stored
	if w.paused {
		return
	}
	w.toRefill = slices.DeleteFunc(w.toRefill, func(st *stream) bool {
		switch {
		case !st.followsBacklog || st.fromBacklog > 0:
			st.needsRefill = false
		case st.tenant.queuedBytes >= tenantBytes || len(x.Refill) == exchangeSize:
			return false
		default:
			x.Refill, x.refilling = append(x.Refill, st.key), append(x.refilling, st)
		}
		return true
	})
	for _, st := range x.refilling {
		// A slow stream's rows would only take up memory.
		soonRun := int(2 * patience / cmp.Or(st.tenant.shares[st.lane].cost, patience))
		x.RefillRows = append(x.RefillRows, max(min(exchangeSize/len(x.Refill), soonRun, 256), 4))
	}
}

// evictStuck frees the memory of loaded events that have not moved for a while, if others wait for it.
func (s *Scheduler) evictStuck() {
	var stuck []*stream
	for _, st := range s.stored.leased {
		if s.now.Sub(st.movedAt) >= surveyInterval && len(st.queue) > 0 && (s.stored.queuedBytes >= totalBytes || st.tenant.queuedBytes >= tenantBytes) {
			stuck = append(stuck, st)
		}
	}
	for _, st := range stuck {
		s.dropLoaded(st)
		st.followsBacklog = st.fromBacklog > 0
		s.refile(st)
	}
}

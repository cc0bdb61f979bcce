package schedule

import (
	"slices"
	"time"
)

// visit models a round trip to the database. One that fails may have had its effect.
func (w *world) visit(takes time.Duration, effect func(), answer func(error)) {
	w.countOrder()
	var err error
	if w.fails() {
		err = errFault
	}
	if w.fails() {
		takes += w.upTo(500 * ms)
	}
	w.after(takes/2, func() {
		if err == nil || w.random.IntN(2) == 0 {
			effect()
		}
		w.after(takes/2, func() { w.tell(func() { answer(err) }) })
	})
}

func (w *world) setAside(order *SetAside) {
	since := w.now
	w.stores++
	w.visit(ms+time.Duration(len(order.Events))*ms/20, func() {
		for _, e := range order.Events {
			if m := messageOf(e); !m.isStored() {
				m.storedAt, w.backlog = since, append(w.backlog, m)
				w.achieved()
			}
		}
		w.lease(order.Lease...)
	}, func(err error) { w.s.Stored(w.now, order, since, err) })
}

func (w *world) lease(keys ...Key) {
	for _, key := range keys {
		w.lineOf(key).leased = true
	}
}

func (w *world) exchange(x *Exchange) {
	if w.s.stored.paused && len(x.Search)+len(x.Refill) > 0 {
		w.Fatal("the backlog is loaded during a pause")
	}
	var a Answer
	w.visit(2*ms, func() {
		w.tidy(x)
		if x.Survey {
			a.Tenants = w.survey()
		}
		w.lease(x.Renew...)
		for _, want := range x.Search {
			found := Found{To: want.From}
			for _, m := range w.find(w.backlog, want, func(m *message) bool { return !m.storedAt.Before(want.From) && m.isFirstStored() }) {
				found.Streams, found.To = append(found.Streams, m.line.key), m.storedAt
			}
			found.More = len(found.Streams) == want.Limit
			a.Found = append(a.Found, found)
		}
		for _, want := range x.Due {
			for _, m := range w.find(w.parked, want, func(m *message) bool { return w.isDue(m) && m.tries > 0 == want.Retries }) {
				e := m.event()
				e.Retry, a.Parked = m.tries > 0, append(a.Parked, e)
			}
		}
		for i, key := range x.Refill {
			rows := w.front(w.lineOf(key), x.RefillRows[i])
			if a.Backlog = append(a.Backlog, rows...); len(rows) == 0 {
				a.Empty = append(a.Empty, key)
			}
		}
	}, func(err error) {
		a.Err = err
		w.s.Exchanged(w.now, a)
		for _, m := range w.parked {
			if m.dueAt.After(w.now) && slices.ContainsFunc(x.Due, func(want Want) bool { return want.Tenant == m.line.tenant }) {
				w.s.Due(m.line.tenant, true, m.dueAt)
			}
		}
	})
}

func (w *world) tidy(x *Exchange) {
	for _, e := range x.Finished {
		if !messageOf(e).hasOutcome() {
			w.Fatal("the row of an event with no outcome was deleted")
		}
		messageOf(e).storedAt = time.Time{}
	}
	w.backlog = slices.DeleteFunc(w.backlog, func(m *message) bool { return !m.isStored() })
	w.parked = slices.DeleteFunc(w.parked, func(m *message) bool { return !m.isParked })
	for _, key := range x.Release {
		w.lineOf(key).leased = false
	}
}

func (w *world) isDue(m *message) bool { return !m.dueAt.IsZero() && !m.dueAt.After(w.now) }

func (m *message) isFirstStored() bool {
	return !slices.ContainsFunc(m.line.messages[:m.sequence-1], (*message).isStored)
}

func (w *world) survey() (tenants []StoredTenant) {
	entry := func(m *message) *StoredTenant {
		i := slices.IndexFunc(tenants, func(t StoredTenant) bool { return t.Name == m.line.tenant })
		if i < 0 {
			i, tenants = len(tenants), append(tenants, StoredTenant{Name: m.line.tenant, Oldest: m.storedAt})
		}
		return &tenants[i]
	}
	for _, m := range w.backlog {
		t := entry(m)
		t.Rows, t.Bytes = t.Rows+1, t.Bytes+1000
	}
	// As in the real store, due rows get an entry of their own.
	for _, m := range w.parked {
		if due := (StoredTenant{Name: m.line.tenant, Retries: m.tries > 0}); w.isDue(m) && !slices.Contains(tenants, due) {
			tenants = append(tenants, due)
		}
	}
	return tenants
}

// find leases the streams of the rows that it returns.
func (w *world) find(table []*message, want Want, fits func(*message) bool) (found []*message) {
	for _, m := range table {
		if l := m.line; l.tenant == want.Tenant && fits(m) && m.event().Lane == want.Lane && !w.now.Before(l.elsewhereUntil) && !slices.Contains(want.Skip, l.key) {
			if found, l.leased = append(found, m), true; len(found) == want.Limit {
				break
			}
		}
	}
	return found
}

func (w *world) front(l *line, limit int) (rows []*Event) {
	for _, m := range l.messages {
		if m.isStored() && len(rows) < limit && !w.now.Before(l.elsewhereUntil) {
			rows = append(rows, m.event())
		}
	}
	return rows
}

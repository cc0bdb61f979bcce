package outbox

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"
)

// topicReader follows the log for some topics, each with a pending set of its own.
type topicReader struct {
	relay *Relay
	// unread is replaced, and never changed in place.
	unread map[string]spans
	// Topics that are level with each other share a read. Those far behind, as a
	// new one is, have a second, so that their history delays no live event.
	ahead, behind *reader
	// Only an event below the relay's frontier can have been waived or repaired.
	relayFrontier atomic.Int64
}

// parcel is some events for a consumer, and what is pending once it has them.
type parcel struct {
	records []*record
	bytes   int
	// rest is nil if the reads have changed nothing.
	rest map[string]spans
}

func (f *feed) newTopicReader(marks *bookmarks, held standing) *topicReader {
	newReader := func() *reader {
		r := &reader{db: f.relay.db, server: marks.server, settled: held.relayFloor}
		r.maxRows.Store(maxReadRows)
		return r
	}
	t := &topicReader{relay: f.relay, unread: held.unread, ahead: newReader(), behind: newReader()}
	t.relayFrontier.Store(held.relayFrontier)
	return t
}

// next adds one read of every topic to p. It has then seen all that was committed
// up to reached, and guesses whether more is waiting.
func (t *topicReader) next(ctx context.Context, p *parcel) (reached int64, more bool, err error) {
	lead := slices.Max(mapped(slices.Collect(maps.Values(t.unread)), spans.frontier))
	readers := []*reader{t.ahead, t.behind}
	for _, r := range readers {
		r.topics, r.unread = nil, nil
	}
	for topic, unread := range t.unread {
		r := t.ahead
		if unread.frontier() < lead-maxReadRows {
			r = t.behind
		}
		r.topics, r.unread = append(r.topics, topic), r.unread.union(unread)
	}

	reached = endless
	for _, r := range readers {
		if r.topics == nil {
			continue
		}
		wanted := r.unread
		read, err := r.next(ctx)
		if err != nil {
			return 0, false, err
		}
		if !read.moved {
			continue
		}
		if n := len(read.records); n > 0 {
			reached, more = min(reached, read.records[n-1].position), more || read.full(maxReadRows)
		}
		if err := t.collect(ctx, p, read.records); err != nil {
			return 0, false, err
		}
		done := wanted.without(read.rest)
		t.unread = maps.Clone(t.unread)
		for _, topic := range r.topics {
			t.unread[topic] = t.unread[topic].without(done)
		}
		p.rest = t.unread
	}
	return reached, more, nil
}

// collect adds to p the records that their own topic has not read yet.
func (t *topicReader) collect(ctx context.Context, p *parcel, records []*record) error {
	records = slices.DeleteFunc(records, func(r *record) bool { return !t.unread[r.Topic].has(r.position) })
	if len(records) > 0 && records[0].position < t.relayFrontier.Load() {
		if err := t.relay.db.amend(ctx, records); err != nil {
			return err
		}
	}
	for _, r := range records {
		p.bytes += len(r.Data)
	}
	p.records = append(p.records, records...)
	return nil
}

// follow sends parcels until ctx ends. While the last one is being handled, the
// next keeps growing, so that an event waits for one parcel at most.
func (t *topicReader) follow(ctx context.Context, parcels chan<- parcel) error {
	wake := make(chan struct{}, 1)
	t.relay.sleepers.Store(wake, nil)
	defer t.relay.sleepers.Delete(wake)

	var p parcel
	for lastEvent := time.Now(); ; {
		began, had := time.Now(), len(p.records)
		_, more, err := t.next(ctx, &p)
		if err != nil {
			return err
		}
		if len(p.records) > had {
			lastEvent = time.Now()
		}
		var rested <-chan time.Time
		switch {
		case more:
			rested = time.After(0)
		case t.ahead.unread.holes() > maxReadRows: // a costly read: rest as long as it took
			rested = time.After(max(time.Since(began), pollDelay(lastEvent, t.relay.config.PollInterval)))
		default:
			rested = time.After(pollDelay(lastEvent, t.relay.config.PollInterval))
		}

		for waiting := true; waiting; {
			out, readAgain, woken := parcels, rested, wake
			if p.rest == nil {
				out = nil
			} else if len(p.records) >= maxReadRows || p.bytes >= maxReadBytes/2 {
				readAgain, woken = nil, nil
			}
			select {
			case <-ctx.Done():
				return ctx.Err()
			case out <- p:
				p = parcel{}
			case <-readAgain:
				waiting = false
			case <-woken:
				waiting = false
			}
		}
	}
}

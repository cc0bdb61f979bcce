package outbox

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// dormantAfter is for how many lease durations a consumer must run without
// one of its topics before nothing waits for it there.
const dormantAfter = 6

// subscription is one consumer's interest in one topic. Its bookmark has its
// lease and its pending set.
type subscription struct {
	ID    int64
	Topic string
}

// bookmarks is one reader's view of a consumer's subscriptions.
type bookmarks struct {
	db              *database
	lease           time.Duration
	server          string
	consumer, inbox string
	// subscriptions is in the order of their IDs, in which everybody locks them.
	subscriptions []subscription

	// reader is who asks for the leases. It is null for one that reads without.
	reader     pgtype.UUID
	storesOnly bool

	mu sync.Mutex
	// pending has the topics in which this reader has handed something over.
	pending map[string]spans
}

// standing is what the database answers when bookmarks are saved.
type standing struct {
	// unread has the pending set of each topic that the reader may read.
	unread map[string]spans
	// The relay has dealt with no position from its frontier on, and with every one below its floor.
	relayFloor, relayFrontier int64
	redeliveryDue             bool
}

func (m *bookmarks) idOf(topic string) int64 {
	if i := slices.IndexFunc(m.subscriptions, func(s subscription) bool { return s.Topic == topic }); i >= 0 {
		return m.subscriptions[i].ID
	}
	return 0
}

// note keeps progress for the next save. Losing it only repeats a delivery.
func (m *bookmarks) note(pending map[string]spans) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.Copy(m.pending, pending)
}

// save stores what was noted, and takes or renews every lease that it can.
func (m *bookmarks) save(ctx context.Context) (standing, error) { return m.saveFor(ctx, m.lease) }

// release stores what was noted, and lets another reader take over at once.
func (m *bookmarks) release(ctx context.Context) error {
	_, err := m.saveFor(ctx, 0)
	return err
}

func (m *bookmarks) saveFor(ctx context.Context, lease time.Duration) (standing, error) {
	m.mu.Lock()
	noted := maps.Clone(m.pending)
	m.mu.Unlock()

	s := standing{unread: map[string]spans{}}
	b := m.db.begin()
	b.add(`SELECT waybill.require_server($1::text)`, m.server)
	for _, sub := range m.subscriptions {
		rest, ok := noted[sub.Topic]
		if !ok {
			rest = wholeLog
		}
		b.add(`
			SELECT held, unread, EXISTS (SELECT FROM waybill.redeliveries WHERE subscription = $1::int8 AND due_at <= now())
			FROM waybill.move_bookmark($1::int8, $2::text::int8multirange, $3::uuid, $4::bool, $5::interval)`,
			sub.ID, rest.String(), m.reader, m.storesOnly, lease).QueryRow(func(row pgx.Row) error {
			var held, due bool
			var unread multirange
			err := row.Scan(&held, &unread, &due)
			if held || !m.reader.Valid {
				s.unread[sub.Topic], s.redeliveryDue = spansFrom(unread), s.redeliveryDue || due
			}
			return err
		})
	}
	// Any replica that had these topics would have taken their leases by now.
	b.add(`
		UPDATE waybill.subscriptions SET dormant = true WHERE id IN (
			SELECT id FROM waybill.subscriptions
			WHERE consumer = $1::text AND inbox IN ('', $2::text) AND topic <> ALL ($3::text[]) AND NOT dormant
				AND (SELECT expires_at FROM waybill.bookmarks WHERE subscription = id ORDER BY step DESC LIMIT 1) < now() - $4::interval
			FOR NO KEY UPDATE SKIP LOCKED)`,
		m.consumer, m.inbox, mapped(m.subscriptions, func(s subscription) string { return s.Topic }), dormantAfter*m.lease)
	b.add(`SELECT lower(pending), frontier FROM waybill.checkpoint ORDER BY id DESC LIMIT 1`).QueryRow(into(&s.relayFloor, &s.relayFrontier))
	err := b.commit(ctx)
	return s, err
}

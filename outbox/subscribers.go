package outbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/pg"
)

// ErrNoSubscriber means that no consumer of that name has read this outbox without a broker.
var ErrNoSubscriber = errors.New("no such consumer reads this outbox")

// Subscriber is a consumer that reads the outbox itself, with no broker.
// Retention, and the relay's backlog, wait for it.
type Subscriber struct {
	Consumer string `json:"consumer"`
	// Inbox tells consumers of one name apart: it has the consumer's database, unless
	// that is the outbox's, its schema, and when its tables were made. It is empty
	// until that database has answered.
	Inbox  string   `json:"inbox,omitzero"`
	Topics []string `json:"topics"`
	// Live is whether a process is reading for it.
	Live bool `json:"live"`
	// OldestUnreadAt is when the first event that it has not read past, of
	// whatever topic, was appended. It is zero if the consumer has caught up.
	OldestUnreadAt time.Time `json:"oldestUnreadAt,omitzero"`
}

const subscribersSQL = `
	SELECT consumer, inbox, array_agg(topic ORDER BY topic), bool_or(expires_at > now()), min((
		SELECT e.appended_at FROM unnest(waybill.owed_to(id, pending)) AS span CROSS JOIN LATERAL (
			SELECT appended_at FROM waybill.events
			WHERE position >= lower(span) AND position < coalesce(upper(span), 9223372036854775807)
			ORDER BY position LIMIT 1) AS e
		LIMIT 1))
	FROM waybill.subscribers() WHERE awaited GROUP BY consumer, inbox ORDER BY consumer, inbox`

func scanSubscriber(row pgx.CollectableRow) (s Subscriber, err error) {
	err = row.Scan(&s.Consumer, &s.Inbox, &s.Topics, &s.Live, pg.UTC(&s.OldestUnreadAt))
	return s, err
}

// Drop forgets a retired consumer that read this outbox with no broker, so that
// retention and the relay stop waiting for it. It needs a reason and authority
// over all tenants. It leaves what a process is still reading under that name,
// and fails if that is everything. A consumer that comes back starts as a new one.
func (a *Admin) Drop(ctx context.Context, decision deadletter.Decision, consumer string) error {
	entry := audit.Entry[deadletter.Action]{
		Actor: decision.Actor, Reason: decision.Reason, Action: deadletter.ActionDrop, Subject: "subscriptions of consumer " + consumer,
	}
	return a.gate.Explain(ctx, a.gate.Decide(ctx, entry, func(tx pgx.Tx) error {
		if err := errors.Join(audit.NeedReason(entry.Action, entry.Reason), audit.CheckIdentifier("consumer", consumer)); err != nil {
			return err
		}
		var dropped, known bool
		err := tx.QueryRow(ctx, a.db.schema.SQL(`
			WITH dropped AS (
				DELETE FROM waybill.subscriptions
				WHERE id IN (SELECT id FROM waybill.subscribers() WHERE consumer = $1::text AND expires_at <= now()) RETURNING id
			)
			SELECT EXISTS (SELECT FROM dropped), EXISTS (SELECT FROM waybill.subscriptions WHERE consumer = $1::text)`), consumer).Scan(&dropped, &known)
		switch {
		case err != nil || dropped:
			return err
		case known:
			return fmt.Errorf("consumer %q is still reading this outbox: stop its replicas, and take it out of every relay's inbox.NewDirect", consumer)
		}
		return fmt.Errorf("%w: %q", ErrNoSubscriber, consumer)
	}))
}

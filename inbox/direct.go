package inbox

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/direct"
	"github.com/parcelflow/waybill/internal/pg"
)

// Direct stands in for a broker. Give it to the relay as its publisher and to
// each consumer as its subscriber. Each consumer then reads the outbox's log at
// its own pace, through the relay's pool, and gets every retained event of its
// topics from the oldest. The outbox keeps what a consumer has yet to get, until
// "waybill drop" releases it.
//
// A relay also serves those of its consumers that no process is subscribed for.
// It stores their events in their databases, for [Consumer.Run] or [Consumer.Drain].
type Direct struct {
	link
}

type link = direct.Link

// NewDirect returns a bus to the given consumers, which may be on any databases.
// A relay refuses it if two of them have the same name on one database.
func NewDirect(consumers ...*Consumer) *Direct {
	var members []*direct.Consumer
	for i, c := range consumers {
		if slices.Index(consumers, c) == i {
			members = append(members, &direct.Consumer{Inbox: directInbox{c}, Name: c.config.Name, Address: c.address()})
		}
	}
	b := &Direct{}
	b.link = direct.NewLink(b, members)
	return b
}

// Subscribe implements [bus.Subscriber]. It reads the outbox of every relay that
// has b as its publisher, whether or not that relay is active or running.
func (b *Direct) Subscribe(ctx context.Context, sub bus.Subscription, handle func(context.Context, []bus.Message) error) error {
	route := direct.RouteOf(b)
	if err := route.Check(); err != nil {
		return err
	}
	address, known := ctx.Value(subscriberAddress{}).(string)
	matching := slices.DeleteFunc(slices.Clone(route.Consumers), func(c *direct.Consumer) bool {
		return c.Name != sub.Group || known && c.Address != address
	})
	switch len(matching) {
	case 0:
		return fmt.Errorf("consumer %q would get nothing: pass it to inbox.NewDirect", sub.Group)
	case 1:
		return route.Subscribe(ctx, matching[0], sub.Topics, handle)
	}
	return fmt.Errorf("consumers on several databases are named %q: subscribe each through its own Run", sub.Group)
}

// subscriberAddress is the context key of a subscribing consumer's address.
type subscriberAddress struct{}

// subscribing returns the context in which c subscribes. By its name alone,
// [Direct] could give it the events of a namesake on another database.
func (c *Consumer) subscribing(ctx context.Context) context.Context {
	return context.WithValue(ctx, subscriberAddress{}, c.address())
}

func (c *Consumer) address() string {
	to := c.pool.Config().ConnConfig
	return fmt.Sprintf("%q %d %q %q", to.Host, to.Port, cmp.Or(to.Database, to.User), c.schema.Name())
}

// Publish implements [bus.Publisher], for messages that come from no outbox: a
// relay that has b as its publisher never calls it. It stores each message in the
// database of every consumer of its topic. A database that cannot be reached
// counts as a broker outage, and a topic with no consumer as a missing one.
func (b *Direct) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	handled, err := storeAll(ctx, direct.RouteOf(b), messages)
	results := make([]bus.Result, len(messages))
	for i, m := range messages {
		if err != nil {
			results[i].Err = fmt.Errorf("%w: %w", bus.ErrBrokerDown, err)
		} else if !slices.Contains(handled, m.Topic) {
			results[i].Err = direct.NoConsumer(m.Topic)
		}
	}
	return results
}

// storeAll gives each consumer the messages of its topics, and returns those topics.
func storeAll(ctx context.Context, route *direct.Route, messages []bus.Message) (handled []string, err error) {
	if err := route.Check(); err != nil {
		return nil, err
	}
	var stores errgroup.Group
	for _, c := range route.Consumers {
		topics, err := c.Topics()
		handled = append(handled, topics...)
		stores.Go(func() error {
			own := slices.DeleteFunc(slices.Clone(messages), func(m bus.Message) bool { return !slices.Contains(topics, m.Topic) })
			if err != nil || len(own) == 0 {
				return err
			}
			return c.Store(ctx, own)
		})
	}
	return handled, stores.Wait()
}

// directInbox shows an outbox what it needs of a consumer.
type directInbox struct{ consumer *Consumer }

func (d directInbox) Topics() ([]string, error) {
	err := d.consumer.freeze()
	return d.consumer.routes.topics, err
}

func (d directInbox) Store(ctx context.Context, messages []bus.Message) error {
	return d.consumer.enqueue(ctx, messages)
}

// Identify uses the moment at which the tables were made. Unlike an address it
// outlasts a failover or a move, and tells apart two servers' databases of one name.
func (d directInbox) Identify(ctx context.Context) (string, error) {
	c := d.consumer
	if err := c.enroll(ctx); err != nil {
		return "", err
	}
	var name string
	batch := &pgx.Batch{}
	batch.Queue(c.schema.SQL(`
		SELECT concat_ws('/', current_database(), $1::text, to_char(applied_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US'))
		FROM waybill.migrations WHERE component = 'inbox' AND version = 1`), c.schema.Name(),
	).QueryRow(func(row pgx.Row) error { return row.Scan(&name) })
	err := pg.Send(ctx, c.pool, batch)
	return name, err
}

func (d directInbox) Has(ctx context.Context, events []envelope.Header) (bool, error) {
	var ids, tenants, sources []string
	for _, e := range events {
		ids, tenants, sources = append(ids, e.EventID), append(tenants, e.TenantID), append(sources, e.Source)
	}
	c := d.consumer
	lacking, err := pg.Collect(ctx, c.pool, pgx.RowToStructByPos[struct{ ID, Tenant, Source string }], c.schema.SQL(`
		SELECT e.id, e.tenant, e.source FROM unnest($2::text[], $3::text[], $4::text[]) AS e (id, tenant, source)
		WHERE (
			SELECT true FROM waybill.receipts
			WHERE event_id = e.id AND consumer = $1::text AND tenant_id = e.tenant AND source = e.source
			UNION ALL
			SELECT true FROM (SELECT * FROM waybill.parked WHERE event_id = e.id AND parked_at > '-infinity' OFFSET 0) AS p
			WHERE owner = $1::text AND tenant_id = e.tenant AND source = e.source
			LIMIT 1) IS NULL
		EXCEPT
		SELECT event_id, tenant_id, source FROM waybill.backlog WHERE consumer = $1::text AND tenant_id = ANY ($3::text[])
		LIMIT 1`), c.config.Name, ids, tenants, sources)
	return err == nil && len(lacking) == 0, err
}

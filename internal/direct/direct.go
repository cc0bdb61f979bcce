// Package direct is where an outbox and its consumers meet when there is no
// broker. Package inbox brings the consumers and package outbox the log, so
// neither imports the other.
package direct

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// ErrSameName means that two consumers would share their receipts, and so each
// would take the other's events for duplicates.
var ErrSameName = errors.New("two consumers of one database have the same name")

// NoConsumer is the result of an event whose topic nobody reads.
func NoConsumer(topic string) error {
	return fmt.Errorf("no consumer handles topic %q: register a handler for it, or inbox.Ignore its types", topic)
}

// Inbox is what an outbox needs of a consumer.
type Inbox interface {
	// Topics ends the registration of handlers. It does no I/O.
	Topics() ([]string, error)
	// Identify names the consumer's tables, by whatever address they are reached.
	Identify(ctx context.Context) (string, error)
	// Has reports whether every one of the events has reached the consumer.
	Has(ctx context.Context, events []envelope.Header) (bool, error)
	// Store keeps messages in the consumer's database, and runs no handler.
	Store(ctx context.Context, messages []bus.Message) error
}

// Consumer is one of a route's consumers.
type Consumer struct {
	Inbox
	Name string
	// Address is the server, database and schema that its pool was given.
	Address string

	subscribers atomic.Int32
}

// Subscribed reports whether this process is reading the log for the consumer's handlers.
func (c *Consumer) Subscribed() bool { return c.subscribers.Load() > 0 }

// Handler is the function that a [bus.Subscriber] calls.
type Handler = func(context.Context, []bus.Message) error

// Feed hands a consumer one outbox's events, as [bus.Subscriber] describes.
type Feed func(ctx context.Context, consumer *Consumer, topics []string, handle Handler) error

// Outbox tells one outbox from another.
type Outbox struct {
	Pool   *pgxpool.Pool
	Schema string
}

// Route joins some consumers to the outboxes whose relays publish to them.
type Route struct {
	Consumers []*Consumer
	publisher bus.Publisher

	mu    sync.Mutex
	feeds map[Outbox]Feed
	// attached is closed, and replaced, when feeds grows.
	attached   chan struct{}
	identified map[identity]*Consumer
}

// identity is a consumer's name on one database.
type identity struct{ name, database string }

// Link is embedded in a publisher so that [RouteOf] finds its route. It adds
// nothing to the publisher's public methods.
type Link struct{ route *Route }

func (l Link) link() *Route { return l.route }

// NewLink returns the link of a new route, for publisher to embed.
func NewLink(publisher bus.Publisher, consumers []*Consumer) Link {
	return Link{&Route{
		Consumers: consumers, publisher: publisher,
		feeds: map[Outbox]Feed{}, attached: make(chan struct{}), identified: map[identity]*Consumer{},
	}}
}

// RouteOf returns a publisher's route, or nil if it has none. One that wraps
// such a publisher has none, since it expects to be given every message.
func RouteOf(publisher bus.Publisher) *Route {
	if linked, ok := publisher.(interface{ link() *Route }); ok && linked.link() != nil && linked.link().publisher == publisher {
		return linked.link()
	}
	return nil
}

// Check fails with [ErrSameName] if two consumers have one name and address.
func (r *Route) Check() error {
	seen := map[identity]bool{}
	for _, c := range r.Consumers {
		if seen[identity{c.Name, c.Address}] {
			return sameName(c)
		}
		seen[identity{c.Name, c.Address}] = true
	}
	return nil
}

// Attach adds an outbox, from which running and later subscribers then read.
func (r *Route) Attach(outbox Outbox, feed Feed) error {
	if err := r.Check(); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.feeds[outbox] == nil {
		r.feeds[outbox] = feed
		close(r.attached)
		r.attached = make(chan struct{})
	}
	return nil
}

// Identify names a consumer's tables. It fails with [ErrSameName] if another
// consumer of the route has that name there, which two addresses can hide from Check.
func (r *Route) Identify(ctx context.Context, c *Consumer) (string, error) {
	database, err := c.Identify(ctx)
	if err != nil {
		return "", err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if other := r.identified[identity{c.Name, database}]; other != nil && other != c {
		return "", sameName(c)
	}
	r.identified[identity{c.Name, database}] = c
	return database, nil
}

func sameName(c *Consumer) error {
	return fmt.Errorf("%w, %q: give each a name of its own, or register all the handlers on one", ErrSameName, c.Name)
}

// Subscribe feeds handle from every outbox that is or will be attached, until ctx ends.
func (r *Route) Subscribe(ctx context.Context, consumer *Consumer, topics []string, handle Handler) error {
	consumer.subscribers.Add(1)
	defer consumer.subscribers.Add(-1)

	feeding, ctx := errgroup.WithContext(ctx)
	for started := map[Outbox]bool{}; ; {
		r.mu.Lock()
		feeds, attached := maps.Clone(r.feeds), r.attached
		r.mu.Unlock()
		for outbox, feed := range feeds {
			if !started[outbox] {
				started[outbox] = true
				feeding.Go(func() error { return feed(ctx, consumer, topics, handle) })
			}
		}
		select {
		case <-attached:
		case <-ctx.Done():
			return feeding.Wait()
		}
	}
}

package inbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// kind is what a handler is registered for.
type kind struct {
	topic, eventType string
	version          int
}

const anyVersion = -1

func kindOf[T any](d envelope.Definition[T]) kind { return kind{d.Topic(), d.Type(), d.Version()} }

func (k kind) String() string {
	if k.version == anyVersion {
		return fmt.Sprintf("%s on topic %s", k.eventType, k.topic)
	}
	return fmt.Sprintf("%s v%d on topic %s", k.eventType, k.version, k.topic)
}

// route is one registration: a handler, an upcaster, or a kind to ignore.
type route struct {
	work.Route
	own    *handler
	upcast func(envelope.Event) (envelope.Event, error)
	next   kind
}

var (
	ignoredRoute       = &route{Ignored: true}
	unhandledRoute     = &route{Missing: deadletter.UnhandledType}
	wrongVersionsRoute = &route{Missing: deadletter.UnsupportedVersion}
)

// routes is written until the consumer starts, and only read afterwards.
type routes struct {
	mu      sync.Mutex
	started bool
	byKind  map[kind]*route

	ignoreOthers   bool
	topics         []string
	handlers       []*handler
	longestTimeout time.Duration
}

func (r *routes) add(k kind, route *route) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.started:
		panic("inbox: " + k.String() + " was registered after the consumer started: register everything before Run or Apply")
	case r.byKind[k] != nil:
		panic("inbox: " + k.String() + " is registered twice: use one handler, or a second consumer with another name")
	case k.topic == "" || k.eventType == "" || k.version < 1 && route != ignoredRoute:
		panic("inbox: " + k.String() + " needs a topic, a type and a version of at least 1")
	}
	r.byKind[k] = route
}

// freeze ends registration, and links upcasters to their handlers.
func (r *routes) freeze() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.started = true
	if len(r.byKind) == 0 {
		return errors.New("inbox: the consumer has no handlers: call inbox.Handle before Run or Apply")
	}
	wrongVersions := map[kind]*route{}
	for k, route := range r.byKind {
		r.topics = append(r.topics, k.topic)
		if route.Ignored {
			continue
		}
		end := route
		for hops := 0; end.upcast != nil; hops++ {
			if end = r.byKind[end.next]; end == nil || hops > len(r.byKind) {
				return fmt.Errorf("inbox: the upcaster of %s leads to no handler: register one for the version that it makes", k)
			}
		}
		if route.upcast != nil {
			route.Handler, route.Call = end.Handler, r.upcasting(route)
		} else {
			r.handlers = append(r.handlers, route.own)
		}
		r.longestTimeout = max(r.longestTimeout, route.Handler.Timeout)
		wrongVersions[kind{k.topic, k.eventType, anyVersion}] = wrongVersionsRoute
	}
	for k, route := range wrongVersions {
		if r.byKind[k] == nil {
			r.byKind[k] = route
		}
	}
	slices.Sort(r.topics)
	r.topics = slices.Compact(r.topics)
	return nil
}

func (r *routes) find(k kind) *route {
	if route := r.byKind[k]; route != nil {
		return route
	}
	if route := r.byKind[kind{k.topic, k.eventType, anyVersion}]; route != nil {
		return route
	}
	if r.ignoreOthers {
		return ignoredRoute
	}
	return unhandledRoute
}

// findStored ignores nothing of a topic that this replica does not read. A newer one may have stored it.
func (r *routes) findStored(k kind) *route {
	if _, reads := slices.BinarySearch(r.topics, k.topic); !reads {
		return unhandledRoute
	}
	return r.find(k)
}

// upcasting takes an event one version on, and hands it to the next route.
func (r *routes) upcasting(from *route) work.Call {
	next := r.byKind[from.next]
	return func(ctx context.Context, tx work.Tx, event envelope.Event) error {
		event, err := from.upcast(event)
		if err != nil {
			return work.Mark(err, work.Undecodable, 0)
		}
		return next.Call(ctx, tx, event)
	}
}

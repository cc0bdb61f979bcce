package inbox

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox/internal/work"
	"github.com/parcelflow/waybill/internal/ident"
	"github.com/parcelflow/waybill/internal/parked"
)

// decoder turns messages and parked rows into events with their routes.
type decoder struct {
	config *Config
	routes *routes
}

// fromMessages decodes a large batch on all processors, since the database waits
// meanwhile. It copies the messages, since a slow handler outlives their delivery.
func (d decoder) fromMessages(messages []bus.Message) []*work.Event {
	const share = 256
	events := make([]*work.Event, len(messages))
	decodeFrom := func(first int) {
		for i := first; i < min(first+share, len(messages)); i++ {
			own := messages[i]
			own.Body, own.Headers = bytes.Clone(own.Body), maps.Clone(own.Headers)
			events[i] = d.routed(d.fromMessage(&own), d.routes.find)
		}
	}
	var others sync.WaitGroup
	for first := share; first < len(messages); first += share {
		others.Go(func() { decodeFrom(first) })
	}
	decodeFrom(0)
	others.Wait()
	return events
}

func (d decoder) FromBacklog(message *bus.Message) *work.Event {
	return d.routed(d.fromMessage(message), d.routes.findStored)
}

func (d decoder) fromMessage(message *bus.Message) *work.Event {
	e := &work.Event{Message: message}
	e.Event, e.Malformed = d.decode(*message)
	if e.Malformed == nil {
		e.Digest = e.Event.Digest()
	} else {
		e.Event = envelope.Event{Header: parked.Readable(e.Header)}
		e.Digest = rawDigest(e)
	}
	e.LetterID = ident.Of(d.config.Name, string(e.Digest[:]))
	return e
}

func (d decoder) FromRow(row *parked.Row) *work.Event {
	e := &work.Event{Message: row.Message, Row: row, Digest: row.Digest, LetterID: row.ID}
	e.Event, e.Malformed = row.Event(d.decode)
	if e.Malformed == nil && row.Message != nil {
		e.Digest = e.Event.Digest()
	}
	return d.routed(e, d.routes.findStored)
}

func (d decoder) Takes(topic, eventType string, version int) bool {
	return d.routes.findStored(kind{topic, eventType, version}).Missing == ""
}

func (d decoder) routed(e *work.Event, find func(kind) *route) *work.Event {
	e.Line = parked.Line(d.config.Name, e.Stream())
	e.Route = &find(kind{e.Topic, e.EventType, e.EventVersion}).Route
	return e
}

func (d decoder) decode(message bus.Message) (event envelope.Event, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("the codec panicked: %v", value)
		}
		event.Topic = cmp.Or(event.Topic, message.Topic)
	}()
	if event, err = d.config.Codec.Decode(message); err != nil {
		return event, err // with no default tenant, since the real one may be what was unreadable
	}
	event.Topic = cmp.Or(event.Topic, message.Topic)
	event.TenantID = cmp.Or(event.TenantID, d.config.DefaultTenant)
	return event, event.Validate(d.config.MaxEventBytes)
}

// rawDigest recognises another copy of a malformed message. Brokers add headers
// on redelivery, so they count only when nothing else names the event.
func rawDigest(e *work.Event) envelope.Digest {
	m := e.Message
	identity := ident.Append(nil, "malformed", m.Topic, m.Key, e.EventID, e.EventType, e.Source, e.TenantID,
		e.AggregateID, strconv.Itoa(e.EventVersion), strconv.FormatInt(e.AggregateSequence, 10))
	if _, identified := e.Identity(); !identified {
		identity = ident.Append(identity, m.ID)
		for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
			identity = ident.Append(identity, name, m.Headers[name])
		}
	}
	body := sha256.Sum256(m.Body)
	return sha256.Sum256(append(identity, body[:]...))
}

package inbox

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/google/uuid"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/ident"
	"github.com/parcelflow/waybill/internal/parked"
)

// delivery is one event on its way through the consumer. It comes from the
// broker or from a parked row, and takes the same path either way.
type delivery struct {
	message *bus.Message
	// row is nil unless the event is parked.
	row *parked.Row

	event envelope.Event
	// malformed is why the message does not decode. The event then has only what was readable.
	malformed error
	digest    envelope.Digest
	// letterID is the ID that the event has, or would have, when parked.
	letterID uuid.UUID
	line     uuid.UUID
	route    *route

	// alone keeps the event out of groups, since it was in one that failed.
	alone bool
	// probes lets the event through to its handler during an outage.
	probes bool
	// leased is set while this process holds the event's RUNNING row.
	leased bool
	// ran is set once the handler has ended outside the transaction that will
	// record it: it failed, or it is external. failure is its error.
	ran     bool
	failure error
	// stumbles counts transient errors that were retried on the spot.
	stumbles int

	outcome Outcome
}

// fromMessages decodes a large batch on all processors, since the database waits meanwhile.
func (c *Consumer) fromMessages(messages []bus.Message) []*delivery {
	const share = 256
	deliveries := make([]*delivery, len(messages))
	decodeFrom := func(first int) {
		for i := first; i < min(first+share, len(messages)); i++ {
			deliveries[i] = c.fromMessage(&messages[i])
		}
	}
	var others sync.WaitGroup
	for first := share; first < len(messages); first += share {
		others.Go(func() { decodeFrom(first) })
	}
	decodeFrom(0)
	others.Wait()
	return deliveries
}

func (c *Consumer) fromMessage(message *bus.Message) *delivery {
	d := &delivery{message: message}
	d.event, d.malformed = c.decode(*message)
	if d.malformed == nil {
		d.digest = d.event.Digest()
	} else {
		d.event = envelope.Event{Header: parked.Readable(d.event.Header)}
		d.digest = d.rawDigest()
	}
	d.letterID = ident.Of(c.config.Name, string(d.digest[:]))
	return c.routed(d)
}

func (c *Consumer) fromRow(row *parked.Row) *delivery {
	d := &delivery{message: row.Message, row: row, digest: row.Digest, letterID: row.ID}
	d.event, d.malformed = row.Event(c.decode)
	if d.malformed == nil && row.Message != nil {
		d.digest = d.event.Digest()
	}
	return c.routed(d)
}

func (c *Consumer) routed(d *delivery) *delivery {
	d.line = parked.Line(c.config.Name, d.event.Stream())
	d.route = c.routes.find(kind{d.event.Topic, d.event.EventType, d.event.EventVersion})
	return d
}

func (c *Consumer) decode(message bus.Message) (event envelope.Event, err error) {
	defer func() {
		if value := recover(); value != nil {
			err = fmt.Errorf("the codec panicked: %v", value)
		}
		event.Topic = cmp.Or(event.Topic, message.Topic)
	}()
	if event, err = c.config.Codec.Decode(message); err != nil {
		return event, err // with no default tenant, since the real one may be what was unreadable
	}
	event.Topic = cmp.Or(event.Topic, message.Topic)
	event.TenantID = cmp.Or(event.TenantID, c.config.DefaultTenant)
	return event, event.Validate(c.config.MaxEventBytes)
}

// rawDigest recognises another copy of a malformed message. Brokers add headers
// on redelivery, so they count only when nothing else names the event.
func (d *delivery) rawDigest() envelope.Digest {
	e, m := &d.event, d.message
	identity := ident.Append(nil, "malformed", m.Topic, m.Key, e.EventID, e.EventType, e.Source, e.TenantID,
		e.AggregateID, strconv.Itoa(e.EventVersion), strconv.FormatInt(e.AggregateSequence, 10))
	if !d.hasIdentity() {
		identity = ident.Append(identity, m.ID)
		for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
			identity = ident.Append(identity, name, m.Headers[name])
		}
	}
	body := sha256.Sum256(m.Body)
	return sha256.Sum256(append(identity, body[:]...))
}

// hasIdentity reports whether the event can have a receipt.
func (d *delivery) hasIdentity() bool {
	return d.event.EventID != "" && d.event.TenantID != "" && d.event.Source != ""
}

// sequence is the event's number, or 0 if it has none or its stream is unknown.
func (d *delivery) sequence() int64 {
	if e := &d.event; e.Source == "" || e.Topic == "" || e.TenantID == "" || e.AggregateID == "" {
		return 0
	}
	return d.event.AggregateSequence
}

func (d *delivery) isMarker() bool { return d.event.EventType == envelope.MarkerType }

// isWaived reports whether an operator has given up the parked event, or erased it.
func (d *delivery) isWaived() bool {
	return d.row != nil && (d.row.Request == deadletter.ActionWaive || d.row.State == deadletter.Waived || d.row.Message == nil)
}

// mayRun reports whether a handler could be called for the event.
func (d *delivery) mayRun() bool {
	return d.route.handler != nil && d.malformed == nil && !d.isWaived() && !d.ran
}

// likelyResult goes on the claimed receipt, which then rarely needs a second write.
func (d *delivery) likelyResult() Result {
	switch {
	case !d.hasIdentity():
		return ""
	case d.isMarker() || d.isWaived():
		return Waived
	case d.route.ignored:
		return Ignored
	}
	return Applied
}

// asRow returns the event's parked row, or what a new one starts from.
func (d *delivery) asRow(consumer string) parked.Row {
	row := parked.Row{ID: d.letterID, Owner: consumer, Digest: d.digest, Message: d.message}
	if d.row != nil {
		row = *d.row
	}
	row.Header, row.Turn = d.event.Header, d.sequence()
	return row
}

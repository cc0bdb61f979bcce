// Package parked owns the parked table. Every change that the relay, a consumer
// or an operator makes to it is a named step here.
package parked

import (
	"cmp"
	"embed"
	"errors"
	"maps"
	"math"
	"strings"
	"time"
	"uuid"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/ident"
	"github.com/parcelflow/waybill/internal/letter"
	"github.com/parcelflow/waybill/internal/schema"
)

//go:embed migrations/*.sql
var migrations embed.FS

// Tables is migrated before the outbox's tables and the inbox's.
var Tables = schema.Component{Name: "deadletter", Files: migrations}

// Row is one parked event.
type Row struct {
	ID    uuid.UUID
	Owner string
	// Revision is 0 until the row is stored.
	Revision int64
	State    letter.State
	Cause    letter.Cause
	// Scheduled is whether the row has a due time.
	Scheduled bool
	// InLine is whether the row has a place in its stream's order, and Turn is that place.
	InLine bool
	Turn   int64

	// Header has the fields that are columns. The rest is in Message.
	Header           envelope.Header
	Digest           envelope.Digest
	ExpectedSequence int64

	// Message is nil once erased or expired.
	Message *bus.Message
	Repair  *Repair

	Attempts, Deferrals, Crashes int
	// ParkedAt is on this process's clock, which may differ from the database's.
	ParkedAt time.Time
	// HasHistory is whether the event ever failed or was quarantined.
	HasHistory bool

	// Request is what an operator has asked for and the owner has yet to do.
	Request letter.Action
	// Decided is whether an operator ever asked for anything.
	Decided bool
}

// Repair is an operator's correction. Its zero fields change nothing.
type Repair struct {
	Headers map[string]string
	Body    []byte
	Version int
}

// Line returns the key of one owner's view of a stream.
func Line(owner string, s envelope.Stream) uuid.UUID {
	return ident.Of(owner, s.Source, s.Topic, s.Tenant, s.Aggregate)
}

// Line returns the key of the row's stream.
func (r *Row) Line() uuid.UUID { return Line(r.Owner, r.Header.Stream()) }

// Notice returns what a quarantine hook is told.
func (r *Row) Notice() letter.Notice {
	return letter.Notice{
		LetterID: r.ID.String(), Owner: r.Owner, Cause: r.Cause, Stream: r.Header.Stream(),
		Sequence: r.Header.AggregateSequence, EventID: r.Header.EventID, EventType: r.Header.EventType,
	}
}

var errOtherEvent = errors.New("the message now reads as another event: its ID, stream and sequence must stay as they were")

// Event decodes the row's message with its repair, if any. For an erased row,
// and with an error, it returns what the columns say.
func (r *Row) Event(decode func(bus.Message) (envelope.Event, error)) (envelope.Event, error) {
	known := envelope.Event{Header: r.Header}
	if r.Message == nil {
		return known, nil
	}
	event, err := decode(r.Repair.mend(*r.Message))
	if err != nil {
		return known, err
	}
	if !kept(known.EventID, event.EventID) || !kept(known.AggregateSequence, event.AggregateSequence) ||
		!kept(known.Source, event.Source) || !kept(known.Topic, event.Topic) ||
		!kept(known.TenantID, event.TenantID) || !kept(known.AggregateID, event.AggregateID) {
		return known, errOtherEvent
	}
	if r.Repair != nil {
		event.EventVersion = cmp.Or(r.Repair.Version, event.EventVersion)
	}
	return event, nil
}

func kept[T comparable](before, after T) bool {
	var unknown T
	return before == unknown || before == after
}

func (r *Repair) mend(message bus.Message) bus.Message {
	if r == nil {
		return message
	}
	if r.Body != nil {
		message.Body = r.Body
	}
	message.Headers = maps.Clone(message.Headers)
	for name := range r.Headers {
		maps.DeleteFunc(message.Headers, func(old, _ string) bool { return strings.EqualFold(old, name) })
	}
	maps.Copy(message.Headers, r.Headers)
	return message
}

// Readable returns the fields of a header that columns and indexes can take.
// It is for an event that did not decode or validate.
func Readable(h envelope.Header) envelope.Header {
	readable := envelope.Header{
		EventID: h.EventID, EventType: h.EventType, Source: h.Source, Topic: h.Topic,
		TenantID: h.TenantID, AggregateID: h.AggregateID, TraceID: h.TraceID,
	}
	for _, field := range []*string{
		&readable.EventID, &readable.EventType, &readable.Source, &readable.Topic,
		&readable.TenantID, &readable.AggregateID, &readable.TraceID,
	} {
		if envelope.CheckIdentifier("", *field) != nil {
			*field = ""
		}
	}
	if readable.TenantID == audit.AllTenants {
		readable.TenantID = ""
	}
	if h.EventVersion > 0 && h.EventVersion <= math.MaxInt32 {
		readable.EventVersion = h.EventVersion
	}
	if h.AggregateSequence > 0 && h.AggregateSequence < math.MaxInt64 {
		readable.AggregateSequence, readable.ClosesStream = h.AggregateSequence, h.ClosesStream
	}
	readable.OccurredAt, readable.AppendedAt = readableTime(h.OccurredAt), readableTime(h.AppendedAt)
	return readable
}

func readableTime(t time.Time) time.Time {
	if year := t.Year(); year < 1 || year > 9999 {
		return time.Time{}
	}
	return t
}

package envelope

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"strconv"
	"time"

	"github.com/parcelflow/waybill/internal/ident"
)

// MarkerType is the type of a marker: an event without data that stands in for
// one that was waived or erased, so that consumers do not wait for its number.
const MarkerType = "waybill.Marker"

// Key says whose event it is, and what it is about.
type Key struct {
	// Tenant may be empty if the writer has a DefaultTenant.
	Tenant string
	// Aggregate is the ID of the thing that changed, such as an order or an
	// account. Its events on one topic are applied in order. Required.
	Aggregate string
}

// Stream names the events that are applied in order. Its sequence counts from
// 1 with no gaps.
type Stream struct {
	Source    string `json:"source"`
	Topic     string `json:"topic"`
	Tenant    string `json:"tenantId"`
	Aggregate string `json:"aggregateId"`
}

// String returns the four parts with slashes between them, for people to read.
func (s Stream) String() string {
	return s.Source + "/" + s.Topic + "/" + s.Tenant + "/" + s.Aggregate
}

// Header is everything about an event but its data.
type Header struct {
	EventID      string `json:"eventId"`
	EventType    string `json:"eventType"`
	EventVersion int    `json:"eventVersion"`
	// Source names the service that appended the event.
	Source      string `json:"source"`
	Topic       string `json:"topic"`
	TenantID    string `json:"tenantId"`
	AggregateID string `json:"aggregateId"`
	// AggregateSequence is the event's number in its stream, or 0 if it is unsequenced.
	AggregateSequence int64 `json:"aggregateSequence"`
	// ClosesStream is set on the last event that a stream will ever have.
	ClosesStream bool `json:"closesStream,omitzero"`
	// OccurredAt is the business time, and AppendedAt is when the producer's
	// database stored the event. Both are UTC, in whole microseconds.
	OccurredAt time.Time `json:"occurredAt,omitzero"`
	AppendedAt time.Time `json:"appendedAt,omitzero"`
	TraceID    string    `json:"traceId"`
	// TraceParent and TraceState are the W3C trace context of the append.
	TraceParent string `json:"traceParent,omitzero"`
	TraceState  string `json:"traceState,omitzero"`
	// CorrelationID is shared by a chain of events. CausationID is the ID of
	// the event whose handler appended this one.
	CorrelationID string            `json:"correlationId,omitzero"`
	CausationID   string            `json:"causationId,omitzero"`
	Metadata      map[string]string `json:"metadata,omitempty"`
	ContentType   string            `json:"contentType,omitzero"`
}

// Stream returns the stream that the event belongs to.
func (h Header) Stream() Stream {
	return Stream{Source: h.Source, Topic: h.Topic, Tenant: h.TenantID, Aggregate: h.AggregateID}
}

// DomainEvent is an event with typed data, as a handler gets it.
type DomainEvent[T any] struct {
	Header
	Data T `json:"data"`
}

// Event is an event with encoded data, as it is stored and carried.
type Event struct {
	Header
	Data []byte
}

// Marker returns the marker that stands in for e. It has none of e's content.
func (e Event) Marker() Event {
	return Event{
		EventID: e.EventID, EventType: MarkerType, EventVersion: 1,
		Source: e.Source, Topic: e.Topic, TenantID: e.TenantID, AggregateID: e.AggregateID,
		AggregateSequence: e.AggregateSequence, ClosesStream: e.ClosesStream,
		OccurredAt: e.AppendedAt, AppendedAt: e.AppendedAt,
	}
}

// Digest tells a true copy of an event from an altered one.
type Digest [sha256.Size]byte

// String returns the digest in hexadecimal.
func (d Digest) String() string { return hex.EncodeToString(d[:]) }

// Digest returns SHA-256 over the event's ID, type, version, stream, sequence
// and data. A byte-order mark in front of JSON data does not count.
func (e Event) Digest() Digest {
	data := e.Data
	if bytes.HasPrefix(data, byteOrderMark) && isJSON(e.ContentType) {
		data = data[len(byteOrderMark):]
	}
	sequence := strconv.AppendInt(make([]byte, 0, 20), e.AggregateSequence, 10)
	hash := sha256.New()
	hash.Write(ident.Append(make([]byte, 0, 256),
		e.EventID, e.EventType, strconv.Itoa(e.EventVersion),
		e.Source, e.Topic, e.TenantID, e.AggregateID, string(sequence)))
	hash.Write(data)
	var digest Digest
	hash.Sum(digest[:0])
	return digest
}

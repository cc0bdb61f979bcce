package envelope

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

const (
	// MaxIdentifierBytes limits IDs, types, sources, topics, tenants and aggregates.
	MaxIdentifierBytes = 255
	// DefaultMaxBytes limits a whole event, so that it fits Kafka's default.
	DefaultMaxBytes = 1_000_000

	maxTraceStateBytes = 8 << 10
)

// FieldError says which part of an event is invalid.
type FieldError struct {
	// Field is the name in the event's JSON form, or on the wire.
	Field string
	Err   error
}

func (e *FieldError) Error() string { return "invalid event: " + e.Field + ": " + e.Err.Error() }

// Unwrap returns the problem with the field.
func (e *FieldError) Unwrap() error { return e.Err }

func invalid(field, format string, args ...any) error {
	return &FieldError{Field: field, Err: fmt.Errorf(format, args...)}
}

// CheckIdentifier returns a [*FieldError] unless value is 1 to 255 bytes of
// UTF-8 with no control characters.
func CheckIdentifier(field, value string) error {
	if value == "" {
		return &FieldError{Field: field, Err: errors.New("must not be empty")}
	}
	return checkText(field, value, MaxIdentifierBytes)
}

func checkText(field, value string, maxBytes int) error {
	switch {
	case len(value) > maxBytes:
		return invalid(field, "has %d bytes; the limit is %d", len(value), maxBytes)
	case isPrintableASCII(value):
	case !utf8.ValidString(value):
		return invalid(field, "must be UTF-8")
	case strings.ContainsFunc(value, unicode.IsControl):
		return invalid(field, "must have no control characters")
	}
	return nil
}

func isPrintableASCII(text string) bool {
	for i := range len(text) {
		if text[i] < ' ' || text[i] > '~' {
			return false
		}
	}
	return true
}

// Validate returns a [*FieldError] for the first part of e that breaks a
// limit. A maxBytes of 0 means [DefaultMaxBytes].
func (e Event) Validate(maxBytes int) error {
	if size, limit := e.size(), cmp.Or(maxBytes, DefaultMaxBytes); size > limit {
		return invalid("data", "the event has %d bytes; the limit is %d: send a reference instead, or raise MaxEventBytes", size, limit)
	}
	for key, value := range e.Metadata {
		if err := checkMetadata(key, value); err != nil {
			return err
		}
	}
	return cmp.Or(
		CheckIdentifier("eventId", e.EventID),
		CheckIdentifier("eventType", e.EventType),
		CheckIdentifier("source", e.Source),
		CheckIdentifier("topic", e.Topic),
		checkTenant(e.TenantID),
		CheckIdentifier("aggregateId", e.AggregateID),
		e.checkNumbers(),
		checkTime("occurredAt", e.OccurredAt),
		checkTime("appendedAt", e.AppendedAt),
		checkText("traceId", e.TraceID, MaxIdentifierBytes),
		checkText("traceParent", e.TraceParent, MaxIdentifierBytes),
		checkText("traceState", e.TraceState, maxTraceStateBytes),
		checkText("correlationId", e.CorrelationID, MaxIdentifierBytes),
		checkText("causationId", e.CausationID, MaxIdentifierBytes),
		checkText("contentType", e.ContentType, MaxIdentifierBytes),
	)
}

func checkTenant(tenant string) error {
	switch tenant {
	case "":
		return invalid("tenantId", "must not be empty: name the tenant, or set DefaultTenant")
	case UnreadableTenant:
		return invalid("tenantId", "cannot be read from the message")
	case "*":
		return invalid("tenantId", `must not be "*", which stands for all tenants`)
	}
	return CheckIdentifier("tenantId", tenant)
}

func (h *Header) checkNumbers() error {
	switch {
	case h.EventVersion < 1 || h.EventVersion > math.MaxInt32:
		return invalid("eventVersion", "is %d; it must be from 1 to %d", h.EventVersion, math.MaxInt32)
	case h.AggregateSequence < 0 || h.AggregateSequence == math.MaxInt64:
		return invalid("aggregateSequence", "%d is out of range", h.AggregateSequence)
	}
	return nil
}

func checkTime(field string, t time.Time) error {
	if year := t.UTC().Year(); year < 1 || year > 9999 {
		return invalid(field, "the year %d has no RFC 3339 form", year)
	}
	return nil
}

// size counts what the producer chose, so that an event measures no more after
// its delivery, or as a marker, than before its append. The trace context does
// not count, since a tracing library may add one on the way.
func (e *Event) size() int {
	size := len(e.Data) + len(e.EventID) + len(e.Source) + len(e.Topic) + len(e.TenantID) + len(e.AggregateID) +
		len(e.CorrelationID) + len(e.CausationID) + len(e.ContentType) + metadataSize(e.Metadata)
	if e.EventType != MarkerType {
		size += len(e.EventType)
	}
	return size
}

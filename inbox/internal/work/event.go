// Package work has the types that all parts of a consumer share: an event on
// its way through, its handler, and what came of it.
package work

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"
	"uuid"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/parked"
)

// Event is one event on its way through the consumer. It comes from a caller,
// from the backlog or from a parked row, and takes the same path either way.
type Event struct {
	// Event has only what was readable if the message is Malformed.
	envelope.Event
	Malformed error
	// Message is nil if the event was erased while it was stored.
	Message *bus.Message
	// Row is nil unless the event is parked.
	Row *parked.Row

	Digest envelope.Digest
	// LetterID is the ID that the event has, or would have, when it is stored.
	LetterID uuid.UUID
	// Line is a hash of the consumer's name and the event's stream.
	Line  uuid.UUID
	Route *Route

	// Run is set once the handler has ended outside the transaction that will
	// record it, because it failed or is an outside call.
	Run *Run
	// Alone is set if the event needs a transaction that shares nothing, not even a round trip.
	Alone bool
	// These count the tries that were not recorded: after a transient error of its
	// handler's, a lock that another held, and an error of Waybill's own.
	QuickRetries, Waits, Stumbles int
	// Deaths is how many processes in a row ended while it was running.
	Deaths int

	Outcome Outcome
}

// Run is how a handler ended.
type Run struct{ Err error }

// Failure returns the error of the handler's run, if it has had one.
func (e *Event) Failure() error {
	if e.Run == nil {
		return nil
	}
	return e.Run.Err
}

// Sequence is the event's number, or 0 if it has none or its stream is unknown.
func (e *Event) Sequence() int64 {
	if e.Source == "" || e.Topic == "" || e.TenantID == "" || e.AggregateID == "" {
		return 0
	}
	return e.AggregateSequence
}

// Key is shared by the events that must run one after another.
func (e *Event) Key() uuid.UUID {
	if e.Sequence() == 0 {
		return e.LetterID
	}
	return e.Line
}

// Identity is what a receipt is kept under.
type Identity struct{ ID, Source, Tenant string }

// Identity also reports whether the event has one.
func (e *Event) Identity() (Identity, bool) {
	return Identity{e.EventID, e.Source, e.TenantID}, e.EventID != "" && e.Source != "" && e.TenantID != ""
}

// IsMarker reports whether the event only stands in for one that will never come.
func (e *Event) IsMarker() bool { return e.EventType == envelope.MarkerType }

// IsWaived reports whether an operator has given up the parked event, or erased it.
func (e *Event) IsWaived() bool {
	return e.Row != nil && (e.Row.Request == deadletter.ActionWaive || e.Row.State == deadletter.Waived || e.Message == nil)
}

// MayRun reports whether a handler could be called for the event.
func (e *Event) MayRun() bool {
	return e.Route.Handler != nil && e.Malformed == nil && e.Message != nil && !e.IsWaived() && e.Run == nil
}

// IsCall reports whether the event's next step may be an outside call.
func (e *Event) IsCall() bool { return e.MayRun() && e.Route.Handler.Kind == External }

// WasCalled reports whether the event's outside call has been made.
func (e *Event) WasCalled() bool { return e.Run != nil && e.Route.Handler.Kind == External }

// IsRetry reports whether the event has failed before, and no operator has asked for this run.
func (e *Event) IsRetry() bool {
	return e.Row != nil && e.Row.State == deadletter.Retrying && e.Row.Request == ""
}

// ErrUnstorable marks an event whose names the database refuses, as when its encoding lacks a character.
var ErrUnstorable = errors.New("the database cannot store this event's attributes")

// Unstorable returns the event as a malformed one, with only the names that any database takes.
func (e *Event) Unstorable(cause error) *Event {
	h := parked.Readable(e.Header)
	for _, name := range []*string{&h.EventID, &h.EventType, &h.Source, &h.Topic, &h.TenantID, &h.AggregateID, &h.TraceID} {
		if strings.ContainsFunc(*name, func(r rune) bool { return r >= utf8.RuneSelf }) {
			*name = ""
		}
	}
	return &Event{
		Header: h, Malformed: fmt.Errorf("%w: %w", ErrUnstorable, cause),
		Message: e.Message, Digest: e.Digest, LetterID: e.LetterID, Line: e.Line, Route: e.Route,
	}
}

// LikelyResult goes on the claimed receipt, which then rarely needs a second
// write. It is empty if the event can have no receipt.
func (e *Event) LikelyResult() Result {
	switch _, identified := e.Identity(); {
	case !identified:
		return ""
	case e.IsMarker() || e.IsWaived():
		return Waived
	case e.Route.Ignored:
		return Ignored
	}
	return Applied
}

// Bytes is about how much memory the event takes.
func (e *Event) Bytes() int {
	size := 512
	if e.Message != nil {
		size += len(e.Message.Body)
		for name, value := range e.Message.Headers {
			size += len(name) + len(value)
		}
	}
	return size
}

// AsRow returns the event's parked row, or what a new one starts from.
func (e *Event) AsRow(consumer string) parked.Row {
	row := parked.Row{ID: e.LetterID, Owner: consumer, Digest: e.Digest, Message: e.Message}
	if e.Row != nil {
		row = *e.Row
	}
	row.Header, row.Turn = e.Header, e.Sequence()
	return row
}

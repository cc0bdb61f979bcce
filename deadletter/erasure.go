package deadletter

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
)

// Erasure says whose data to remove.
type Erasure struct {
	// Tenant is required, and cannot be [AllTenants].
	Tenant string
	// Aggregate narrows the erasure to one aggregate. The default is the whole tenant.
	Aggregate string
	// Source and Topic narrow it further. They are needed when several streams
	// have the aggregate's ID, as customer 42 and order 42 do.
	Source, Topic string
	// AllStreams erases every stream that has the aggregate's ID.
	AllStreams bool

	// ID is the [Erased.ID] of an earlier call. It repeats that erasure with its
	// cut-off, after an error or in another database. The default is a new erasure.
	ID string
	// DropUnapplied also erases events that have not taken effect, which then
	// never will: an open letter is waived, an unpublished event goes out as a
	// marker, and one that is still with the broker is skipped when it arrives.
	DropUnapplied bool
	// Wait is how long to wait for transactions that have appended, and then
	// for events to take effect. The default is 10 seconds. Handlers that are
	// running after that get 2 minutes to finish, or Wait if that is longer.
	Wait time.Duration
	// DryRun changes nothing. It counts, and lists what has not taken effect.
	DryRun bool
}

const defaultErasureWait = 10 * time.Second

func (e Erasure) filter() Filter {
	return Filter{Tenant: e.Tenant, Source: e.Source, Topic: e.Topic, Aggregate: e.Aggregate}
}

func (e Erasure) check() error {
	if e.Wait < 0 {
		return audit.Invalid("Erasure.Wait is %s; it must be positive, or 0 for the default", e.Wait)
	}
	_, err := e.filter().args()
	return err
}

// Erased says what an erasure did in one database, or would in a dry run.
type Erased struct {
	// ID names the erasure, for [Erasure.ID]. It is set once the cut-off is
	// fixed, even if an error follows. A new erasure's dry run has none.
	ID string `json:"id,omitzero"`
	// CutOff is the time up to which events are erased, by their producer's clock.
	CutOff time.Time `json:"cutOff,omitzero"`
	// Source and Topic are those that were asked for, or those of the one stream
	// that has the aggregate's ID.
	Source string `json:"source,omitzero"`
	Topic  string `json:"topic,omitzero"`

	// Letters counts the parked events that lost their content.
	Letters int64 `json:"letters"`
	// Events counts those of the outbox, and of the consumers' backlogs.
	Events int64 `json:"events"`
	// Unattributed counts the malformed letters that keep their content because
	// they name no tenant, or no aggregate where the erasure does. Those of no
	// tenant count only for an actor who may read [AllTenants].
	Unattributed int64 `json:"unattributed,omitzero"`
	// Unapplied is the first few events that had not taken effect here.
	Unapplied []Unapplied `json:"unapplied,omitempty"`
}

// ErrNothingToErase means that no given database knows of any such event, so a
// name is probably mistyped. Nothing was changed.
var ErrNothingToErase = errors.New("nothing to erase")

// AmbiguousError means that several streams have an erasure's aggregate ID.
// Nothing was changed.
type AmbiguousError struct{ Streams []envelope.Stream }

func (e *AmbiguousError) Error() string {
	names := make([]string, len(e.Streams))
	for i, s := range e.Streams {
		names[i] = fmt.Sprintf("topic %q of source %q", s.Topic, s.Source)
	}
	return fmt.Sprintf("nothing was erased: several streams have this aggregate ID, so name a topic and a source, or ask for all: %s",
		strings.Join(names, ", "))
}

// Unapplied is an event that has not taken effect.
type Unapplied struct {
	// Owner is who has yet to deal with it: a consumer's name, or [RelayOwner].
	Owner  string          `json:"owner"`
	Stream envelope.Stream `json:"stream"`
	// Sequence is 0 for an unsequenced event. EventID is empty where only the
	// stream's position shows that the event is missing.
	Sequence int64  `json:"sequence,omitzero"`
	EventID  string `json:"eventId,omitzero"`
	// State and Cause are its letter's. They are empty if it is not parked.
	State State `json:"state,omitzero"`
	Cause Cause `json:"cause,omitzero"`
}

func (u Unapplied) String() string {
	event := fmt.Sprintf("event %s of %s", cmp.Or(u.EventID, fmt.Sprint("#", u.Sequence)), u.Stream)
	switch {
	case u.State != "":
		return fmt.Sprintf("%s is %s at %s as %s", event, u.State, u.Owner, u.Cause)
	case u.Owner == RelayOwner:
		return event + " is not yet published"
	}
	return event + " is not yet applied by " + u.Owner
}

// UnappliedError means that an erasure would have dropped events that have not
// taken effect. Nothing was erased.
type UnappliedError struct {
	// Events is the first few of them in each database.
	Events []Unapplied
}

func (e *UnappliedError) Error() string {
	events := make([]string, len(e.Events))
	for i, event := range e.Events {
		events[i] = event.String()
	}
	return "nothing was erased: these events, at least, must first take effect or be given up: " + strings.Join(events, "; ")
}

// Package letter has the words that describe a parked event. Package deadletter
// exports and explains them. They live here so that it can import the package
// that owns the table, which needs them too.
package letter

import "github.com/parcelflow/waybill/envelope"

// RelayOwner is the owner of what the relay parks. No consumer may have this name.
const RelayOwner = "relay"

// State is where a parked event stands.
type State string

// The first three states are open, and the last two are final.
const (
	Waiting     State = "waiting"
	Retrying    State = "retrying"
	Quarantined State = "quarantined"
	Resolved    State = "resolved"
	Waived      State = "waived"
)

// Open reports whether the event still needs something to happen.
func (s State) Open() bool { return s == Waiting || s == Retrying || s == Quarantined }

// Cause says why an event is parked. A closed row keeps its last cause.
type Cause string

// Causes of quarantine.
const (
	Malformed          Cause = "MALFORMED"
	IDConflict         Cause = "ID_CONFLICT"
	SequenceFork       Cause = "SEQUENCE_FORK"
	SequenceGap        Cause = "SEQUENCE_GAP"
	Expired            Cause = "EXPIRED"
	UnhandledType      Cause = "UNHANDLED_TYPE"
	UnsupportedVersion Cause = "UNSUPPORTED_VERSION"
	PermanentFailure   Cause = "PERMANENT_FAILURE"
	AttemptsExhausted  Cause = "ATTEMPTS_EXHAUSTED"
	Crashed            Cause = "CRASHED"
	PublishRejected    Cause = "PUBLISH_REJECTED"
)

// Causes of waiting and retrying, which end by themselves.
const (
	Behind           Cause = "BEHIND"
	Paused           Cause = "PAUSED"
	Queued           Cause = "QUEUED"
	Running          Cause = "RUNNING"
	HandlerFailed    Cause = "HANDLER_FAILED"
	TransientFailure Cause = "TRANSIENT_FAILURE"
	Outage           Cause = "OUTAGE"
	PublishFailed    Cause = "PUBLISH_FAILED"
)

// Rejected is the cause on the resolved row that keeps a handler's business rejection.
const Rejected Cause = "REJECTED"

// Action is something that an operator needs authority for.
type Action string

// The actions that a row can hold as a request to its owner.
const (
	ActionReplay Action = "replay"
	ActionRepair Action = "repair"
	ActionWaive  Action = "waive"
)

// Notice tells a hook that an event was quarantined. It has no payload and no
// error text, so it is safe to pass to an alerting system.
type Notice struct {
	LetterID  string
	Owner     string
	Cause     Cause
	Stream    envelope.Stream
	Sequence  int64
	EventID   string
	EventType string
}

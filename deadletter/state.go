package deadletter

import "github.com/parcelflow/waybill/envelope"

// RelayOwner is the owner of what the relay parks. No consumer may have this name.
const RelayOwner = "relay"

// State is where a parked event stands.
type State string

// The first three states are open, and the last two are final.
const (
	// Waiting is behind another event, or paused. It goes on by itself.
	Waiting State = "waiting"
	// Retrying has a time at which it is tried again.
	Retrying State = "retrying"
	// Quarantined is a dead letter.
	Quarantined State = "quarantined"
	// Resolved was published or applied in the end, or needed nothing more.
	Resolved State = "resolved"
	// Waived was given up by an operator, or erased.
	Waived State = "waived"
)

// States returns every state, the open ones first.
func States() []State { return []State{Quarantined, Retrying, Waiting, Resolved, Waived} }

// OpenStates returns the states for which [State.Open] is true.
func OpenStates() []State { return []State{Quarantined, Retrying, Waiting} }

// Open reports whether the event still needs something to happen.
func (s State) Open() bool { return s == Waiting || s == Retrying || s == Quarantined }

// Cause says why an event is parked. A closed row keeps its last cause.
type Cause string

// Causes of quarantine.
const (
	// Malformed is a message or data that does not decode or validate.
	Malformed Cause = "MALFORMED"
	// IDConflict has the ID of an applied event, and other content.
	IDConflict Cause = "ID_CONFLICT"
	// SequenceFork has a number that another event of its stream already took.
	SequenceFork Cause = "SEQUENCE_FORK"
	// SequenceGap came before an earlier event. It is released when that arrives.
	SequenceGap Cause = "SEQUENCE_GAP"
	// Expired is older than pruned receipts, so it may have been applied before.
	Expired Cause = "EXPIRED"
	// UnhandledType is released by a replica that handles or ignores the type.
	UnhandledType Cause = "UNHANDLED_TYPE"
	// UnsupportedVersion is released by a replica that handles or upcasts the version.
	UnsupportedVersion Cause = "UNSUPPORTED_VERSION"
	// PermanentFailure is an event whose handler said that retries are useless.
	PermanentFailure Cause = "PERMANENT_FAILURE"
	// AttemptsExhausted failed as often as the retry policy allows.
	AttemptsExhausted Cause = "ATTEMPTS_EXHAUSTED"
	// Crashed is an event whose handler kept ending the process.
	Crashed Cause = "CRASHED"
	// PublishRejected is an event that the broker or the codec can never take.
	PublishRejected Cause = "PUBLISH_REJECTED"
)

// Causes of waiting and retrying, which end by themselves.
const (
	// Behind waits for an earlier parked event of its stream.
	Behind Cause = "BEHIND"
	// Paused waits for its consumer or tenant to be resumed.
	Paused Cause = "PAUSED"
	// Queued was handed to a busy consumer without a broker, and is next.
	Queued Cause = "QUEUED"
	// Running is being handled now, or was when its process died.
	Running Cause = "RUNNING"
	// HandlerFailed is an event whose handler failed, with attempts left.
	HandlerFailed Cause = "HANDLER_FAILED"
	// TransientFailure keeps meeting errors that spend no attempt.
	TransientFailure Cause = "TRANSIENT_FAILURE"
	// Outage is held back because nearly all events like it are failing.
	Outage Cause = "OUTAGE"
	// PublishFailed is an event whose topic is missing or unavailable.
	PublishFailed Cause = "PUBLISH_FAILED"
)

// Rejected is the cause on the resolved row that keeps a handler's business rejection.
const Rejected Cause = "REJECTED"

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

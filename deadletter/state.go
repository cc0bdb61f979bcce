package deadletter

import "github.com/parcelflow/waybill/internal/letter"

// RelayOwner is the owner of what the relay parks. No consumer may have this name.
const RelayOwner = letter.RelayOwner // "relay"

// State is where a parked event stands. It is a string, such as "quarantined",
// with one method:
//
//	Open() bool // whether the event still needs something to happen
type State = letter.State

// The first three states are open, and the last two are final.
const (
	// Waiting is behind another event, or paused. It goes on by itself.
	Waiting State = letter.Waiting
	// Retrying has a time at which it is tried again.
	Retrying State = letter.Retrying
	// Quarantined is a dead letter.
	Quarantined State = letter.Quarantined
	// Resolved was published or applied in the end, or needed nothing more.
	Resolved State = letter.Resolved
	// Waived was given up by an operator, or erased.
	Waived State = letter.Waived
)

// States returns every state, the open ones first.
func States() []State { return []State{Quarantined, Retrying, Waiting, Resolved, Waived} }

// OpenStates returns the states in which an event still needs something to happen.
func OpenStates() []State { return []State{Quarantined, Retrying, Waiting} }

// Cause says why an event is parked. A closed row keeps its last cause. It is
// a string, such as "SEQUENCE_GAP", with two methods:
//
//	Meaning() string // what happened, in one sentence
//	Advice() string  // what a responder should do, in a line or two
type Cause = letter.Cause

// Causes returns every cause, in alphabetical order.
func Causes() []Cause { return letter.Causes() }

// Causes of quarantine.
const (
	// Malformed is a message or data that does not decode or validate.
	Malformed Cause = letter.Malformed
	// IDConflict has the ID of an applied event, and other content.
	IDConflict Cause = letter.IDConflict
	// SequenceFork has a number that another event of its stream already took.
	SequenceFork Cause = letter.SequenceFork
	// SequenceGap came before an earlier event. It is released when that arrives.
	SequenceGap Cause = letter.SequenceGap
	// Expired is older than pruned receipts, so it may have been applied before.
	Expired Cause = letter.Expired
	// UnhandledType is released by a replica that handles or ignores the type.
	UnhandledType Cause = letter.UnhandledType
	// UnsupportedVersion is released by a replica that handles or upcasts the version.
	UnsupportedVersion Cause = letter.UnsupportedVersion
	// PermanentFailure is an event whose handler said that retries are useless.
	PermanentFailure Cause = letter.PermanentFailure
	// AttemptsExhausted failed as often as the retry policy allows.
	AttemptsExhausted Cause = letter.AttemptsExhausted
	// Crashed is an event whose handler kept ending the process.
	Crashed Cause = letter.Crashed
	// PublishRejected is an event that the broker or the codec can never take.
	PublishRejected Cause = letter.PublishRejected
)

// Causes of waiting and retrying, which end by themselves.
const (
	// Behind waits for an earlier parked event of its stream.
	Behind Cause = letter.Behind
	// Paused waits for its consumer or tenant to be resumed.
	Paused Cause = letter.Paused
	// Queued is stored at a busy consumer, and has not been tried yet.
	Queued Cause = letter.Queued
	// Running is a letter whose outside call is being made, or was when its process died.
	Running Cause = letter.Running
	// HandlerFailed is an event whose handler failed, with attempts left.
	HandlerFailed Cause = letter.HandlerFailed
	// TransientFailure keeps meeting errors that spend no attempt.
	TransientFailure Cause = letter.TransientFailure
	// Outage failed while nearly all events like it did, and spent no attempt.
	Outage Cause = letter.Outage
	// PublishFailed is an event whose topic is missing or unavailable.
	PublishFailed Cause = letter.PublishFailed
)

// Rejected is the cause on the resolved row that keeps a handler's business rejection.
const Rejected Cause = letter.Rejected

// Notice tells a hook that an event was quarantined. It has no payload and no
// error text, so it is safe to pass to an alerting system. Its fields are:
//
//	LetterID  string
//	Owner     string // a consumer's name, or RelayOwner
//	Cause     Cause
//	Stream    envelope.Stream
//	Sequence  int64
//	EventID   string
//	EventType string
type Notice = letter.Notice

package letter

import (
	"maps"
	"slices"
)

type guidance struct{ meaning, advice string }

var guide = map[Cause]guidance{
	Malformed: {"The message or its data does not decode or validate.",
		"If the consumer is wrong, deploy a fix and replay. If the encoding is wrong, repair it. If it is junk, waive it."},
	IDConflict: {"An event with this ID was already applied, with other content.",
		"Find out why the producer reused the ID. Have it send the new fact as a new event, then waive this one."},
	SequenceFork: {"Another event already took this number in its stream.",
		"Look for a restored producer or a second one. Reconcile the aggregate, then move the position back to apply this one, or waive it."},
	SequenceGap: {"An earlier event of the stream has not arrived.",
		"Check the producer's relay, or republish the missing event: the rest then follows. If it is gone for good, move the position."},
	Expired: {"It is older than the receipts, so it may have been applied before.",
		"Check whether its effect exists. Waive it if so, and replay it if not."},
	UnhandledType: {"The consumer has no handler for this type.",
		"Deploy a consumer that handles or ignores the type. It is then released by itself."},
	UnsupportedVersion: {"The consumer has no handler or upcaster for this version.",
		"Deploy a consumer that handles or upcasts the version. It is then released by itself. If the version is mislabelled, repair it."},
	PermanentFailure: {"The handler said that retries are useless.",
		"Read the error and fix its cause, then replay. Waive it if it should never apply."},
	AttemptsExhausted: {"It failed as often as the retry policy allows.",
		"Read the errors and fix the code or the dependency, then replay."},
	Crashed: {"The process kept ending while it handled this event.",
		"Look in the logs for a fatal error or lack of memory. Deploy a fix first: a replay can end the process again."},
	PublishRejected: {"The broker or the codec refuses this event.",
		"Read the error. If the event is too large, raise the broker's limit and replay. Otherwise, as for an illegal topic name, fix the producer and waive it."},
	Behind: {"It waits for an earlier event of its stream.",
		"Deal with the first letter of the stream. This one then follows by itself."},
	Paused: {"Its consumer or tenant is paused.",
		"Resume the consumer or the tenant."},
	Queued: {"It is next in line at a busy consumer.",
		"Nothing, unless it stays. Then check that the consumer is running."},
	Running: {"It is being handled, or was when its process died.",
		"Nothing, unless it stays. Then check that the consumer is running."},
	HandlerFailed: {"The handler failed, and has attempts left.",
		"It is retried by itself. Read the error, and replay to retry at once."},
	TransientFailure: {"It keeps meeting deadlocks, lock timeouts or other passing errors.",
		"It is retried without limit. If it stays, read the error and look for lock contention."},
	Outage: {"Nearly all events like it are failing, so its retries are slower and spend no attempts.",
		"Restore what the handler depends on. The consumer goes on retrying, and catches up by itself."},
	PublishFailed: {"Its topic is missing, misspelt or unavailable.",
		"Read the error, and check the topic's spelling. Create the topic if it is missing, or fix the relay's access to it. It is retried by itself."},
	Rejected: {"The handler refused it for a business reason.",
		"Nothing: the refusal is recorded and the stream went on."},
}

// Causes returns every cause, in alphabetical order.
func Causes() []Cause { return slices.Sorted(maps.Keys(guide)) }

// Meaning says in one sentence what happened.
func (c Cause) Meaning() string { return guide[c].meaning }

// Advice says in a line or two what a responder should do.
func (c Cause) Advice() string { return guide[c].advice }

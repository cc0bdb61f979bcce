// Package check judges a chaos run from the outside. It reads business tables, the broker's log and the dead letters,
// and imports nothing of Waybill's.
package check

import "time"

// Poison is what a run did to an event to make it fail.
type Poison string

// The poisons. The last four hit only the consumer that the change names as its victim.
const (
	Healthy  Poison = ""
	BadBytes Poison = "bad bytes"
	TooLarge Poison = "too large"
	Fails    Poison = "handler fails"
	Panics   Poison = "handler panics"
	Hangs    Poison = "handler hangs"
	Exits    Poison = "handler exits"
)

// Relay owns the producer's dead letters.
const Relay = "relay"

// History is all that is known of a run once it has ended.
type History struct {
	Changes []Change
	// Log is in the order of each partition.
	Log []Record
	// Effects has each consumer's, in any order.
	Effects     map[string][]Effect
	Quarantines []Quarantine
	// Open are the events that are still in a backlog, or parked and waiting for something.
	Open []Quarantine
	// Receipts is how long the run let consumers remember an event.
	Receipts time.Duration
	// LossyFailovers is when a standby was promoted that lacked commits.
	LossyFailovers []time.Time
}

// Change is a committed row of the producer's business table. It was written with one event.
type Change struct {
	EventID, Stream string
	// Version is the business's own count of the stream's changes, or 0 for one that has no order.
	Version, Amount int64
	Poison          Poison
	Victim          string
	// Mendable means that the operator cures the handler and replays the event. Other poison is waived.
	Mendable bool
	// At is when the change's transaction began.
	At time.Time
}

// Record is a message in the broker's log. One that is no event has its body as its EventID, and no stream.
type Record struct {
	EventID, Stream string
	Sequence        int64
	Marker          bool
	Partition       int32
	Offset          int64
}

// Effect is a committed run of a handler.
type Effect struct {
	EventID, Stream string
	Version, Amount int64
	// Turn is the order in which the stream's effects committed.
	Turn int64
}

// Quarantine is an event becoming a dead letter, whatever became of it later.
type Quarantine struct {
	Owner, EventID, Cause string
	At                    time.Time
}

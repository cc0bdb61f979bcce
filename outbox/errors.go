package outbox

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/schema"
)

// The database raises these errors, so after one of them the transaction can
// only roll back: the business change cannot commit without its event.
var (
	// ErrDuplicateEvent means that this same event is stored: an earlier
	// transaction committed one with its ID, stream, type and version. The data
	// is not compared. After a commit that got no answer, it says that the
	// commit succeeded. An ID is unique within its tenant and source, for as
	// long as its event is retained.
	ErrDuplicateEvent = errors.New("this event is already in the outbox")
	// ErrEventIDTaken means that the event is not stored, and cannot be. In its
	// tenant and source the ID belongs to an event of another stream, type or
	// version, or to an earlier event of the same transaction.
	ErrEventIDTaken = errors.New("another event has this ID")
	// ErrStreamClosed means that an earlier event closed the stream.
	ErrStreamClosed = errors.New("the stream is closed")
	// ErrContended means that the transaction lost a deadlock or could not be
	// serialized. Nothing was stored, and it is safe to run it again.
	ErrContended = errors.New("the transaction met another one: run it again")
	// ErrSequenceBehind means that the tables were copied or truncated without
	// their position sequence, so the relay would never see a new event.
	ErrSequenceBehind = errors.New("the outbox's position sequence is behind: call outbox.Migrate, or run `waybill migrate`")
)

// ErrNotMigrated means that the tables are missing, or that this build cannot
// use them. The error that wraps it names the cure.
var ErrNotMigrated = schema.ErrMismatch

// SequenceError means that an event would not get its expected sequence. Like
// [ErrDuplicateEvent], it leaves the transaction able only to roll back.
type SequenceError struct {
	Stream   envelope.Stream `json:"stream"`
	Expected int64           `json:"expected"`
	// Next is the number that the event would have got.
	Next int64 `json:"next"`
}

func (e *SequenceError) Error() string {
	return fmt.Sprintf("the event expects sequence %d in %s, but the next is %d", e.Expected, e.Stream, e.Next)
}

// The SQLSTATEs that the outbox's own SQL raises.
const (
	codeDuplicate      = "WB001"
	codeClosed         = "WB002"
	codeWrongSequence  = "WB003"
	codeSequenceBehind = "WB004"
	codeIDTaken        = "WB005"
)

// serverError is what the errors of pgx and lib/pq have in common.
type serverError interface {
	error
	SQLState() string
}

// Explain adds this package's error to a database error that an append caused,
// and returns any other error as it is.
//
// Appends call it themselves, and so does closing a batch. It is for a batch
// whose results are read one by one, or that failed before any statement ran,
// as one does when the tables are missing.
func Explain(err error) error {
	raised, ok := errors.AsType[serverError](err)
	if !ok {
		return err
	}
	meaning := meaningOf(raised.SQLState(), raised.Error())
	if meaning == nil || strings.Contains(err.Error(), meaning.Error()) {
		return err
	}
	return fmt.Errorf("%w: %w", meaning, err)
}

// meaningOf goes by the names in a message, which are the same in every
// language, because lib/pq and pgx share no way to ask for a constraint.
func meaningOf(code, message string) error {
	violates := func(constraint string) bool { return code == "23505" && strings.Contains(message, constraint) }
	switch {
	case code == codeDuplicate:
		return ErrDuplicateEvent
	case code == codeIDTaken, violates("events_event_id_key"):
		return ErrEventIDTaken
	case code == codeClosed:
		return ErrStreamClosed
	case code == codeSequenceBehind, violates("events_position_key"):
		return ErrSequenceBehind
	case code == "40P01", code == "40001":
		return ErrContended
	case code == "42P01" && strings.Contains(message, ".streams"), code == "42883" && strings.Contains(message, ".refuse_ids"):
		return fmt.Errorf("%w: the outbox's tables are missing or out of date: call outbox.Migrate, or run `waybill migrate`", ErrNotMigrated)
	case code == codeWrongSequence:
		var wrong SequenceError
		_, details, _ := strings.Cut(message, "wrong expected sequence: ")
		if json.NewDecoder(strings.NewReader(details)).Decode(&wrong) == nil {
			return &wrong
		}
	}
	return nil
}

package work

import (
	"errors"
	"strings"
	"time"

	"github.com/parcelflow/waybill/internal/pg"
)

// Class is what a handler's error says about the next try.
type Class string

// The names are what a failed span reports.
const (
	Unknown     Class = "unknown"
	Transient   Class = "transient"
	Permanent   Class = "permanent"
	Rejection   Class = "rejected"
	Undecodable Class = "malformed"
)

type classedError struct {
	error
	class Class
	delay time.Duration
}

func (e *classedError) Unwrap() error { return e.error }

// Mark gives an error its class, and the wait that its handler asks for. It returns nil for nil.
func Mark(err error, class Class, delay time.Duration) error {
	if err == nil {
		return nil
	}
	return &classedError{error: err, class: class, delay: delay}
}

// ClassOf returns what [Mark] was given, or what the error's SQLSTATE implies.
func ClassOf(err error) (Class, time.Duration) {
	if marked, ok := errors.AsType[*classedError](err); ok {
		return marked.class, marked.delay
	}
	if IsConflict(err) || isDatabaseDown(err) {
		return Transient, 0
	}
	return Unknown, 0
}

// IsConflict is a serialization failure, a deadlock, or a lock wait that ran out.
func IsConflict(err error) bool {
	code := pg.Code(err)
	return code == "40001" || code == "40P01" || code == "55P03"
}

// isDatabaseDown is a lost connection, a server out of resources or shutting
// down, or a read-only one. A protocol violation is bad input, and a statement
// that passes a configured limit, such as temp_file_limit, would do so again.
func isDatabaseDown(err error) bool {
	code := pg.Code(err)
	return strings.HasPrefix(code, "08") && code != "08P01" || strings.HasPrefix(code, "53") && code != "53400" ||
		strings.HasPrefix(code, "57P") || pg.IsReadOnly(err)
}

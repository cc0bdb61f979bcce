package deadletter_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const alice, bob, operator = lettertest.Alice, lettertest.Bob, lettertest.Operator

type order = lettertest.Order

func by(actor string) deadletter.Decision {
	return deadletter.Decision{Actor: actor, Reason: "reason of " + actor}
}

// must is for a call that has to work: must(call())(t).
func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		return value
	}
}

func errorOf[T any](_ T, err error) error { return err }

func await(t *testing.T, s *lettertest.Service, ticket deadletter.Ticket) deadletter.AuditEntry {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), pgtest.Patience)
	defer cancel()
	return must(s.Registry.Await(ctx, operator, ticket))(t)
}

func evidence(t *testing.T, s *lettertest.Service, id string) deadletter.Evidence {
	t.Helper()
	return must(s.Registry.Evidence(t.Context(), operator, id))(t)
}

func eventIDs(letters []deadletter.Letter) (ids []string) {
	for _, letter := range letters {
		ids = append(ids, letter.EventID)
	}
	return ids
}

func story(entries []deadletter.AuditEntry) (lines []string) {
	for _, e := range entries {
		lines = append(lines, e.Actor+" "+string(e.Action)+" "+e.Outcome)
	}
	return lines
}

package outbox_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func unsequenced(d envelope.Draft) envelope.Draft {
	d.Unsequenced = true
	return d
}

func TestTenantsAndSourcesShareNoEventIDs(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	const id = "order-1001-placed"
	f.append(draft(noted, "tn-a", "1001", id))
	f.append(draft(noted, "tn-b", "1001", id), draft(noted, "tn-c", "1001", id))
	var err error
	f.writer, err = outbox.NewWriter(outbox.WriterConfig{Source: "depot", Schema: f.schema})
	require.NoError(t, err)
	f.append(draft(noted, "tn-a", "1001", id))
	f.drain()

	messageIDs := map[string]bool{}
	for _, message := range f.bus.Messages("orders") {
		messageIDs[message.ID] = true
	}
	assert.Len(t, messageIDs, 4, "a broker that drops repeated message IDs must keep them all")

	found, err := f.admin.Publication(ctx, "tn-b", "tn-b", id)
	require.NoError(t, err)
	assert.Equal(t, "tn-b", found.Event.TenantID)
	for tenant, want := range map[string]int{"tn-a": 2, "": 4} {
		var ambiguous *outbox.AmbiguousIDError
		_, err = f.admin.Publication(ctx, "ops", tenant, id)
		require.ErrorAs(t, err, &ambiguous)
		assert.Len(t, ambiguous.Matches, want)
	}

	early := draft(noted, "tn-d", "1001", id)
	early.ExpectedSequence = 7
	var wrong *outbox.SequenceError
	_, err = f.try(early)
	assert.ErrorAs(t, err, &wrong, "another tenant's ID is not why it fails")
}

func TestOnlyTheSameEventIsADuplicate(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "id"), note("a", "other"))
	otherData := noted.New(envelope.Key{Tenant: "tn-a", Aggregate: "a"}, "encrypted anew")
	otherData.EventID = "id"
	early := note("b", "id")
	early.ExpectedSequence = 7

	for way, store := range f.ways() {
		for name, drafts := range map[string][]envelope.Draft{
			"alone": {note("a", "id")}, "other data": {otherData}, "beside a generated ID": {note("a", ""), note("a", "id")},
		} {
			assert.ErrorIs(t, store(drafts...), outbox.ErrDuplicateEvent, "%s: %s", way, name)
		}
		for name, drafts := range map[string][]envelope.Draft{
			"aggregate":              {note("b", "id")},
			"topic":                  {draft(envelope.Define[string]("bills", "Noted", 1), "tn-a", "a", "id")},
			"type":                   {draft(envelope.Define[string]("orders", "Struck", 1), "tn-a", "a", "id")},
			"version":                {draft(envelope.Define[string]("orders", "Noted", 2), "tn-a", "a", "id")},
			"with a wrong sequence":  {early},
			"after a true duplicate": {note("a", "other"), note("b", "id")},
		} {
			err := store(drafts...)
			assert.ErrorIs(t, err, outbox.ErrEventIDTaken, "%s: %s", way, name)
			assert.NotErrorIs(t, err, outbox.ErrDuplicateEvent, "%s: %s", way, name)
			assert.ErrorContains(t, err, "event id is stored as Noted v1 of orders/a")
		}
	}
	assert.Equal(t, 2, f.count(`waybill.events`))
}

func TestRepeatWithinATransactionIsNotToldThatItCommitted(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	for _, inSavepoint := range []bool{false, true} {
		tx := f.begin(note("z", ""))
		first := func(tx pgx.Tx) error {
			_, err := f.writer.Append(ctx, tx, note("a", "id"))
			return err
		}
		if inSavepoint {
			require.NoError(t, pgx.BeginFunc(ctx, tx, first))
		} else {
			require.NoError(t, first(tx))
		}
		assert.ErrorIs(t, first(tx), outbox.ErrEventIDTaken)
		assert.ErrorIs(t, tx.Commit(ctx), pgx.ErrTxCommitRollback)
	}
	assert.Zero(t, f.count(`waybill.events`))
}

func TestRaceForAnIDIsJudgedByWhatTheWinnerCommits(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	for i, race := range []struct {
		aggregate string
		commits   bool
		want      error
	}{{"a", true, outbox.ErrDuplicateEvent}, {"b", true, outbox.ErrEventIDTaken}, {"a", false, nil}} {
		id := fmt.Sprint("id", i)
		// The loser starts first, so the winner's row is as recent as one of its own.
		loser := f.begin(note("loser", ""))
		winner := f.begin(unsequenced(note("a", id)))
		pid, result := pgtest.Value[int](t, winner, `SELECT pg_backend_pid()`), make(chan error, 1)
		go func() {
			_, err := f.writer.Append(ctx, loser, unsequenced(note(race.aggregate, id)))
			result <- errors.Join(err, loser.Commit(ctx))
		}()
		pgtest.Eventually(t, func() bool { return f.count(`pg_stat_activity WHERE $1::int4 = ANY (pg_blocking_pids(pid))`, pid) == 1 })
		if race.commits {
			require.NoError(t, winner.Commit(ctx))
		} else {
			require.NoError(t, winner.Rollback(ctx))
		}
		assert.ErrorIs(t, await(t, result), race.want, i)
		assert.Equal(t, 1, f.count(`waybill.events WHERE event_id = $1::text`, id))
	}
}

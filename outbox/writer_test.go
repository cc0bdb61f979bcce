package outbox_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func sequences(events []envelope.Event) (numbers []int64) {
	for _, event := range events {
		numbers = append(numbers, event.AggregateSequence)
	}
	return numbers
}

func TestA1_RollbackOrFailedAppendLeavesNeitherOrderNorEvent(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.exec(`CREATE TABLE waybill.orders (id text)`)
	f.append(draft(noted, "tn-b", "ord-901", "evt-901"))

	tx := f.begin(note("ord-701", "evt-701"))
	pgtest.Exec(t, tx, f.sql(`INSERT INTO waybill.orders VALUES ('ord-701')`))
	require.NoError(t, tx.Rollback(ctx))

	tx = f.begin()
	pgtest.Exec(t, tx, f.sql(`INSERT INTO waybill.orders VALUES ('ord-701')`))
	_, err := f.writer.Append(ctx, tx, draft(noted, "tn-b", "ord-901", "evt-901"))
	require.ErrorIs(t, err, outbox.ErrDuplicateEvent)
	require.ErrorIs(t, tx.Commit(ctx), pgx.ErrTxCommitRollback, "a caller who ignores the error still cannot commit")

	f.drain()
	assert.Zero(t, f.count(`waybill.orders`))
	assert.Equal(t, "evt-901", f.published())
	assert.Equal(t, 1, f.count(`waybill.streams`))
}

func TestA10_ConditionalUpdateThatMatchesNothingMakesNoEvent(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.exec(`CREATE TABLE waybill.orders AS SELECT 'accepted' AS state`)
	var cancels errgroup.Group
	for i := range 4 {
		cancels.Go(func() error {
			return pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error {
				tag, err := tx.Exec(ctx, f.sql(`UPDATE waybill.orders SET state = 'cancelled' WHERE state = 'accepted'`))
				if err == nil && tag.RowsAffected() == 1 {
					_, err = f.writer.Append(ctx, tx, note("ord-701", fmt.Sprint("cancel-", i)))
				}
				return err
			})
		})
	}
	require.NoError(t, cancels.Wait())
	f.append(draft(noted, "tn-b", "ord-901", "evt-901"))
	assert.Equal(t, []string{"tn-a", "tn-b"}, f.texts(`SELECT tenant_id FROM waybill.events ORDER BY position`))
}

func TestAppendNumbersEachStreamAndKeepsTheCallersOrder(t *testing.T) {
	f := setUp(t)
	loose := note("a", "loose")
	loose.Unsequenced = true
	assert.Equal(t, []int64{1}, sequences(f.append(note("a", "a1"))))
	assert.Equal(t, []int64{1, 2, 0, 1, 2, 3}, sequences(f.append(
		note("z", "z1"), note("a", "a2"), loose, draft(noted, "tn-b", "a", "b1"), note("z", "z2"), note("a", "a3"))))
	assert.Empty(t, f.append())
	f.drain()
	assert.Equal(t, "a1 z1 a2 loose b1 z2 a3", f.published())
}

func TestUnsequencedEventsTakeNoLockAndNoCounter(t *testing.T) {
	f := setUp(t)
	f.begin(note("a", "holds-the-lock"))
	first, second := note("a", "first"), note("a", "second")
	first.Unsequenced, second.Unsequenced = true, true
	assert.Equal(t, []int64{0, 0}, sequences(f.append(first, second)))
	assert.Zero(t, f.count(`waybill.streams`))
}

// ways appends through each entry point, and commits whatever the append said.
func (f *fixture) ways() map[string]func(...envelope.Draft) error {
	ctx := f.t.Context()
	return map[string]func(...envelope.Draft) error{
		"Append": func(drafts ...envelope.Draft) error {
			tx := f.begin()
			_, err := f.writer.Append(ctx, tx, drafts...)
			return errors.Join(err, tx.Commit(ctx))
		},
		"Queue": func(drafts ...envelope.Draft) error {
			batch := &pgx.Batch{}
			if err := f.writer.Queue(ctx, batch, drafts...); err != nil {
				return err
			}
			return f.pool.SendBatch(ctx, batch).Close()
		},
		"AppendSQL": func(drafts ...envelope.Draft) error {
			db := stdlib.OpenDBFromPool(f.pool)
			defer db.Close()
			tx, err := db.BeginTx(ctx, nil)
			require.NoError(f.t, err)
			_, err = f.writer.AppendSQL(ctx, tx, drafts...)
			return errors.Join(err, tx.Commit())
		},
	}
}

func TestRefusalsAreTypedAndStoreNothing(t *testing.T) {
	f := setUp(t)
	first, last := note("a", "a1"), note("closed", "last")
	first.ExpectedSequence, last.ClosesStream = 1, true
	f.append(first, last)
	early := note(`a`, "early")
	early.ExpectedSequence = 5

	for name, store := range f.ways() {
		for _, before := range [][]envelope.Draft{nil, {note("b", "bystander")}} {
			try := func(d envelope.Draft) error { return store(append(before, d)...) }
			assert.ErrorIs(t, try(note("other", "a1")), outbox.ErrEventIDTaken, name)
			assert.ErrorIs(t, try(first), outbox.ErrDuplicateEvent, "%s: a repeat, though its sequence is taken too", name)
			assert.ErrorIs(t, try(last), outbox.ErrDuplicateEvent, "%s: a repeat, though it closed the stream", name)
			assert.ErrorIs(t, try(note("closed", "late")), outbox.ErrStreamClosed, name)
			var wrong *outbox.SequenceError
			require.ErrorAs(t, try(early), &wrong, name)
			assert.Equal(t, outbox.SequenceError{
				Stream: envelope.Stream{Source: "shop", Topic: "orders", Tenant: "tn-a", Aggregate: "a"}, Expected: 5, Next: 2,
			}, *wrong)
		}
		assert.ErrorIs(t, store(note("c", "twice"), note("c", "twice")), outbox.ErrEventIDTaken, name)
		closing := envelope.CloseStream("orders", envelope.Key{Tenant: "tn-a", Aggregate: "a"})
		assert.ErrorIs(t, store(closing, note("a", "after")), outbox.ErrStreamClosed, name)
	}
	assert.Equal(t, 2, f.count(`waybill.events`))
	assert.Equal(t, []string{"a 1 f", "closed 1 t"}, f.texts(`SELECT concat_ws(' ', aggregate_id, last_sequence, closed) FROM waybill.streams ORDER BY 1`))
}

func TestRefusedQueueUndoesItsBatch(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.exec(`CREATE TABLE waybill.orders (id text)`)
	place := func() error {
		batch := &pgx.Batch{}
		batch.Queue(f.sql(`INSERT INTO waybill.orders VALUES ('ord-701')`))
		require.NoError(t, f.writer.Queue(ctx, batch, note("ord-701", "evt-701")))
		return f.pool.SendBatch(ctx, batch).Close()
	}
	require.NoError(t, place())
	require.ErrorIs(t, place(), outbox.ErrDuplicateEvent)
	assert.Equal(t, 1, f.count(`waybill.orders`))
}

func TestF5_SavepointRollbackLeavesNoGap(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	tx := f.begin()
	savepoint, err := tx.Begin(ctx)
	require.NoError(t, err)
	_, err = f.writer.Append(ctx, savepoint, note("a", "undone"))
	require.NoError(t, errors.Join(err, savepoint.Rollback(ctx)))
	_, err = f.writer.Append(ctx, tx, note("a", "kept"))
	require.NoError(t, errors.Join(err, tx.Commit(ctx)))
	f.drain()
	assert.Equal(t, "kept", f.published())
	f.requireInOrder("orders")
}

func TestF9_OppositeLockOrderGivesAnErrorThatIsSafeToRetry(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	work := [][]envelope.Draft{{note("x", "x1"), note("y", "y1")}, {note("y", "y2"), note("x", "x2")}}
	txs, results := []pgx.Tx{f.begin(work[0][0]), f.begin(work[1][0])}, make([]error, 2)
	var both sync.WaitGroup
	for i, tx := range txs {
		both.Go(func() {
			_, err := f.writer.Append(ctx, tx, work[i][1])
			results[i] = errors.Join(err, tx.Commit(ctx))
		})
	}
	both.Wait()
	loser := slices.IndexFunc(results, func(err error) bool { return err != nil })
	require.ErrorIs(t, results[loser], outbox.ErrContended)
	require.NoError(t, results[1-loser])
	f.append(work[loser]...)
	f.drain()
	f.requireInOrder("orders")
}

func TestOneCallLocksStreamsInOneOrder(t *testing.T) {
	f := setUp(t)
	var writers errgroup.Group
	for w := range 4 {
		writers.Go(func() (err error) {
			for i := 0; i < 10 && err == nil; i++ {
				drafts := make([]envelope.Draft, 50)
				for j, stream := range rand.New(rand.NewPCG(uint64(w), uint64(i))).Perm(len(drafts)) {
					drafts[j] = note(fmt.Sprint(stream), "")
				}
				_, err = f.try(drafts...)
			}
			return err
		})
	}
	require.NoError(t, writers.Wait())
	assert.Equal(t, 50, f.count(`waybill.streams WHERE last_sequence = 40`))
}

func TestPositionIsDrawnOnlyOnceTheStreamIsLocked(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	for round, waiting := range [][]envelope.Draft{{note("a", "")}, {note("a", ""), note("a", "")}} {
		holder := f.begin(note("a", ""))
		pid := pgtest.Value[int](t, holder, `SELECT pg_backend_pid()`)
		var waiter errgroup.Group
		waiter.Go(func() error { _, err := f.try(waiting...); return err })
		pgtest.Eventually(t, func() bool { return f.count(`pg_stat_activity WHERE $1::int4 = ANY (pg_blocking_pids(pid))`, pid) == 1 })
		_, err := f.writer.Append(ctx, holder, note("a", ""))
		require.NoError(t, errors.Join(err, holder.Commit(ctx), waiter.Wait()), round)
	}
	assert.Equal(t, 7, f.count(`waybill.events WHERE position = sequence`))
}

func TestF10_TwoSourcesAreTwoStreams(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "shop-1"))
	var err error
	f.writer, err = outbox.NewWriter(outbox.WriterConfig{Source: "urn:depot", Schema: f.schema, DefaultTenant: "tn-a"})
	require.NoError(t, err)
	assert.Equal(t, []int64{1}, sequences(f.append(draft(noted, "", "a", "depot-1"))))
	assert.Len(t, collect(t, f.admin.Publications(t.Context(), "tn-a", envelope.Key{Tenant: "tn-a", Aggregate: "a"})), 2)
}

func TestF17_BadInputIsRefusedBeforeAnySQL(t *testing.T) {
	t.Parallel()
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop", MaxEventBytes: 20_000})
	require.NoError(t, err)
	drafts := []envelope.Draft{{}, draft(noted, "", "a", "id"), blob.New(envelope.Key{Tenant: "t", Aggregate: "a"}, make([]byte, 20_000))}
	for _, bad := range []string{"a\x00b", "\xff", strings.Repeat("x", 10_000)} {
		drafts = append(drafts, draft(noted, bad, "a", "id"), note(bad, "id"), note("a", bad))
	}
	for _, bad := range drafts {
		var field *envelope.FieldError
		_, err := writer.Append(t.Context(), nil, note("a", "good"), bad)
		assert.ErrorAs(t, err, &field)
		batch := &pgx.Batch{}
		assert.ErrorAs(t, writer.Queue(t.Context(), batch, bad), &field)
		assert.Zero(t, batch.Len())
	}
}

func TestF32_RetryAfterALostCommitReplyIsToldSo(t *testing.T) {
	proxy := pgtest.NewProxy(t)
	f := setUp(t, proxy.Route)
	proxy.DropNextCommitReply()
	_, err := f.try(note("a", "a1"))
	require.Error(t, err)
	_, err = f.try(note("a", "a1"))
	require.ErrorIs(t, err, outbox.ErrDuplicateEvent)
	assert.Equal(t, []int64{2}, sequences(f.append(note("a", "a2"))))
}

func TestF41_AppendsToSeparateStreamsShareNoLock(t *testing.T) {
	f := setUp(t)
	// PostgreSQL refuses to prepare a transaction that has notified.
	tx := f.begin(note("a", "a1"))
	f.append(note("b", "b1"))
	pgtest.Exec(t, tx, `PREPARE TRANSACTION '`+f.schema+`'`)
	f.exec(`COMMIT PREPARED '` + f.schema + `'`)
	assert.Equal(t, 2, f.count(`waybill.events`))
}

func TestAppendMakesItsCommitSynchronous(t *testing.T) {
	f := setUp(t)
	for before, after := range map[string]string{"off": "on", "remote_apply": "remote_apply"} {
		tx := f.begin()
		pgtest.Exec(t, tx, `SET LOCAL synchronous_commit = `+before)
		_, err := f.writer.Append(t.Context(), tx, note(before, before))
		require.NoError(t, err)
		assert.Equal(t, after, pgtest.Value[string](t, tx, `SHOW synchronous_commit`))
	}
}

func TestF59_TimesAreOneUTCValueInMicroseconds(t *testing.T) {
	f := setUp(t)
	d := note("a", "a1")
	d.OccurredAt = time.Date(2026, 3, 1, 0, 30, 0, 123456789, time.FixedZone("", 5*3600+1800))
	stored := f.append(d)[0]
	f.drain()
	assert.Equal(t, time.Date(2026, 2, 28, 19, 0, 0, 123456000, time.UTC), stored.OccurredAt)
	assert.Equal(t, pgtest.Value[time.Time](t, f.pool, f.sql(`SELECT appended_at FROM waybill.events`)).UTC(), stored.AppendedAt)
	assert.Equal(t, []envelope.Event{stored}, f.events("orders"))
}

func TestConstructorsNameWhatIsWrong(t *testing.T) {
	t.Parallel()
	for want, config := range map[string]outbox.WriterConfig{
		"must name the service":      {},
		`"order service" must be a`:  {Source: "order service"},
		`"100%" must be a`:           {Source: "100%"},
		"WriterConfig.DefaultTenant": {Source: "shop", DefaultTenant: "*"},
		"WriterConfig.MaxEventBytes": {Source: "shop", MaxEventBytes: -1},
		"schema name":                {Source: "shop", Schema: "a\x00"},
	} {
		_, err := outbox.NewWriter(config)
		assert.ErrorContains(t, err, want)
	}
	pool, year := pgtest.Pool(t), 365*24*time.Hour
	for want, config := range map[string]outbox.RelayConfig{
		"RelayConfig.PollInterval":       {PollInterval: -1},
		"RelayConfig.LeaseDuration":      {LeaseDuration: 10},
		"must outlive the replay window": {ReplayWindow: year},
	} {
		_, err := outbox.NewRelay(pool, membus.New(), config)
		assert.ErrorContains(t, err, want)
	}
	_, err := outbox.NewRelay(pool, membus.New(), outbox.RelayConfig{ReplayWindow: year, ConsumerReceipts: 2 * year})
	assert.NoError(t, err)
	_, err = outbox.NewRelay(pool, nil, outbox.RelayConfig{})
	assert.ErrorContains(t, err, "publisher is nil")
	_, err = outbox.NewRelay(nil, membus.New(), outbox.RelayConfig{})
	assert.ErrorContains(t, err, "pool is nil")
}

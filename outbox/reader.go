package outbox

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	minPollInterval  = time.Millisecond
	holeCheckPeriod  = time.Second
	firstReadRows    = 256
	smallestReadRows = 16
)

// reader follows the log. It runs ahead of the checkpoint, and alone decides
// when a hole is retired.
type reader struct {
	db     *database
	server string
	unread spans
	// topics is nil to read all.
	topics []string
	// trails is set for a relay with no broker, which reads only what every consumer has.
	trails bool
	// maxRows is set by the publishing side, to what the broker takes in good time.
	maxRows atomic.Int64

	// Every transaction that drew a position below settled has ended.
	settled int64
	// Once all of holders have ended, the same is true of watched.
	watched   int64
	holders   []string
	checkedAt time.Time
}

// reading is the result of one read.
type reading struct {
	records []*record
	// rest is what is pending once the records are dealt with.
	rest spans
	// moved is whether it found a record or retired a hole.
	moved bool
}

// next reads all holes and the tail in one snapshot. Reading holes less often
// would let a stream's later event pass an earlier one.
func (r *reader) next(ctx context.Context) (reading, error) {
	if r.unread.holes() > 0 && time.Since(r.checkedAt) >= holeCheckPeriod {
		if err := r.watchHolders(ctx); err != nil {
			return reading{}, err
		}
	}
	wanted, subscribed := r.unread, []string(nil)
	if r.trails {
		lacked, topics, err := r.db.trail(ctx)
		if err != nil {
			return reading{}, err
		}
		wanted, subscribed = wanted.without(lacked), topics
	}
	records, err := r.db.readTopics(ctx, wanted, r.topics, int(r.maxRows.Load()), r.server)
	if err != nil {
		return reading{}, err
	}
	markDelivered(records, subscribed)
	final := r.settled
	if len(records) > 0 {
		if err := r.awaitStandby(ctx); err != nil {
			return reading{}, err
		}
		// It may have stopped at a limit, so it says nothing beyond its last row.
		final = min(final, records[len(records)-1].position)
	}
	moved := len(records) > 0 || len(wanted) > 0 && final > wanted[0].from
	if moved {
		r.unread = r.unread.without(spansOf(positionsOf(records))).without(wanted.before(final))
	}
	return reading{records: records, rest: r.unread, moved: moved}, nil
}

// appenders is the FROM and WHERE of the transactions that may have drawn a
// position. Each holds this lock until its rows are visible or gone.
const appenders = `pg_locks AS l
	WHERE l.locktype = 'relation' AND l.mode = 'RowExclusiveLock' AND l.relation = 'waybill.events'::regclass
		AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())`

// watchHolders is a transaction of its own, so the next read's snapshot is
// taken after the holders that it no longer finds have ended.
func (r *reader) watchHolders(ctx context.Context) error {
	var holders []string
	// Transactions, not processes: behind a pooler a process never rests.
	err := r.db.poll(ctx, func(rows pgx.Rows) (err error) {
		holders, err = pgx.CollectExactlyOneRow(rows, pgx.RowTo[[]string])
		return err
	}, `SELECT ARRAY(SELECT l.virtualtransaction FROM `+appenders+`) FROM waybill.require_server($1::text)`, r.server)
	if err != nil {
		return err
	}
	r.checkedAt = time.Now()
	if slices.ContainsFunc(r.holders, func(old string) bool { return slices.Contains(holders, old) }) {
		return nil
	}
	r.settled, r.watched, r.holders = max(r.settled, r.watched), r.unread.frontier(), holders
	if len(holders) == 0 {
		r.settled = max(r.settled, r.watched)
	}
	return nil
}

// follow sends readings until ctx ends. The channel has no buffer, so one read
// overlaps one publish.
func (r *reader) follow(ctx context.Context, readings chan<- reading, wake <-chan struct{}, maxInterval time.Duration) error {
	lastEvent := time.Now()
	for {
		began, limit := time.Now(), r.maxRows.Load()
		read, err := r.next(ctx)
		if err != nil {
			return err
		}
		cost, behind := time.Since(began), read.full(limit)
		if len(read.records) > 0 {
			lastEvent = time.Now()
		}
		if read.moved {
			select {
			case readings <- read:
			case <-ctx.Done():
				return nil
			}
		}
		if behind {
			continue
		}
		// Many holes make a read costly: then rest as long as it took, even if woken.
		if r.unread.holes() > maxReadRows {
			pause(ctx, cost, nil)
		}
		if r.trails { // the consumers' bookmarks move no faster
			pause(ctx, checkpointPeriod, nil)
		}
		if !pause(ctx, pollDelay(lastEvent, maxInterval), wake) {
			return nil
		}
	}
}

// pollDelay grows with the time since the last event came.
func pollDelay(lastEvent time.Time, maxInterval time.Duration) time.Duration {
	return min(max(time.Since(lastEvent)/4, minPollInterval), maxInterval)
}

// full guesses whether more is waiting. Only pacing depends on it.
func (r reading) full(maxRows int64) bool {
	size := 0
	for _, record := range r.records {
		size += len(record.Data)
	}
	return int64(len(r.records)) >= maxRows || size >= maxReadBytes/2
}

// fit sizes later reads so that publishing one takes about as long as target.
func (r *reader) fit(rows int, took, target time.Duration) {
	limit := r.maxRows.Load()
	fitting := int64(rows) * int64(target) / int64(took+1)
	if took > target || fitting > limit {
		r.maxRows.Store(min(max(fitting, smallestReadRows), 4*limit, maxReadRows))
	}
}

// pause waits for d or a wake-up, and reports whether ctx is still alive.
func pause(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-ctx.Done():
	case <-wake:
	case <-time.After(d):
	}
	return ctx.Err() == nil
}

// signal wakes whoever pauses on a channel with a buffer of one.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

package outbox

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
	"uuid"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/escaped"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

const (
	// blockSize is how many positions share a key in the publications table.
	blockSize = 1024
	// maxUnsaved bounds memory, and what is published twice after a crash.
	maxUnsaved = 20_000

	checkpointPeriod    = 50 * time.Millisecond
	checkpointPerHole   = 200 * time.Microsecond
	maxCheckpointPeriod = 10 * time.Second
)

// acceptance is the evidence that the broker took an event.
type acceptance struct {
	position int64
	brokerID string
	at       time.Time
}

// progress is what one checkpoint adds to the last.
type progress struct {
	// pending is the new pending set, or nil if it has not changed.
	pending  spans
	accepted []acceptance
	// also adds changes to parked rows, which must commit with the checkpoint.
	also func(*batch)
}

func (p *progress) accept(r *record, at time.Time) {
	p.accepted = append(p.accepted, acceptance{r.position, r.result.BrokerMessageID, at})
}

// ledger is one relay's chain of checkpoints. Once a save has failed, whether
// it committed is unknown, so the ledger refuses all others and the relay reloads.
type ledger struct {
	db     *database
	holder pgtype.UUID
	server string
	dirty  chan struct{}

	// saving puts all of the relay's writes to parked rows in one order.
	saving sync.Mutex
	id     int64
	token  pgtype.UUID
	broken error

	mu      sync.Mutex
	pending spans
	// unsaved has a list for each note that is in no checkpoint yet.
	unsaved       [][]acceptance
	unsavedEvents int
}

func loadLedger(ctx context.Context, db *database, holder pgtype.UUID) (*ledger, error) {
	l := &ledger{db: db, holder: holder, dirty: make(chan struct{}, 1)}
	var pending multirange
	b := db.begin()
	b.add(`INSERT INTO waybill.boot DEFAULT VALUES ON CONFLICT DO NOTHING`)
	b.add(`SELECT waybill.server(), id, token, pending FROM waybill.checkpoint ORDER BY id DESC LIMIT 1`).
		QueryRow(into(&l.server, &l.id, &l.token, &pending))
	if err := b.commit(ctx); err != nil {
		return nil, fmt.Errorf("load the checkpoint: %w", err)
	}
	l.pending = spansFrom(pending)
	return l, nil
}

func (l *ledger) currentPending() spans {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.pending
}

// note keeps progress for a later checkpoint. Losing it only repeats a publish.
func (l *ledger) note(ctx context.Context, p progress) error {
	l.mu.Lock()
	l.pending, l.unsaved = p.pending, append(l.unsaved, p.accepted)
	l.unsavedEvents += len(p.accepted)
	tooMuch := l.unsavedEvents >= maxUnsaved
	l.mu.Unlock()
	if tooMuch {
		return l.save(ctx, progress{})
	}
	signal(l.dirty)
	return nil
}

// keepSaving writes what was noted until stop ends. Holes make a checkpoint
// large, so the more there are, the longer it waits.
func (l *ledger) keepSaving(stop, ctx context.Context) error {
	for {
		select {
		case <-stop.Done():
			return nil
		case <-l.dirty:
		}
		if err := l.save(ctx, progress{}); err != nil {
			return err
		}
		pause(stop, min(checkpointPeriod+time.Duration(l.currentPending().holes())*checkpointPerHole, maxCheckpointPeriod), nil)
	}
}

// save commits p and all that was noted, if that is anything.
func (l *ledger) save(ctx context.Context, p progress) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	l.mu.Lock()
	pending, unsaved, events := l.pending, slices.Clip(l.unsaved), l.unsavedEvents
	l.mu.Unlock()
	if l.broken != nil || len(unsaved) == 0 && p.also == nil {
		return l.broken
	}
	if p.pending != nil {
		pending = p.pending
	}

	b, token := l.db.begin(), parked.UUID(uuid.New())
	b.add(`
		WITH advanced AS (
			UPDATE waybill.checkpoint SET id = id + 1, token = $3::uuid, frontier = $4::int8, pending = $5::text::int8multirange
			WHERE id = $1::int8 AND token = $2::uuid AND (SELECT holder FROM waybill.lease) = $6::uuid
			RETURNING id
		)
		SELECT CASE WHEN NOT EXISTS (SELECT FROM advanced) THEN waybill.fail('WB011', 'another relay has taken over') END
		FROM waybill.require_server($7::text)`,
		l.id, l.token, token, pending.frontier(), pending.String(), l.holder, l.server)
	addEvidence(b, l.id+1, append(unsaved, p.accepted))
	if p.also != nil {
		p.also(b)
	}
	if err := b.commit(ctx); err != nil {
		err = fmt.Errorf("write a checkpoint: %w", err)
		if pg.Code(err) != parked.CodeRowChanged { // which is known to have rolled back
			l.broken = err
		}
		return err
	}

	l.id, l.token = l.id+1, token
	l.mu.Lock()
	defer l.mu.Unlock()
	l.unsaved, l.unsavedEvents = slices.Delete(l.unsaved, 0, len(unsaved)), l.unsavedEvents-events
	if p.pending != nil {
		l.pending = p.pending
	}
	return nil
}

func addEvidence(b *batch, checkpoint int64, lists [][]acceptance) {
	type row struct {
		offsets   []int16
		ages      []int32
		brokerIDs []string
	}
	const maxAge = 30 * time.Minute // fits an int4 of microseconds
	storable := escaped.ASCII
	if b.db.utf8.Load() {
		storable = escaped.Text
	}
	now, blocks := time.Now(), map[int64]*row{}
	for _, list := range lists {
		for _, a := range list {
			offset := a.position % blockSize
			r := blocks[a.position-offset]
			if r == nil {
				r = &row{}
				blocks[a.position-offset] = r
			}
			r.offsets = append(r.offsets, int16(offset))
			r.ages = append(r.ages, int32(min(now.Sub(a.at), maxAge).Microseconds()))
			r.brokerIDs = append(r.brokerIDs, storable(a.brokerID))
		}
	}
	for block, r := range blocks {
		b.add(`
			INSERT INTO waybill.publications (block, checkpoint, offsets, ages, broker_ids)
			VALUES ($1::int8, $2::int8, $3::int2[], $4::int4[], $5::text[])`,
			block, checkpoint, r.offsets, r.ages, r.brokerIDs)
	}
}

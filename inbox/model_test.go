package inbox_test

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox"
)

// modelStream is the reference: what one stream should do, with no groups,
// no receipts and no database.
type modelStream struct {
	name     string
	position int
	held     map[int]string // "held", "failed" or "waived"
	effects  []string
}

func (m *modelStream) id(sequence int) string { return fmt.Sprintf("%s#%d", m.name, sequence) }

func (m *modelStream) deliver(sequence int) {
	if sequence > m.position && m.held[sequence] == "" {
		m.held[sequence] = "held"
	}
}

func (m *modelStream) advance(broken map[string]bool) {
	for next := m.position + 1; ; next++ {
		switch state := m.held[next]; {
		case state == "" || state == "failed":
			return
		case state == "held" && broken[m.id(next)]:
			m.held[next] = "failed"
			return
		case state == "held":
			m.effects = append(m.effects, m.id(next))
		}
		delete(m.held, next)
		m.position = next
	}
}

func (m *modelStream) openNumbers() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.held)), func(n int) bool { return m.held[n] == "waived" })
}

// check also requires that a stream which has stopped shows a dead letter at its front.
func (m *modelStream) check(w *world) {
	require.Equal(w.t, m.effects, w.effects(m.name+"#"))
	require.Equal(w.t, m.position, w.position(m.name))
	rows := w.texts(`
		SELECT sequence || CASE WHEN sequence = min(sequence) OVER () THEN ' ' || cause ELSE '' END FROM $.parked
		WHERE closed_at IS NULL AND starts_with(event_id, $1::text) ORDER BY sequence`, m.name+"#")
	want := []string{}
	for i, n := range m.openNumbers() {
		switch {
		case i > 0:
			want = append(want, fmt.Sprint(n))
		case m.held[n] == "failed":
			want = append(want, fmt.Sprint(n, " PERMANENT_FAILURE"))
		default:
			want = append(want, fmt.Sprint(n, " SEQUENCE_GAP"))
		}
	}
	require.Equal(w.t, want, rows, m.name)
}

func TestConsumerFollowsTheModel(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { runModel(newWorld(t), rand.New(rand.NewPCG(seed, 1))) })
	}
}

func runModel(w *world, random *rand.Rand) {
	var streams []*modelStream
	for _, name := range []string{"tn-a/x", "tn-a/y", "tn-b/x"} {
		streams = append(streams, &modelStream{name: name, held: map[int]string{}, effects: []string{}})
	}
	broken := map[string]bool{}
	var flaked sync.Map
	var replicas []*inbox.Consumer
	for _, config := range []inbox.Config{{}, {MixTenants: true, MaxBatch: 3}} {
		config.Retry, config.OutageThreshold = never, -1
		replicas = append(replicas, w.consumer(config, func(_ context.Context, _ pgx.Tx, e orderEvent) error {
			if broken[e.EventID] {
				return inbox.Permanent(errBoom)
			}
			if _, before := flaked.LoadOrStore(e.EventID, true); !before && e.AggregateSequence%4 == 0 {
				return errBoom
			}
			return nil
		}))
	}
	onBoth := func(fn func(i int, c *inbox.Consumer) error) {
		var both sync.WaitGroup
		for i, c := range replicas {
			both.Go(func() { assert.NoError(w.t, fn(i, c)) })
		}
		both.Wait()
	}
	// An event is appended when it is first drawn.
	appended := map[string]bus.Message{}
	message := func(id string) bus.Message {
		if _, known := appended[id]; !known {
			appended[id] = msg(id, appendedAt(longAgo.Add(time.Duration(len(appended))*time.Second)))
			broken[id] = random.IntN(6) == 0
		}
		return appended[id]
	}

	for range 80 {
		m := streams[random.IntN(len(streams))]
		open := m.openNumbers()
		switch action := random.IntN(10); {
		case action < 3 && len(open) > 0:
			n := open[random.IntN(min(len(open), 2))]
			broken[m.id(n)] = broken[m.id(n)] && random.IntN(4) == 0
			w.replay(m.id(n))
			m.held[n] = "held"
		case action == 3 && len(open) > 0:
			n := open[random.IntN(len(open))]
			w.waive(m.id(n))
			m.held[n] = "waived"
		case action == 4:
			w.prune()
		default:
			var batches [2][]bus.Message
			for range 1 + random.IntN(12) {
				m := streams[random.IntN(len(streams))]
				sequence := max(1, m.position+random.IntN(8)-2)
				m.deliver(sequence)
				for range 1 + random.IntN(2) {
					replica := random.IntN(2)
					batches[replica] = append(batches[replica], message(m.id(sequence)))
				}
			}
			onBoth(func(i int, c *inbox.Consumer) error { return c.Deliver(w.ctx, batches[i]) })
		}
		for again := true; again; again = w.count(`$.parked WHERE due_at IS NOT NULL`) > 0 {
			w.exec(`UPDATE $.parked SET due_at = now() WHERE state = 'retrying'`)
			onBoth(func(_ int, c *inbox.Consumer) error { return c.Drain(w.ctx) })
		}
		for _, m := range streams {
			m.advance(broken)
			m.check(w)
		}
	}
	require.Greater(w.t, w.count(`$.effects`), 15)
}

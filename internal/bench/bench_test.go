package main

import (
	"bytes"
	"context"
	"encoding/xml"
	"errors"
	"io"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/inbox"
)

func TestMain(m *testing.M) {
	slog.SetLogLoggerLevel(slog.LevelError) // some cases fail events on purpose
	goleak.VerifyTestMain(m)
}

func TestMedian(t *testing.T) {
	t.Parallel()
	assert.Equal(t, 7.0, median([]float64{7}))
	assert.Equal(t, 3.0, median([]float64{100, 1, 3}))
	assert.Equal(t, 2.5, median([]float64{100, 1, 3, 2}))
}

func TestPayloadsHaveTheirStatedSize(t *testing.T) {
	t.Parallel()
	w := orders(1_000_000)
	for _, w.payload = range []int{50, 256, 900_000} {
		for _, n := range []int{0, 999_999} {
			body := w.event(n).json()
			assert.Len(t, body, w.payload)
			assert.Equal(t, n, numberOf(body))
		}
	}
}

// The subtests share a server, and a lab runs one trial at a time.
func TestRunner(t *testing.T) {
	t.Parallel()
	l, err := openLab(t.Context())
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, l.close()) })
	r := runner{lab: l, progress: io.Discard}

	t.Run("sides take turns, and a ratio above 1 favours Waybill", func(t *testing.T) {
		var turns string
		taking := func(name string, seconds ...int) *side {
			return &side{name: name, run: func(t *trial) {
				turns += name
				t.measure(60, func() {})
				t.elapsed, seconds = time.Duration(seconds[0])*time.Second, seconds[1:]
				t.expect("nothing", 0, 0)
			}}
		}
		fast, slow := taking("f", 1, 50, 2), taking("s", 6, 7, 1)
		results, err := r.run(t.Context(), benchCase{matches: []match{
			versus("", fast, slow, 2),
			{waybill: fast, peer: slow, target: 4, metric: perEvent},
			{waybill: slow, peer: fast, target: growthTarget, metric: perEvent, growth: true},
		}})
		require.NoError(t, err)
		assert.Equal(t, "fssffs", turns)
		assert.Equal(t, 30.0, results[0].Waybill.Median)
		assert.InDelta(t, 3, results[0].Ratio, 1e-9)
		assert.InDelta(t, 3, results[1].Ratio, 1e-9)
		assert.InDelta(t, 3, results[2].Growth, 1e-9)
		assert.Equal(t, []bool{true, false, false}, []bool{results[0].met(), results[1].met(), results[2].met()})
	})

	w := orders(40)
	forgetful := handOutbox
	forgetful.open = orderAlone.open
	repeating := handConsumer
	repeating.open = func(t *trial, pool *pgxpool.Pool, topic string, h handler, from bus.Subscriber) service {
		inbox := newHandInbox(t, pool, h)
		return func(ctx context.Context) error {
			return from.Subscribe(ctx, bus.Subscription{Group: consumerName, Topics: []string{topic}}, func(ctx context.Context, messages []bus.Message) error {
				_, err := pool.Exec(ctx, h.statement, 0, "ord-0", 1)
				return errors.Join(err, inbox.receiveAll(ctx, messages))
			})
		}
	}
	for complaint, cheat := range map[string]*side{
		"stored events: got 0, want 40": appending(forgetful, w, 1),
		"effects: got 41, want 40":      consuming(repeating, w, insertsRow),
		"events that arrived: got 1, want 40": {run: func(t *trial) {
			to := newSink(w)
			t.measure(w.events, func() {
				for range w.events {
					to.take(0)
				}
			})
			to.verify(t)
		}},
		"did not measure its work and then check it": {run: func(t *trial) { t.measure(1, func() {}) }},
	} {
		t.Run("a side is caught: "+complaint, func(t *testing.T) {
			_, err := r.run(t.Context(), benchCase{matches: []match{versus("", cheat, nil, 1)}})
			assert.ErrorContains(t, err, complaint)
		})
	}

	t.Run("each side of the consume cases does all its work", func(t *testing.T) {
		once := runner{lab: l, rounds: 1, progress: io.Discard}
		for _, c := range consumeCases(sizing{scale: 0.01}) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute) // a run alone waits far longer for lost work
			results, err := once.run(ctx, c)
			cancel()
			require.NoError(t, err)
			require.Len(t, results, len(c.matches))
			for _, res := range results {
				assert.Positive(t, res.Ratio, res.title())
			}
		}
	})

	t.Run("a wait runs from an event's commit to that of its effect", func(t *testing.T) {
		const handlerTime = 50 * time.Millisecond
		slow := inMemory.side("", func(s *scene) {
			s.start(func(c *inbox.Consumer) {
				inbox.Handle(c, definedOn(s.topic), func(ctx context.Context, tx pgx.Tx, e delivery) error {
					defer time.Sleep(handlerTime)
					return insertsRow.onTx(ctx, tx, e)
				})
			})
			s.t.observed = s.watch(liveRate, func() {
				s.t.until(func() bool { return s.t.count(s.consuming, bystanderEffects) > 0 })
			}).wait(1)
		})
		results, err := r.run(t.Context(), benchCase{rounds: 1, matches: []match{{waybill: slow, metric: observed("ms"), limit: 40, target: 1}}})
		require.NoError(t, err)
		assert.GreaterOrEqual(t, results[0].Waybill.Median, milliseconds(handlerTime))
		assert.False(t, results[0].met())
	})
}

func TestAnEventThatWasGivenUpOnIsAMiss(t *testing.T) {
	t.Parallel()
	r := result{
		Case: "slow-stream", Peer: theLimit, Ratio: 50, Target: 1, Unit: "ms",
		Waybill: figures{Median: 6, Late: 3}, Against: figures{Median: 300},
	}
	assert.False(t, r.met())
	assert.Contains(t, markdown([]result{r}), "| slow-stream | 6 ms | 300 ms, **missed** | gave up waiting for 3 events |")
}

func TestPercentilesOfWaits(t *testing.T) {
	t.Parallel()
	var all journeys
	for wait := 200; wait > 0; wait-- {
		all = append(all, journey{end: time.Time{}.Add(time.Duration(wait) * time.Millisecond)})
	}
	assert.Equal(t, []float64{100, 198, 200}, []float64{all.wait(50), all.wait(99), all.wait(100)})
}

func TestACallThatOverlapsItsStreamsLastIsCounted(t *testing.T) {
	t.Parallel()
	p := newProvider(orders(3).withStreams(1))
	for _, n := range []int{0, 2, 1} {
		p.call(n)
	}
	assert.Equal(t, 1, p.outOfOrder())
}

func TestFlagsNarrowACase(t *testing.T) {
	t.Parallel()
	o := options{cases: "isolation", route: "direct", variant: "locked", scale: 1}
	cases, err := choose(o)
	require.NoError(t, err)
	require.Len(t, cases, 1)
	require.Len(t, cases[0].matches, 1)
	assert.Equal(t, "locked, direct", cases[0].matches[0].variant)

	o.variant = "unlocked"
	_, err = choose(o)
	assert.ErrorContains(t, err, `no variant of isolation contains "unlocked"`)
	o.route = "nats"
	_, err = choose(o)
	assert.ErrorContains(t, err, "give kafka or direct")
}

func TestJSONBecomesTableAndChart(t *testing.T) {
	t.Parallel()
	var lines bytes.Buffer
	require.NoError(t, printJSON(&lines, []result{
		{Case: "drain", Peer: "<a> & |b", Ratio: 12.5, Target: 10, Unit: "events/s", Waybill: figures{Median: 250_000}},
		{Case: "append", Variant: "pgx", Peer: "c", Ratio: 0.8, Target: 0.9},
	}))
	assert.Contains(t, lines.String(), `"ratio":12.5,"target":10`)
	results, err := readResults(&lines)
	require.NoError(t, err)

	assert.Contains(t, markdown(results), `| drain | <a> & \|b | 0 events/s | 250,000 events/s | 12.50x | 10x |`)
	assert.Contains(t, markdown(results), "| 0.80x | 0.9x, **missed** |")
	var svg struct {
		Rects []struct {
			Class string `xml:"class,attr"`
		} `xml:"rect"`
		Texts []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal([]byte(chart(results)), &svg))
	assert.Subset(t, svg.Texts, []string{"<a> & |b", "append: pgx", "12.50x"})
	require.Len(t, svg.Rects, 3)
	assert.Equal(t, []string{"met", "missed"}, []string{svg.Rects[1].Class, svg.Rects[2].Class})

	for _, input := range []string{"", "drain: 12.50x", `{"case":"drain","target":10}`} {
		_, err := readResults(strings.NewReader(input))
		assert.ErrorIs(t, err, errNoResults)
	}
}

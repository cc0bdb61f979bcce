package check

import (
	"go/build"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var start = time.Unix(1_000_000, 0)

// sound has a stream of three healthy events, one unsequenced event, and a stream of poison.
func sound() *History {
	h := &History{
		Changes: []Change{
			{EventID: "1", Stream: "s", Version: 1}, {EventID: "2", Stream: "s", Version: 2}, {EventID: "3", Stream: "s", Version: 3},
			{EventID: "free", Stream: "s"},
			{EventID: "mended", Stream: "p", Version: 1, Poison: Exits, Victim: "a", Mendable: true},
			{EventID: "waived", Stream: "p", Version: 2, Poison: Panics, Victim: "a"},
			{EventID: "large", Stream: "p", Version: 3, Poison: TooLarge},
			{EventID: "bytes", Stream: "p", Version: 4, Poison: BadBytes},
		},
		Quarantines: []Quarantine{
			{Owner: "a", EventID: "mended", Cause: "CRASHED"}, {Owner: "a", EventID: "waived", Cause: "ATTEMPTS_EXHAUSTED"},
			{Owner: Relay, EventID: "large", Cause: "PUBLISH_REJECTED"},
			{Owner: "a", EventID: "bytes", Cause: "MALFORMED"}, {Owner: "b", EventID: "bytes", Cause: "MALFORMED"},
			{Owner: "a", EventID: "00ff", Cause: "MALFORMED"}, {Owner: "b", EventID: "00ff", Cause: "MALFORMED"},
		},
		Effects: map[string][]Effect{}, Receipts: time.Minute,
	}
	for i := range h.Changes {
		c := &h.Changes[i]
		c.At = start
		h.Log = append(h.Log, Record{EventID: c.EventID, Stream: c.Stream, Sequence: c.Version, Marker: c.EventID == "large"})
		for consumer, applies := range map[string]int{"a": 5, "b": 6} {
			if i < applies {
				h.Effects[consumer] = append(h.Effects[consumer], Effect{EventID: c.EventID, Stream: c.Stream, Version: c.Version, Turn: int64(i)})
			}
		}
	}
	h.Log = append(h.Log, Record{EventID: "00ff"})
	return h
}

func TestCheck(t *testing.T) {
	t.Parallel()
	effect := func(e Effect) func(*History) {
		return func(h *History) { e.Turn = 99; h.Effects["a"] = append(h.Effects["a"], e) }
	}
	quarantine := func(owner, id, cause string, after time.Duration) func(*History) {
		return func(h *History) {
			h.Quarantines = append(h.Quarantines, Quarantine{owner, id, cause, start.Add(after)})
		}
	}
	gapAfterFailover := func(after time.Duration) func(*History) {
		return func(h *History) {
			h.LossyFailovers = []time.Time{start}
			quarantine("a", "2", "SEQUENCE_GAP", after)(h)
		}
	}
	for name, test := range map[string]struct {
		spoil func(*History)
		want  []Kind
	}{
		"sound":                       {func(*History) {}, nil},
		"repeats in the log":          {func(h *History) { h.Log = append(h.Log, h.Log[1], h.Log[0]) }, nil},
		"unsequenced comes first":     {func(h *History) { h.Effects["a"][3].Turn = -1 }, nil},
		"a gap just after a failover": {gapAfterFailover(time.Second), nil},
		"expired, and old enough":     {quarantine("a", "1", "EXPIRED", 2*time.Minute), nil},

		"last never published": {func(h *History) { h.Log = slices.Delete(h.Log, 2, 3) }, []Kind{Unpublished}},
		"gap in the log":       {func(h *History) { h.Log = slices.Delete(h.Log, 1, 2) }, []Kind{SkippedInLog, Unpublished}},
		"swapped in the log":   {func(h *History) { h.Log[1], h.Log[2] = h.Log[2], h.Log[1] }, []Kind{SkippedInLog, SkippedInLog}},
		"two partitions":       {func(h *History) { h.Log[2].Partition = 1 }, []Kind{SkippedInLog}},
		"rolled back but sent": {func(h *History) { h.Log = append(h.Log, Record{EventID: "x", Stream: "s"}) }, []Kind{InventedRecord}},
		"healthy as a marker":  {func(h *History) { h.Log[2].Marker = true }, []Kind{AlteredRecord}},
		"renumbered":           {func(h *History) { h.Log[2].Sequence = 4 }, []Kind{AlteredRecord}},

		"last not applied":        {func(h *History) { h.Effects["a"] = slices.Delete(h.Effects["a"], 2, 3) }, []Kind{Unapplied}},
		"unsequenced not applied": {func(h *History) { h.Effects["a"] = slices.Delete(h.Effects["a"], 3, 4) }, []Kind{Unapplied}},
		"mended not applied":      {func(h *History) { h.Effects["a"] = h.Effects["a"][:4] }, []Kind{Unapplied}},
		"other consumer's poison": {func(h *History) { h.Effects["b"] = h.Effects["b"][:5] }, []Kind{Unapplied}},
		"middle not applied":      {func(h *History) { h.Effects["a"] = slices.Delete(h.Effects["a"], 1, 2) }, []Kind{SkippedByConsumer}},
		"gap at a consumer": {func(h *History) {
			h.Effects["a"] = slices.Delete(h.Effects["a"], 1, 3)
			quarantine("a", "3", "SEQUENCE_GAP", 0)(h)
		}, []Kind{WronglyDead, SkippedByConsumer, Unapplied}},
		"twice":             {effect(Effect{EventID: "3", Stream: "s", Version: 3}), []Kind{AppliedTwice}},
		"unsequenced twice": {effect(Effect{EventID: "free", Stream: "s"}), []Kind{AppliedTwice}},
		"out of order":      {func(h *History) { h.Effects["a"][1].Turn = 50 }, []Kind{OutOfOrder}},
		"no commit":         {effect(Effect{EventID: "x", Stream: "s"}), []Kind{InventedEffect}},
		"other amount":      {func(h *History) { h.Effects["b"][0].Amount++ }, []Kind{AlteredEffect}},
		"failure committed": {effect(Effect{EventID: "waived", Stream: "p", Version: 2}), []Kind{PoisonApplied}},

		"healthy quarantined":         {quarantine("a", "1", "ATTEMPTS_EXHAUSTED", 0), []Kind{WronglyDead}},
		"a gap long after a failover": {gapAfterFailover(time.Minute), []Kind{WronglyDead}},
		"expired too soon":            {quarantine("a", "1", "EXPIRED", time.Second), []Kind{WronglyDead}},
		"wrong victim":                {quarantine("b", "mended", "CRASHED", 0), []Kind{WronglyDead}},
		"wrong cause":                 {quarantine("a", "waived", "ID_CONFLICT", 0), []Kind{WronglyDead}},
		"poison dropped":              {func(h *History) { h.Quarantines = slices.Delete(h.Quarantines, 1, 3) }, []Kind{PoisonMissed, PoisonMissed}},
		"garbage dropped":             {func(h *History) { h.Quarantines = h.Quarantines[:6] }, []Kind{PoisonMissed}},
		"still parked":                {func(h *History) { h.Open = h.Quarantines[:1] }, []Kind{LeftOpen}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := sound()
			test.spoil(h)
			var got []Kind
			for _, v := range Check(h) {
				got = append(got, v.Kind)
				assert.Contains(t, h.Story(v), v.EventID)
			}
			assert.ElementsMatch(t, test.want, got)
		})
	}
}

func TestSharesNoCodeWithTheLibrary(t *testing.T) {
	t.Parallel()
	pkg, err := build.ImportDir(".", 0)
	require.NoError(t, err)
	for _, path := range pkg.Imports {
		assert.NotRegexp(t, "waybill|kafka-go", path)
	}
}

package console

import (
	"fmt"
	"slices"

	"github.com/parcelflow/waybill/deadletter"
)

// cell is one event in the picture of a stream, or a run of them.
type cell struct {
	// Kind is applied, published, backlog, missing, more, or a letter's state.
	Kind     string
	Numbers  string
	LetterID string
	Current  bool
}

func run(kind string, from, to int64) cell {
	if from == to {
		return cell{Kind: kind, Numbers: count(from)}
	}
	return cell{Kind: kind, Numbers: count(from) + "–" + count(to)}
}

// span is the numbers From to To, both included.
type span struct{ From, To int64 }

// picture draws a letter's stream, of which the events up to done have
// passed, and those in backlog are set aside.
func picture(e deadletter.Evidence, done int64, backlog []span) []cell {
	if e.Sequence == 0 {
		return nil
	}
	passed := "applied"
	if e.Owner == deadletter.RelayOwner {
		passed = "published"
	}
	var cells []cell
	next := int64(1)
	// fill draws the numbers below end that have no letter.
	fill := func(end int64, others string) {
		if last := min(done, end-1); next <= last {
			cells, next = append(cells, run(passed, next, last)), last+1
		}
		for _, s := range backlog {
			if from, to := max(s.From, next), min(s.To, end-1); from <= to {
				if next < from {
					cells = append(cells, run(others, next, from-1))
				}
				cells, next = append(cells, run("backlog", from, to)), to+1
			}
		}
		if next < end {
			cells, next = append(cells, run(others, next, end-1)), end
		}
	}
	for _, letter := range slices.Concat(e.Ahead, []deadletter.Letter{e.Letter}, e.Behind) {
		if letter.Sequence == 0 {
			continue
		}
		if letter.ID == e.ID && e.AheadCount > int64(len(e.Ahead)) {
			fill(letter.Sequence, "more")
		}
		fill(letter.Sequence, "missing")
		cells = append(cells, cell{Kind: string(letter.State), Numbers: count(letter.Sequence), LetterID: letter.ID, Current: letter.ID == e.ID})
		next = max(next, letter.Sequence+1)
	}
	fill(done+1, "")
	if more := e.BehindCount - int64(len(e.Behind)); more > 0 {
		cells = append(cells, cell{Kind: "more", Numbers: fmt.Sprint("+", count(more))})
	}
	return cells
}

package outbox

import (
	"math"
	"sort"
	"strconv"

	"github.com/jackc/pgx/v5/pgtype"
)

// endless is the upper bound of the span that has none.
const endless = math.MaxInt64

// span is the positions from one up to, and not including, another.
type span struct{ from, to int64 }

// spans is a set of positions: sorted, disjoint, and never changed in place.
// In a pending set the last span is the endless tail, and the others are holes.
type spans []span

// spansOf takes positions in ascending order.
func spansOf(positions []int64) spans {
	var s spans
	for _, position := range positions {
		if last := len(s) - 1; last >= 0 && s[last].to == position {
			s[last].to++
		} else {
			s = append(s, span{position, position + 1})
		}
	}
	return s
}

func (s spans) holes() int      { return len(s) - 1 }
func (s spans) frontier() int64 { return s[len(s)-1].from }

// from returns the part of s at or above a position.
func (s spans) from(position int64) spans { return s.without(spans{{0, position}}) }

// before returns the part of s below a position.
func (s spans) before(position int64) spans { return s.without(spans{{position, endless}}) }

func (s spans) has(position int64) bool {
	i := sort.Search(len(s), func(i int) bool { return s[i].to > position })
	return i < len(s) && s[i].from <= position
}

func (s spans) union(other spans) spans {
	all := spans{{0, endless}}
	return all.without(all.without(s).without(other))
}

func (s spans) without(other spans) spans {
	rest := make(spans, 0, len(s)+len(other))
	for _, kept := range s {
		for len(other) > 0 && other[0].from < kept.to {
			cut := other[0]
			if cut.from > kept.from {
				rest = append(rest, span{kept.from, cut.from})
			}
			kept.from = max(kept.from, cut.to)
			if cut.to > kept.to {
				break // it may reach into the next span too
			}
			other = other[1:]
		}
		if kept.from < kept.to {
			rest = append(rest, kept)
		}
	}
	return rest
}

// String returns an int8multirange as text, which every query mode can send.
func (s spans) String() string {
	text := append(make([]byte, 0, 2+24*len(s)), '{')
	for i, span := range s {
		if i > 0 {
			text = append(text, ',')
		}
		text = append(strconv.AppendInt(append(text, '['), span.from, 10), ',')
		if span.to != endless {
			text = strconv.AppendInt(text, span.to, 10)
		}
		text = append(text, ')')
	}
	return string(append(text, '}'))
}

type multirange = pgtype.Multirange[pgtype.Range[int64]]

func spansFrom(ranges multirange) spans {
	return mapped(ranges, func(r pgtype.Range[int64]) span {
		if r.UpperType == pgtype.Unbounded {
			return span{r.Lower, endless}
		}
		return span{r.Lower, r.Upper}
	})
}

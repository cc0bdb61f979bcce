package main

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// The chart brings its own background, so it reads on a page whose theme is not the system's.
const chartStyle = `
svg { --paper: #ffffff; --ink: #1f2328; --faint: #59636e; --grid: #d8dee4; --met: #2f7fd1; --missed: #d9730d }
@media (prefers-color-scheme: dark) {
  svg { --paper: #0d1117; --ink: #f0f6fc; --faint: #9198a1; --grid: #30363d; --met: #4493f8; --missed: #f0883e }
}
text { font: 13px system-ui, sans-serif; fill: #1f2328; fill: var(--ink) }
.heading { font-size: 16px; font-weight: 600 }
.faint { fill: #59636e; fill: var(--faint) }
.paper { fill: #ffffff; fill: var(--paper) }
.grid { stroke: #d8dee4; stroke: var(--grid) }
.mark { stroke: #1f2328; stroke: var(--ink); stroke-width: 2 }
.met { fill: #2f7fd1; fill: var(--met) }
.missed { fill: #d9730d; fill: var(--missed) }
`

// chart draws each ratio as a bar from 1x on a logarithmic scale, with a mark at its target.
func chart(results []result) string {
	const width, margin, peerColumn, left, right, top, row = 980, 20, 310, 500, 850, 92, 24
	const leastDrawn = 1.0 / 64  // a run that got nothing done has a ratio of 0
	lowest, highest := -1.0, 1.0 // powers of two
	for _, r := range results {
		lowest = min(lowest, math.Floor(math.Log2(min(max(r.Ratio, leastDrawn), r.Target))))
		highest = max(highest, math.Ceil(math.Log2(max(r.Ratio, r.Target))))
	}
	x := func(ratio float64) float64 {
		return left + (right-left)*(math.Log2(max(ratio, leastDrawn))-lowest)/(highest-lowest)
	}
	bottom := top + row*len(results)

	var b strings.Builder
	draw := func(format string, args ...any) { fmt.Fprintf(&b, format+"\n", args...) }
	const heading = "How many times better Waybill is than each peer"
	draw(`<svg xmlns="http://www.w3.org/2000/svg" role="img" viewBox="0 0 %d %d" width="%[1]d" height="%[2]d">`, width, bottom+margin)
	draw(`<title>%s</title><style>%s</style>`, heading, chartStyle)
	draw(`<rect class="paper" width="100%%" height="100%%" rx="6"/>`)
	draw(`<text class="heading" x="%d" y="32">%s</text>`, margin, heading)
	draw(`<text class="faint" x="%d" y="54">Ratios of medians, on a logarithmic scale. Left of 1x the peer wins. The upright mark is the target.</text>`, margin)
	for power := lowest; power <= highest; power++ {
		ratio := math.Exp2(power)
		draw(`<line class="grid" x1="%.1f" x2="%.1[1]f" y1="%d" y2="%d"/>`, x(ratio), top-4, bottom)
		draw(`<text class="faint" x="%.1f" y="%d" text-anchor="middle">%sx</text>`, x(ratio), top-10, number(ratio))
	}
	for i, r := range results {
		y := top + row*i
		_, _, outcome := r.verdict()
		if i == 0 || results[i-1].title() != r.title() {
			draw(`<text x="%d" y="%d">%s</text>`, margin, y+16, html.EscapeString(r.title()))
		}
		draw(`<text class="faint" x="%d" y="%d">%s</text>`, peerColumn, y+16, html.EscapeString(r.Peer))
		draw(`<rect class="%s" x="%.1f" y="%d" width="%.1f" height="14"/>`,
			outcome, x(min(r.Ratio, 1)), y+5, max(1, math.Abs(x(r.Ratio)-x(1))))
		draw(`<line class="mark" x1="%.1f" x2="%.1[1]f" y1="%d" y2="%d"/>`, x(r.Target), y+2, y+22)
		draw(`<text x="%d" y="%d" text-anchor="end">%s</text>`, right+58, y+16, times(r.Ratio))
		if !r.met() {
			draw(`<text class="missed" x="%d" y="%d">%s</text>`, right+66, y+16, outcome)
		}
	}
	draw(`</svg>`)
	return b.String()
}

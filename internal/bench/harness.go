package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"time"
)

// benchCase is a set of comparisons whose sides run in turns.
type benchCase struct {
	name, about string
	// rounds is how often each side runs. The default is 3.
	rounds  int
	matches []match
}

// match compares Waybill with a peer. A side that is in several matches of a case runs once a round.
type match struct {
	variant       string
	waybill, peer *side
	// limit stands in for the peer's figure when there is no peer.
	limit  float64
	target float64
	metric metric
	// growth marks a match of a job against the same job at a tenth of its size.
	growth bool
}

// side is one way to do a job. Its run must call [trial.measure] once, and then [trial.expect].
type side struct {
	name, settings string
	run            func(*trial)
}

// sample is what one run measured.
type sample struct {
	units   int
	elapsed time.Duration
	// observed is a figure that the run works out itself, such as a percentile.
	observed float64
	// late counts the events that had no effect when the run gave up on them. Any makes the comparison a miss.
	late int
	// remark tells what else the run saw.
	remark                    string
	allocs, walBytes, peakMem float64
	// These are processor seconds.
	goCPU, postgresCPU float64
}

// metric turns a sample into the figure that is compared.
type metric struct {
	unit          string
	lowerIsBetter bool
	of            func(sample) float64
}

var throughput = metric{unit: "events/s", of: func(s sample) float64 { return float64(s.units) / s.elapsed.Seconds() }}

func costPer(unit string) metric {
	return metric{"µs/" + unit, true, func(s sample) float64 { return s.elapsed.Seconds() * 1e6 / float64(s.units) }}
}

func observed(unit string) metric {
	return metric{unit, true, func(s sample) float64 { return s.observed }}
}

// ratio is above 1 when Waybill's figure is the better one.
func (m metric) ratio(waybill, peer float64) float64 {
	if m.lowerIsBetter {
		return peer / waybill
	}
	return waybill / peer
}

// versus matches Waybill's throughput against a peer's.
func versus(variant string, waybill, peer *side, target float64) match {
	return match{variant: variant, waybill: waybill, peer: peer, target: target, metric: throughput}
}

// growthTarget lets the cost per unit rise by half, for noise and caches. Quadratic work rises tenfold.
const growthTarget = 0.67

// tenfold matches a job of ten times the size against one of the size itself.
func tenfold(variant string, m metric, size int, job func(size int) *side) match {
	small, large := job(size), job(10*size)
	small.name, large.name = "size "+number(float64(size)), "size "+number(float64(10*size))
	return match{variant: variant, waybill: large, peer: small, target: growthTarget, metric: m, growth: true}
}

// sides lists each side of the case once.
func (c benchCase) sides(withPeers bool) (sides []*side) {
	for _, m := range c.matches {
		for _, s := range []*side{m.waybill, m.peer} {
			if s != nil && (withPeers || s == m.waybill) && !slices.Contains(sides, s) {
				sides = append(sides, s)
			}
		}
	}
	return sides
}

// runner runs cases.
type runner struct {
	lab *lab
	// rounds overrides the cases' own.
	rounds   int
	alone    bool
	profile  *cpuProfile
	progress io.Writer
}

func (r runner) run(ctx context.Context, c benchCase) ([]result, error) {
	sides, ours := c.sides(!r.alone), c.sides(false)
	samples := map[*side][]sample{}
	for round := range cmp.Or(r.rounds, c.rounds, 3) {
		for turn := range sides {
			s := sides[(round+turn)%len(sides)] // no side always goes first
			t := &trial{lab: r.lab}
			if slices.Contains(ours, s) {
				t.profile = r.profile
			}
			started := time.Now()
			if err := t.run(ctx, s); err != nil {
				return nil, fmt.Errorf("%s: %s (%s): %w", c.name, s.name, s.settings, err)
			}
			samples[s] = append(samples[s], t.sample)
			fmt.Fprintf(r.progress, "%s: %s: %d in %.3f s (%.1f s with set-up)\n",
				c.name, s.name, t.units, t.elapsed.Seconds(), time.Since(started).Seconds())
		}
	}

	var results []result
	for i, m := range c.matches {
		if r.alone && i > 0 && c.matches[i-1].waybill == m.waybill && m.peer != nil {
			continue
		}
		res := result{Case: c.name, Variant: m.variant, Unit: m.metric.unit, Target: m.target}
		res.Waybill = summarize(m.waybill, m.metric, samples[m.waybill])
		if m.peer == nil {
			res.Against = figures{Name: theLimit, Median: m.limit}
		} else if !r.alone {
			res.Against = summarize(m.peer, m.metric, samples[m.peer])
		}
		if res.Peer = res.Against.Name; res.Peer != "" {
			res.Ratio = m.metric.ratio(res.Waybill.Median, res.Against.Median)
			if m.growth {
				res.Growth = 1 / res.Ratio
			}
		}
		results = append(results, res)
	}
	return results, nil
}

func summarize(s *side, m metric, samples []sample) figures {
	each := func(of func(sample) float64) (values []float64) {
		for _, s := range samples {
			values = append(values, of(s))
		}
		return values
	}
	return figures{
		Name: s.name, Settings: s.settings, Units: samples[0].units, Remark: samples[0].remark,
		Late: int(slices.Max(each(func(s sample) float64 { return float64(s.late) }))),
		Runs: each(m.of), Median: median(each(m.of)),
		Allocs:         median(each(func(s sample) float64 { return s.allocs / float64(s.units) })),
		WALBytes:       median(each(func(s sample) float64 { return s.walBytes / float64(s.units) })),
		GoMicros:       median(each(func(s sample) float64 { return s.goCPU * 1e6 / float64(s.units) })),
		PostgresMicros: median(each(func(s sample) float64 { return s.postgresCPU * 1e6 / float64(s.units) })),
		PeakMB:         median(each(func(s sample) float64 { return s.peakMem / 1e6 })),
	}
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

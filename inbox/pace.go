package inbox

import (
	"sync"
	"time"
)

const (
	firstGroupSize                  = 32
	shortestStretch, longestStretch = 512, 64 << 10
	// maxStrikes allows for groups that were in flight when the turns began.
	maxStrikes = 3
)

// mode is how the workers share the database.
type mode int

const (
	// parallel groups are the rule.
	parallel mode = iota
	// inTurns runs one group at a time, so that groups cannot block each other.
	inTurns
	// lone runs hold their locks the shortest, which suits rows that others write too.
	lone
)

// pace sizes the groups. They grow while they commit in good time and shrink
// when they fail. Groups whose handlers share rows would only keep blocking
// each other, so a conflict starts a stretch of turns or of lone runs,
// whichever was faster last time. The stretch doubles while conflicts go on.
type pace struct {
	mu            sync.Mutex
	workers       int
	size, maxSize int

	mode          mode
	stretch, left int
	strikes       int
	spent         time.Duration
	// cost is the time per event in the last stretch of each mode, or 0 if that is worth finding out.
	cost [lone + 1]time.Duration
}

func (p *pace) current() (groupSize int, m mode) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.mode == lone {
		return 1, lone
	}
	return p.size, p.mode
}

// succeeded notes a group that ran in mode m: how long its handlers took, and all of it.
func (p *pace) succeeded(m mode, events int, handlers, whole time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m != lone {
		if events >= p.size {
			p.size += p.size/4 + 1
		}
		fitsInTime := int64(events) * int64(groupTime*3/4) / int64(handlers+1)
		p.size = int(max(1, min(int64(p.size), int64(p.maxSize), fitsInTime)))
	}
	switch {
	case p.mode == parallel && events > 1:
		p.stretch /= 2
	case p.mode != parallel:
		if m != inTurns {
			whole /= time.Duration(p.workers)
		}
		p.spent += whole
		if p.left -= events; p.left <= 0 {
			p.cost[p.mode] = p.spent / time.Duration(p.stretch-p.left)
			p.mode = parallel
		}
	}
}

// failed notes a group that ran in mode m and was rolled back.
func (p *pace) failed(m mode, conflict bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if m != p.mode {
		return // its like has been dealt with
	}
	p.size = max(p.size/2, 1)
	switch {
	case !conflict:
	case m == parallel:
		p.stretch = min(max(2*p.stretch, shortestStretch), longestStretch)
		if p.cost[inTurns] <= p.cost[lone] {
			p.begin(inTurns)
		} else {
			p.begin(lone)
		}
	case m == inTurns:
		if p.strikes++; p.strikes >= maxStrikes {
			p.begin(lone)
		}
	}
}

func (p *pace) begin(m mode) {
	p.mode, p.left, p.strikes, p.spent = m, p.stretch, 0, 0
	// The other mode looks a little better each time, so that it is tried again some day.
	other := inTurns + lone - m
	p.cost[other] -= p.cost[other] / 16
}

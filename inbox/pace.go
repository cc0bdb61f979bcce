package inbox

import (
	"sync"
	"time"
)

const (
	firstGroupSize                  = 32
	shortestStretch, longestStretch = 16, 16 << 10
)

// pace sizes the groups. They grow while they commit in good time and shrink
// when they fail. After a conflict events run alone, for a stretch that
// doubles: groups whose handlers share rows would only keep blocking each other.
type pace struct {
	mu            sync.Mutex
	size, maxSize int
	stretch       int
	loneRunsLeft  int
}

func (p *pace) groupSize() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.loneRunsLeft > 0 {
		return 1
	}
	return p.size
}

func (p *pace) succeeded(events int, took time.Duration) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if events > 1 {
		p.stretch /= 2
	} else if p.loneRunsLeft > 0 {
		p.loneRunsLeft--
		return
	}
	if events >= p.size {
		p.size += p.size/4 + 1
	}
	fitsInTime := int64(events) * int64(groupTime) / int64(took+1)
	p.size = int(max(1, min(int64(p.size), int64(p.maxSize), fitsInTime)))
}

func (p *pace) failed(conflict bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.size = max(p.size/2, 1)
	if conflict && p.loneRunsLeft == 0 {
		p.stretch = min(max(2*p.stretch, shortestStretch), longestStretch)
		p.loneRunsLeft = p.stretch
	}
}

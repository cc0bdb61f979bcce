package kafka

import (
	"maps"
	"sync"

	kafkago "github.com/segmentio/kafka-go"
)

// offsets holds the next offset to read for each partition.
type offsets map[partition]int64

// progress is how far the handler has come.
type progress struct {
	generation *kafkago.Generation
	committed  offsets // belongs to the caller of commit

	mu      sync.Mutex
	handled offsets
}

func newProgress(generation *kafkago.Generation) *progress {
	start := offsets{}
	for topic, assignments := range generation.Assignments {
		for _, a := range assignments {
			start[partition{topic, int32(a.ID)}] = a.Offset
		}
	}
	return &progress{generation: generation, committed: start, handled: maps.Clone(start)}
}

func (p *progress) offsets() offsets {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.handled)
}

func (p *progress) advance(next offsets) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.Copy(p.handled, next)
}

func (p *progress) commit() error {
	handled := p.offsets()
	changed := map[string]map[int]int64{}
	for part, offset := range handled {
		if offset == p.committed[part] {
			continue
		}
		if changed[part.topic] == nil {
			changed[part.topic] = map[int]int64{}
		}
		changed[part.topic][int(part.index)] = offset
	}
	if err := p.generation.CommitOffsets(changed); err != nil {
		return err
	}
	p.committed = handled
	return nil
}

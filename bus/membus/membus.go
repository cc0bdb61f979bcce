package membus

import (
	"bytes"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"sync"

	"github.com/parcelflow/waybill/bus"
)

// partitions is how many subscribers of one group can work on a topic at once.
const partitions = 16

// Bus is a broker in memory. It is safe for concurrent use.
type Bus struct {
	mu sync.Mutex
	// changed wakes subscribers whenever one of them may have work.
	changed *sync.Cond
	topics  map[string]*topic
	faults  Faults
	random  *rand.Rand
}

type topic struct {
	// log only grows, and its entries never change.
	log []bus.Message
	// offsets lists each partition's entries in the log.
	offsets [partitions][]int
	groups  map[string]*group
}

// New returns an empty bus with no faults.
func New() *Bus {
	b := &Bus{topics: map[string]*topic{}}
	b.changed = sync.NewCond(&b.mu)
	return b
}

// Messages returns a copy of what a topic holds, oldest first.
func (b *Bus) Messages(topic string) []bus.Message {
	b.mu.Lock()
	log := b.topic(topic).log
	b.mu.Unlock()

	messages := make([]bus.Message, len(log))
	for i, m := range log {
		messages[i] = clone(m)
	}
	return messages
}

// Lag returns how many of a topic's messages a group has not acknowledged.
func (b *Bus) Lag(group, topic string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	t := b.topic(topic)
	lag := len(t.log)
	for _, acknowledged := range t.group(group).acknowledged {
		lag -= acknowledged
	}
	return lag
}

func (b *Bus) topic(name string) *topic {
	if b.topics[name] == nil {
		b.topics[name] = &topic{groups: map[string]*group{}}
	}
	return b.topics[name]
}

func (t *topic) group(name string) *group {
	if t.groups[name] == nil {
		t.groups[name] = &group{topic: t}
	}
	return t.groups[name]
}

// change runs f under the lock and wakes the subscribers.
func (b *Bus) change(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
	b.changed.Broadcast()
}

func partitionOf(key string) int {
	return int(crc32.ChecksumIEEE([]byte(key)) % partitions)
}

// clone stands in for the wire: neither side can change the other's message.
func clone(m bus.Message) bus.Message {
	m.Headers = maps.Clone(m.Headers)
	m.Body = bytes.Clone(m.Body)
	return m
}

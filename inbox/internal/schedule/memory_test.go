package schedule

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLargeEventsRunFewAtOnceAndKeepNoOtherTenantWaiting(t *testing.T) {
	const size = 1 << 20
	s, now := New(Config{Lanes: []Lane{{Slots: 64}}, JobSize: 64, JobTime: time.Second}), time.Unix(1, 0)
	arrive := func(tenant string, events int) []*Job {
		batch := &Batch{}
		for i := range events {
			batch.Events = append(batch.Events, &Event{Stream: Key{tenant[0], byte(i)}, Tenant: tenant, Bytes: size, Call: true})
		}
		s.Arrive(now, batch)
		return s.Next(now).Jobs
	}
	running := arrive("a", 30)
	require.Len(t, running, largeBytes/size)
	assert.Len(t, arrive("b", 1), 1)

	s.Report(now, running[0].Events[0], Report{Status: Done, Succeeded: true})
	s.Release(running[0])
	assert.Len(t, s.Next(now).Jobs, 1, "one that ends makes room for the next")
}

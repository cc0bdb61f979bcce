package run

import (
	"slices"
	"time"

	"github.com/parcelflow/waybill/inbox/internal/work"
)

// jobPatience is how long after its first handler a job may start another.
const jobPatience = 80 * time.Millisecond

// relieve keeps a slow event from holding up the others of its job.
func (j *job) relieve() {
	j.handBackWaiting(j.order.Events)
	j.recordFailures()
	j.probe(nil, jobPatience/2)
}

// probe looks into a round trip that is taking long. The server answers only at
// its end, so receipts must show which of its transactions have committed.
func (j *job) probe(wasFirst *work.Event, interval time.Duration) {
	events := j.unfinished()
	if len(events) < 2 {
		return
	}
	if have, err := j.runner.Store.HaveReceipts(j.ctx, events[:len(events)-1]); err == nil {
		committed := slices.Index(append(have, false), false)
		j.applied(events[:committed])
		events = events[committed:]
		if first := events[0]; first == wasFirst && j.order.Impatient {
			j.report(j.take(slices.DeleteFunc(slices.Clone(events), func(e *work.Event) bool { return e.Key() == first.Key() })...), again)
		}
	}
	time.AfterFunc(interval, func() { j.probe(events[0], min(2*interval, time.Second)) })
}

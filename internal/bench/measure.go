package main

import (
	"bytes"
	"context"
	"errors"
	"os"
	"runtime"
	"runtime/metrics"
	"runtime/pprof"
	"time"

	"github.com/google/pprof/profile"
	"github.com/shirou/gopsutil/v4/process"
)

// measure times work, which does so many units of a job. Allocations and memory are the whole process's, so they
// include making the events and the in-memory broker, which cost every side the same.
func (t *trial) measure(units int, work func()) {
	const allocations, heap = "/gc/heap/allocs:objects", "/memory/classes/heap/objects:bytes"
	must(t.lab.admin.Exec(t.ctx, "CHECKPOINT")) // no side pays for writing out what came before it
	runtime.GC()
	if t.profile != nil {
		defer t.profile.start()()
	}
	wal, allocs, baseline := t.walPosition(), runtimeMetric(allocations), runtimeMetric(heap)
	stopWatching := t.background(func(ctx context.Context) error {
		for {
			select {
			case <-ctx.Done():
			case <-time.After(10 * time.Millisecond):
			}
			if t.peakMem = max(t.peakMem, runtimeMetric(heap)-baseline); ctx.Err() != nil {
				return nil
			}
		}
	})

	postgresCPU, goCPU := cpuSeconds(t.serverProcesses()...), cpuSeconds(int32(os.Getpid()))
	t.restartClock()
	work()
	t.units, t.elapsed = units, time.Since(t.started)
	t.goCPU, t.postgresCPU = cpuSince(goCPU, int32(os.Getpid())), cpuSince(postgresCPU, t.serverProcesses()...)

	stopWatching()
	t.allocs, t.walBytes = runtimeMetric(allocations)-allocs, t.walPosition()-wal
}

func (t *trial) restartClock() { t.started = time.Now() }

func (t *trial) walPosition() float64 {
	return query[float64](t, t.lab.admin, "SELECT (pg_current_wal_insert_lsn() - '0/0')::float8")
}

func (t *trial) serverProcesses() []int32 {
	return query[[]int32](t, t.lab.admin, "SELECT array_agg(pid) FROM pg_stat_activity")
}

// cpuSeconds returns the processor time that each process has used. One that has ended is left out.
func cpuSeconds(pids ...int32) map[int32]float64 {
	seconds := map[int32]float64{}
	for _, pid := range pids {
		if times, err := (&process.Process{Pid: pid}).Times(); err == nil {
			seconds[pid] = times.User + times.System
		}
	}
	return seconds
}

func cpuSince(before map[int32]float64, pids ...int32) (total float64) {
	for pid, seconds := range cpuSeconds(pids...) {
		total += seconds - before[pid]
	}
	return total
}

func runtimeMetric(name string) float64 {
	samples := []metrics.Sample{{Name: name}}
	metrics.Read(samples)
	return float64(samples[0].Value.Uint64())
}

// cpuProfile gathers the timed parts of many runs, without their set-up.
type cpuProfile struct{ parts []*profile.Profile }

func (p *cpuProfile) start() (stop func()) {
	var part bytes.Buffer
	check(pprof.StartCPUProfile(&part))
	return func() {
		pprof.StopCPUProfile()
		p.parts = append(p.parts, must(profile.Parse(&part)))
	}
}

func (p *cpuProfile) write(path string) error {
	merged, err := profile.Merge(p.parts)
	if err != nil {
		return err
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(merged.Write(file), file.Close())
}

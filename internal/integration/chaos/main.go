// Chaos puts Waybill through random faults on real PostgreSQL and real Kafka, and has an independent checker judge the
// result:
//
//	go run -C internal/integration ./chaos -seed 1 -duration 40s
//
// Two writers, two relays, two replicas each of two consumers, and an operator run as processes of their own, on
// loopback and behind toxiproxy. It exits 0 only if every committed event took effect once per consumer and in order, or
// was quarantined for a cause that the run planted, and all of that within -settle of the last fault.
//
// The seed fixes the order, targets and lengths of the faults. It cannot fix how they fall between the processes'
// steps, so a failure may take several runs to show again. A failed run keeps its processes' logs.
//
// The program in ./prove shows that the checker catches a broken library.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"syscall"
	"time"
)

type options struct {
	seed             uint64
	duration, settle time.Duration
	rate             int
	events           int64
	faults           string
}

func main() {
	if spec := os.Getenv(roleVariable); spec != "" {
		if err := playRole(spec); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}

	var o options
	flag.Uint64Var(&o.seed, "seed", 0, "fixes the plan of faults (default: a random one)")
	flag.DurationVar(&o.duration, "duration", 40*time.Second, "how long to inject faults; longer if some kind has not had its turn by then")
	flag.DurationVar(&o.settle, "settle", time.Minute, "how soon after the last fault every event must be dealt with")
	flag.Int64Var(&o.events, "events", 0, "end the faults early, once so many events have committed")
	flag.IntVar(&o.rate, "rate", 4000, "the most events to write per second; writers also wait for consumers that are far behind")
	flag.StringVar(&o.faults, "faults", "", "inject only the faults whose names match this regular expression")
	flag.Parse()
	if o.seed == 0 {
		o.seed = 1 + rand.Uint64N(1e9)
	}

	signal.Ignore(syscall.SIGPIPE) // a closed output must not prevent the cleanup
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := run(ctx, o)
	if ctx.Err() != nil {
		err = errors.New("interrupted")
	}
	stop()
	if err != nil {
		fmt.Printf("FAIL with seed %d: %v\nagain: go run -C internal/integration ./chaos -seed %d -duration %s -settle %s -rate %d -faults %q\n",
			o.seed, err, o.seed, o.duration, o.settle, o.rate, o.faults)
		os.Exit(1)
	}
	fmt.Printf("PASS with seed %d\n", o.seed)
}

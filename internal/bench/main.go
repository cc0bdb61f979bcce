// Bench measures Waybill against its peers on one PostgreSQL server with durable commits.
//
//	go run -C internal/bench .                         the table of comparisons
//	go run -C internal/bench . -case drain -quick      one case, on a small input
//	go run -C internal/bench . -case wide              how cost grows when a job is ten times larger
//	go run -C internal/bench . -case isolation         how long others wait beside a stream or tenant in trouble
//	go run -C internal/bench . -case slow-stream -route kafka -variant locked
//	go run -C internal/bench . -list                   every case, with each side's settings
//	go run -C internal/bench . -case consume -alone -cpuprofile /tmp/cpu.out
//	go run -C internal/bench . -json > /tmp/results.json
//	go run -C internal/bench . -markdown -chart /tmp/ratios.svg < /tmp/results.json
//
// The sides of a case run in turns, each in a database of its own, and every run ends with a check that all the work
// was done. A ratio compares two medians, and above 1 means that Waybill is better. A failed check fails the command;
// a missed target is only reported.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
)

type options struct {
	cases, route, variant                string
	cpuProfile, chart                    string
	json, markdown, list, alone, verbose bool
	rounds                               int
	sizing
}

func main() {
	if config := os.Getenv(childVariable); config != "" {
		os.Exit(runChild(config))
	}
	var o options
	flag.StringVar(&o.cases, "case", "table", "cases to run, with commas between them; table, isolation and wide name whole sets")
	flag.StringVar(&o.route, "route", "", "run the isolation cases on one route, kafka or direct (default: both)")
	flag.StringVar(&o.variant, "variant", "", "run only the comparisons whose variant contains this `text`")
	flag.BoolVar(&o.quick, "quick", false, "use small inputs, so that each case takes under 30 s")
	flag.Float64Var(&o.scale, "scale", 1, "multiply every input's size by this")
	flag.IntVar(&o.rounds, "rounds", 0, "runs of each side (default: the case's own, mostly 3)")
	flag.BoolVar(&o.json, "json", false, "print one JSON object for each comparison")
	flag.BoolVar(&o.alone, "alone", false, "run only Waybill's side, and print no ratios")
	flag.StringVar(&o.cpuProfile, "cpuprofile", "", "write a CPU profile of the timed part of Waybill's runs to this `file`")
	flag.BoolVar(&o.verbose, "v", false, "report each run on standard error")
	flag.BoolVar(&o.list, "list", false, "describe the cases and each side's settings, and run nothing")
	flag.BoolVar(&o.markdown, "markdown", false, "turn -json output on standard input into Markdown tables")
	flag.StringVar(&o.chart, "chart", "", "turn -json output on standard input into a chart in this SVG `file`")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, o, flag.Args())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options, args []string) (err error) {
	switch {
	case len(args) > 0:
		return fmt.Errorf("unexpected argument %q: name cases with -case", args[0])
	case !(o.scale > 0) || o.rounds < 0:
		return errors.New("-scale and -rounds must be positive")
	case o.markdown || o.chart != "":
		return render(o)
	}
	cases, err := choose(o)
	if err != nil {
		return err
	}
	if o.list {
		return describe(os.Stdout, cases)
	}

	progress := io.Discard
	if o.verbose {
		progress = os.Stderr
	}
	slog.SetLogLoggerLevel(slog.LevelError) // cases that fail events on purpose would time their own warnings
	lab, err := openLab(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lab.close()) }()
	fmt.Fprintln(os.Stderr, lab)

	r := runner{lab: lab, rounds: o.rounds, alone: o.alone, progress: progress}
	if o.cpuProfile != "" {
		r.profile = new(cpuProfile)
		defer func() { err = errors.Join(err, r.profile.write(o.cpuProfile)) }()
	}
	report := printText
	if o.json {
		report = printJSON
	}
	for _, c := range cases {
		results, caseErr := r.run(ctx, c)
		if caseErr == nil {
			caseErr = report(os.Stdout, results)
		}
		if err = errors.Join(err, caseErr); ctx.Err() != nil {
			break
		}
	}
	return err
}

// choose finds the cases that -case names, narrowed by -route and -variant.
func choose(o options) (chosen []benchCase, err error) {
	s, routes := o.sizing, []route{overKafka, noBroker}
	if o.route != "" {
		if !slices.Contains(routes, route(o.route)) {
			return nil, fmt.Errorf("no route is called %q: give %s or %s", o.route, overKafka, noBroker)
		}
		routes = []route{route(o.route)}
	}
	sets := map[string][]benchCase{
		"table":     slices.Concat(appendCases(s), drainCases(s), consumeCases(s), outsideCases(s), pipelineCases(s)),
		"isolation": isolationCases(s, routes),
		"wide":      slices.Concat(shapeCases(s), transportCases(s), adversityCases(s), operatorCases(s)),
	}
	all := slices.Concat(sets["table"], sets["isolation"], sets["wide"], peerTuningCases(s))
	var known []string
	for _, c := range all {
		sets[c.name] = []benchCase{c}
		known = append(known, c.name)
	}
	for name := range strings.SplitSeq(o.cases, ",") {
		set, ok := sets[strings.ToLower(strings.TrimSpace(name))]
		if !ok {
			return nil, fmt.Errorf("no case is called %q: give table, isolation, wide, or any of %s", name, strings.Join(known, ", "))
		}
		for _, c := range set {
			c.matches = slices.DeleteFunc(slices.Clone(c.matches), func(m match) bool { return !strings.Contains(m.variant, o.variant) })
			if len(c.matches) > 0 {
				chosen = append(chosen, c)
			}
		}
	}
	if len(chosen) == 0 {
		return nil, fmt.Errorf("no variant of %s contains %q", o.cases, o.variant)
	}
	return chosen, nil
}

// sizing decides how large inputs are.
type sizing struct {
	quick bool
	scale float64
}

func (s sizing) of(full, quick int) int {
	if s.quick {
		full = quick
	}
	return max(1, int(float64(full)*s.scale))
}

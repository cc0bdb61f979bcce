// Parcelflow runs a parcel company's three services on Waybill, makes things go wrong, and shows from the databases
// that each order still starts one fulfillment and sends one confirmation.
//
//	go run ./examples/parcelflow          # the demo; it needs no Docker and no running server
//	go run ./examples/parcelflow -serve   # stays up, with an order page and the operator's console
//
// The code to copy is in the packages order, fulfillment and notification. This package is only the demo's script.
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
	"syscall"
	"time"

	"go.opentelemetry.io/otel"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

const (
	exitFailed      = 1
	exitUsage       = 2
	exitInterrupted = 130
)

type options struct {
	serve           bool
	port            int
	postgres, kafka string
	patience        time.Duration
}

func main() {
	// Add an exporter here to see the spans.
	otel.SetTracerProvider(sdktrace.NewTracerProvider())

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	signal.Ignore(syscall.SIGPIPE) // A closed pipe, as after "| head", must not skip the clean-up.
	code := run(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(code)
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	var o options
	flags := flag.NewFlagSet("parcelflow", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.BoolVar(&o.serve, "serve", false, "stay up with the API, an order page and the console, until Ctrl-C")
	flags.IntVar(&o.port, "port", 0, "the HTTP port on 127.0.0.1 (default: a free one)")
	flags.StringVar(&o.postgres, "postgres", "", "`DSN` of your own PostgreSQL, where three new databases are created and then dropped")
	flags.StringVar(&o.kafka, "kafka", "", "comma-separated `addresses` of your own Kafka, where two new topics are created and then deleted")
	flags.DurationVar(&o.patience, "patience", time.Minute, "how long to wait for each expected state")
	// The demo's failures are on purpose, so by default the warnings about them are left out.
	level := slog.LevelError
	flags.TextVar(&level, "log", level, "the lowest `level` of the services' log to show: debug, info, warn or error")
	switch err := flags.Parse(args); {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		return exitUsage
	case flags.NArg() > 0:
		fmt.Fprintf(stderr, "parcelflow: unexpected argument %q; see -help\n", flags.Arg(0))
		return exitUsage
	case o.patience <= 0:
		fmt.Fprintln(stderr, "parcelflow: -patience must be above zero, such as 30s")
		return exitUsage
	}

	slog.SetLogLoggerLevel(level)

	s := &stage{options: o, out: stdout}
	err := s.open(ctx)
	if err == nil {
		script := demo
		if o.serve {
			script = serve
		}
		err = s.perform(ctx, script)
	}
	code := 0
	if ctx.Err() != nil {
		err = nil
		if !o.serve {
			code = exitInterrupted
		}
	}
	if err = errors.Join(err, s.close()); err != nil {
		fmt.Fprintln(stderr, "parcelflow:", err)
		return exitFailed
	}
	s.say("\nCleaned up.")
	return code
}

// Waybill is the operator's command line: it shows what is stuck and why, and
// replays, repairs, reconciles and prunes. Run "waybill help", or see
// docs/command-line.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/parcelflow/waybill/deadletter"
)

const (
	exitFailed    = 1
	exitUsage     = 2
	exitAttention = 3
	exitPending   = 4
)

// exitError ends the program with its own code. Its message may be empty.
type exitError struct {
	code    int
	message string
}

func (e exitError) Error() string { return e.message }

var (
	errAttention = exitError{code: exitAttention}
	errPending   = exitError{code: exitPending}
)

func usage(format string, args ...any) error {
	return exitError{exitUsage, fmt.Sprintf(format, args...)}
}

func attentionIf(needed bool) error {
	if needed {
		return errAttention
	}
	return nil
}

// app is one run of the program.
type app struct {
	in       io.Reader
	out, log printer

	urls, schemas []string
	actor         string
	json          bool

	opened []*database
	// started is whether the command line was understood.
	started bool
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends even a read of standard input
	code := run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
	stop()
	os.Exit(code)
}

func run(ctx context.Context, args []string, in io.Reader, out, log io.Writer) int {
	a := &app{in: in, out: printer{out}, log: printer{log}}
	defer a.close()
	root := a.root()
	root.SetArgs(args)
	root.SetOut(out)
	root.SetErr(log)
	cmd, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if err.Error() != "" {
		a.log.line("waybill: %s", strings.Join(strings.Fields(err.Error()), " "))
	}
	if exit, ok := errors.AsType[exitError](err); ok {
		return exit.code
	}
	if !a.started || errors.Is(err, deadletter.ErrInvalid) {
		a.log.line("See: %s --help", cmd.CommandPath())
		return exitUsage
	}
	return exitFailed
}

func (a *app) root() *cobra.Command {
	root := &cobra.Command{
		Use:   "waybill",
		Short: "See and fix Waybill's outboxes, inboxes and dead letters",
		Long: `See and fix Waybill's outboxes, inboxes and dead letters. Start with "waybill status".

Exit codes: 0 success, 1 the command failed, 2 wrong usage,
3 something needs attention, 4 recorded but not yet carried out.`,
		SilenceErrors: true, SilenceUsage: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			if err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups(), refuseEmptyFlags(cmd)); err != nil {
				return err
			}
			a.started = true
			return nil
		},
	}
	flags := root.PersistentFlags()
	flags.StringArrayVarP(&a.urls, "database", "d", nil, "PostgreSQL `URL`; some commands take several (default $DATABASE_URL, or the PG* variables)")
	flags.StringArrayVar(&a.schemas, "schema", nil, "schema `name`, once for all databases or once for each (default $WAYBILL_SCHEMA, or waybill)")
	flags.StringVar(&a.actor, "actor", defaultActor(), "your `name` in the audit trail, also from $WAYBILL_ACTOR")
	flags.BoolVar(&a.json, "json", false, "print one JSON value")
	root.AddCommand(a.statusCommand(), a.lettersCommand(), a.traceCommand(), a.reconcileCommand(), a.auditCommand(),
		a.republishCommand(), a.pauseCommand(), a.resumeCommand(), a.moveCommand(), a.dropCommand(),
		a.eraseCommand(), a.pruneCommand(), a.migrateCommand(), a.doctorCommand())
	return root
}

// refuseEmptyFlags keeps an unset shell variable from widening a selection to everything.
func refuseEmptyFlags(cmd *cobra.Command) (err error) {
	cmd.Flags().Visit(func(flag *pflag.Flag) {
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		for _, value := range values {
			if strings.TrimSpace(value) == "" {
				err = fmt.Errorf("--%s is empty: give it a value, or leave it out", flag.Name)
			}
		}
	})
	return err
}

// command makes a subcommand whose help is its first line and the rest.
func command(use, help string, args cobra.PositionalArgs, run func(context.Context, []string) error) *cobra.Command {
	short, _, _ := strings.Cut(help, "\n")
	return &cobra.Command{Use: use, Short: short, Long: help, Args: args,
		RunE: func(cmd *cobra.Command, args []string) error { return run(cmd.Context(), args) }}
}

func requireFlags(cmd *cobra.Command, flags ...string) {
	for _, flag := range flags {
		cobra.CheckErr(cmd.MarkFlagRequired(flag))
	}
}

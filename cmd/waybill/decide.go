package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/retry"
	"github.com/parcelflow/waybill/internal/spelling"
)

// decision is a replay, a repair or a waive.
type decision struct {
	change
	action deadletter.Action
	repair deadletter.Repair
	wait   time.Duration
}

func (d *decision) flags(cmd *cobra.Command) {
	d.change.flags(cmd, d.action == deadletter.ActionWaive)
	durationFlag(cmd, &d.wait, "wait", "5s", "how long to wait for the outcome")
}

func (a *app) replayCommand() *cobra.Command {
	return a.oneOrMany(deadletter.ActionReplay, "Have a letter's owner try it again")
}

func (a *app) waiveCommand() *cobra.Command {
	return a.oneOrMany(deadletter.ActionWaive, "Give a letter up for good, so that its stream goes on")
}

func (a *app) oneOrMany(action deadletter.Action, help string) *cobra.Command {
	d := &decision{app: a, action: action}
	var filter deadletter.Filter
	var all bool
	cmd := command(string(action)+" {ID | --all [filters]}", help, cobra.MaximumNArgs(1), func(ctx context.Context, args []string) error {
		switch {
		case len(args) == 0 && all:
			return d.onMany(ctx, filter)
		case len(args) == 0 || all || filter.String() != (deadletter.Filter{}).String():
			return usage("give either a letter's ID, or --all with any filters")
		}
		return d.onOne(ctx, args[0])
	})
	cmd.Flags().BoolVar(&all, "all", false, "act on every letter that matches the filters")
	filterFlags(cmd, &filter)
	d.flags(cmd)
	return cmd
}

func (a *app) repairCommand() *cobra.Command {
	d := &decision{app: a, action: deadletter.ActionRepair}
	var bodyFile string
	var headers []string
	cmd := command("repair ID", "Replay a letter with a corrected encoding\n\nThe original is kept, and this repair replaces any earlier one.\nA changed business fact needs a new event instead.",
		cobra.ExactArgs(1), func(ctx context.Context, args []string) (err error) {
			if d.repair.Headers, err = spelling.Headers(headers); err != nil {
				return usage("%v", err)
			}
			if bodyFile != "" {
				if d.repair.Body, err = a.readBody(bodyFile); err != nil {
					return err
				}
			}
			return d.onOne(ctx, args[0])
		})
	cmd.Flags().StringVar(&bodyFile, "body", "", "`file` with the corrected body, or - for standard input")
	cmd.Flags().IntVar(&d.repair.Version, "version", 0, "the event's true version")
	cmd.Flags().StringArrayVar(&headers, "header", nil, "a corrected header, as `NAME=VALUE` or \"NAME: VALUE\"; may be repeated")
	cmd.MarkFlagsOneRequired("body", "version", "header")
	d.flags(cmd)
	return cmd
}

// readBody stops just past the limit, which the registry then refuses.
func (a *app) readBody(path string) ([]byte, error) {
	in := a.in
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		in = file
	}
	return io.ReadAll(io.LimitReader(in, envelope.DefaultMaxBytes+1))
}

type outcome struct {
	deadletter.Ticket
	// Outcome is "requested" until the owner has acted.
	Outcome string `json:"outcome"`
	Note    string `json:"note,omitzero"`
}

func (d *decision) onOne(ctx context.Context, id string) error {
	db, e, err := d.evidence(ctx, id)
	if err != nil {
		return err
	}
	if note := awaitedMarker(e); note != "" {
		d.log.line("%s", note) // why this decision is about to be refused
	}
	if d.dryRun && (!e.State.Open() || e.Request != "") {
		return &deadletter.ConflictError{LetterID: e.ID, State: e.State, Request: e.Request}
	}
	return d.carryOut(ctx, plan{
		Would:    fmt.Sprintf("%s event %s of %s for %s", d.action, e.EventID, e.Stream, e.Owner),
		harmless: d.action != deadletter.ActionWaive,
	}, func() error {
		ticket, err := d.request(ctx, db.registry, e.ID)
		if err != nil {
			return err
		}
		result, verdict := d.await(ctx, db, e.Letter, ticket)
		return cmp.Or(d.report(result, func() {
			d.out.line("%s: %s. %s", result.LetterID, result.Outcome, result.Note)
		}), verdict)
	})
}

func (d *decision) request(ctx context.Context, registry *deadletter.Registry, id string) (deadletter.Ticket, error) {
	switch d.action {
	case deadletter.ActionWaive:
		return registry.Waive(ctx, d.decision(), id)
	case deadletter.ActionRepair:
		return registry.Repair(ctx, d.decision(), id, d.repair)
	}
	return registry.Replay(ctx, d.decision(), id)
}

func (d *decision) await(ctx context.Context, db *database, letter deadletter.Letter, ticket deadletter.Ticket) (outcome, error) {
	waiting, cancel := context.WithTimeout(ctx, d.wait)
	defer cancel()
	entry, err := db.registry.Await(waiting, d.actor, ticket)
	switch {
	case err != nil && waiting.Err() == nil:
		return outcome{Ticket: ticket, Outcome: deadletter.OutcomeRequested}, err
	case err != nil:
		return outcome{ticket, deadletter.OutcomeRequested, d.whyUnanswered(ctx, db, letter)}, errPending
	case entry.Outcome == audit.Unmarked:
		return outcome{ticket, entry.Outcome, "Consumers will wait for its number: see waybill move --help."}, errAttention
	case deadletter.State(entry.Outcome).Open():
		return outcome{ticket, entry.Outcome, d.whyParked(ctx, db, ticket.LetterID)}, errAttention
	}
	return outcome{Ticket: ticket, Outcome: entry.Outcome}, nil
}

// whyParked says what a letter met on its latest try.
func (a *app) whyParked(ctx context.Context, db *database, id string) string {
	next := "See waybill dead-letters show " + id
	e, err := db.registry.Evidence(ctx, a.actor, id)
	if err != nil {
		return next
	}
	why := e.Cause.Meaning()
	if failure := latestError(e); failure != "" {
		why = failure + "."
	}
	return fmt.Sprintf("%s: %s %s", e.Cause, why, next)
}

// whyUnanswered says what a letter's request is waiting for.
func (a *app) whyUnanswered(ctx context.Context, db *database, letter deadletter.Letter) string {
	why := a.whyPending(ctx, db, letter.Owner)
	if e, err := db.registry.Evidence(ctx, a.actor, letter.ID); err == nil {
		return strings.TrimSpace(why + " " + awaitedMarker(e))
	}
	return why
}

// whyPending says what a recorded decision is waiting for.
func (a *app) whyPending(ctx context.Context, db *database, owner string) string {
	s, err := a.status(ctx, db, "")
	running := owner == deadletter.RelayOwner && s.Outbox != nil && s.Outbox.RelayLive
	for _, c := range s.Consumers {
		if c.Consumer == owner && c.Paused {
			return owner + " is paused, and will carry it out once resumed."
		}
		running = running || c.Consumer == owner && c.Replicas > 0
	}
	if err == nil && !running {
		return owner + " is not running, and will carry it out when it starts."
	}
	return owner + " has not finished it yet. See waybill status."
}

type bulkOutcome struct {
	deadletter.BulkResult
	Note string `json:"note,omitzero"`
}

func (d *decision) onMany(ctx context.Context, filter deadletter.Filter) error {
	db, err := d.one(ctx, partLetters)
	if err != nil {
		return err
	}
	decideAll := db.registry.ReplayAll
	if d.action == deadletter.ActionWaive {
		decideAll = db.registry.WaiveAll
	}
	found, err := decideAll(ctx, d.preview(), filter, deadletter.BulkOptions{DryRun: true})
	if err != nil {
		return err
	}
	would := fmt.Sprintf("%s %s in %s, matching %s", d.action, count(found.Matched, "letter"), db.name, filter)
	// What is parked or quarantined while the question is on the screen was not agreed to.
	if filter.Until.IsZero() || filter.Until.After(found.Start) {
		filter.Until = found.Start
	}
	return d.carryOut(ctx, plan{Would: would, Counts: found, harmless: found.Matched == 0}, func() error {
		progress := d.progress()
		done, err := decideAll(ctx, d.decision(), filter, deadletter.BulkOptions{
			Progress: func(r deadletter.BulkResult) { progress("Requested %d of %d.", r.Requested, r.Matched) },
		})
		result := bulkOutcome{BulkResult: done}
		if err == nil && done.Requested > 0 {
			result.Note, err = d.awaitMany(ctx, db, filter)
		}
		return cmp.Or(d.report(result, func() {
			d.out.line("Requested a %s of %s. %s", d.action, count(done.Requested, "letter"), result.Note)
		}), err)
	})
}

// awaitMany watches the selection's open letters, whose state and cause a decision can change.
func (d *decision) awaitMany(ctx context.Context, db *database, filter deadletter.Filter) (note string, verdict error) {
	watched := filter
	watched.States, watched.Cause = deadletter.OpenStates(), ""
	for deadline := time.Now().Add(d.wait); ; {
		pending, decided, err := d.survey(ctx, db, watched)
		switch {
		case err != nil:
			return "", err
		case pending == nil && decided > 0:
			return fmt.Sprintf("Still parked after a decision: %d. See waybill status.", decided), errAttention
		case pending == nil:
			return "All were carried out.", nil
		case time.Now().After(deadline) || !retry.Sleep(ctx, 100*time.Millisecond):
			return d.whyUnanswered(ctx, db, *pending), errPending
		}
	}
}

// survey returns a letter whose owner has yet to act, or else how many letters stayed open after a decision.
func (d *decision) survey(ctx context.Context, db *database, filter deadletter.Filter) (pending *deadletter.Letter, decided int, err error) {
	for page := (deadletter.Page{Limit: 1000}); ; {
		listing, err := db.registry.List(ctx, d.actor, filter, page)
		if i := slices.IndexFunc(listing.Letters, func(l deadletter.Letter) bool { return l.Request != "" }); i >= 0 {
			return &listing.Letters[i], 0, nil
		}
		for _, l := range listing.Letters {
			if l.ReplayID != "" {
				decided++
			}
		}
		if page.After = listing.Next; err != nil || page.After == "" {
			return nil, decided, err
		}
	}
}

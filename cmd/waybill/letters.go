package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
)

// shownBytes is how much of a payload is printed.
const shownBytes = 4000

func (a *app) lettersCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "dead-letters", Aliases: []string{"dead-letter", "deadletters", "letters", "dl"},
		Short: "List, show, replay, repair and waive parked events",
		Args:  cobra.NoArgs, RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(a.listCommand(), a.showCommand(), a.replayCommand(), a.repairCommand(), a.waiveCommand())
	return cmd
}

func (a *app) listCommand() *cobra.Command {
	filter := deadletter.Filter{States: []deadletter.State{deadletter.Quarantined}}
	var page deadletter.Page
	cmd := command("list", "List letters, newest first", cobra.NoArgs, func(ctx context.Context, _ []string) error {
		db, err := a.one(ctx, partLetters)
		if err != nil {
			return err
		}
		listing, err := db.registry.List(ctx, a.actor, filter, page)
		if err != nil {
			return err
		}
		return a.report(listing, func() {
			if len(listing.Letters) == 0 {
				a.out.line("No letters match %s.", filter)
				return
			}
			a.out.table(letterTable(listing.Letters))
			a.mentionNextPage(listing.Next)
		})
	})
	cmd.Aliases = []string{"ls"}
	filterFlags(cmd, &filter)
	pageFlags(cmd, &page)
	return cmd
}

func letterTable(all []deadletter.Letter) table {
	t := newTable("ID", "OWNER", "TENANT", "AGGREGATE", "SEQ", "TYPE", "STATE", "CAUSE", "PARKED")
	for _, l := range all {
		t.add(l.ID, l.Owner, l.Stream.Tenant, l.Stream.Aggregate, l.Sequence, l.EventType, stateOf(l), l.Cause, l.ParkedAt)
	}
	return t
}

func stateOf(l deadletter.Letter) string {
	if l.Request != "" {
		return fmt.Sprintf("%s (%s requested)", l.State, l.Request)
	}
	return string(l.State)
}

// evidence finds a letter in the only database.
func (a *app) evidence(ctx context.Context, id string) (*database, deadletter.Evidence, error) {
	db, err := a.one(ctx, partLetters)
	if err != nil {
		return nil, deadletter.Evidence{}, err
	}
	e, err := db.registry.Evidence(ctx, a.actor, strings.TrimSpace(id))
	if err != nil {
		err = fmt.Errorf("letter %q in database %s: %w", id, db.name, err)
	}
	return db, e, err
}

func (a *app) showCommand() *cobra.Command {
	var saveTo string
	cmd := command("show ID", "Show all that is known of a letter", cobra.ExactArgs(1), func(ctx context.Context, args []string) error {
		_, e, err := a.evidence(ctx, args[0])
		if err == nil && saveTo != "" {
			err = saveBody(e, saveTo)
		}
		if err != nil {
			return err
		}
		return a.report(e, func() { printEvidence(a.out, e) })
	})
	cmd.Flags().StringVar(&saveTo, "save-body", "", "write the message's exact bytes to a new `file`, to edit for a repair")
	return cmd
}

func saveBody(e deadletter.Evidence, path string) error {
	if e.Message == nil {
		return fmt.Errorf("letter %s has no payload: it was erased, or has expired", e.ID)
	}
	return writeNewFile(path, e.Message.Body, 0o600)
}

func writeNewFile(path string, content []byte, mode os.FileMode) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = file.Write(content)
	return cmp.Or(err, file.Close())
}

func printEvidence(p printer, e deadletter.Evidence) {
	var facts table
	facts.add("Letter", e.ID)
	facts.add("Owner", e.Owner)
	facts.add("State", stateOf(e.Letter))
	if note := awaitedMarker(e); note != "" {
		facts.add("Pending", note)
	}
	facts.add("Cause", string(e.Cause)+": "+e.Cause.Meaning())
	facts.add("What to do", e.Advice)
	facts.add("Stream", e.Stream)
	facts.add("Event", fmt.Sprintf("%s, %s v%d", e.EventID, e.EventType, e.EventVersion))
	facts.add("Sequence", e.Sequence)
	if e.ExpectedSequence != 0 {
		facts.add("Expected", e.ExpectedSequence)
	}
	facts.add("Trace", e.TraceID)
	facts.add("Digest", e.Digest)
	facts.add("Appended", e.AppendedAt)
	facts.add("Parked", e.ParkedAt)
	facts.add("Due", e.DueAt)
	facts.add("Closed", e.ClosedAt)
	p.table(facts)
	printFailures(p, e.History)
	if e.Message != nil {
		p.heading("Message")
		printContent(p, e.Message.Headers, e.Message.Body)
	}
	if e.Repair != nil {
		p.heading("Repair (version %d)", cmp.Or(e.Repair.Version, e.EventVersion))
		printContent(p, e.Repair.Headers, e.Repair.Body)
	}
	if e.AheadCount > 0 {
		p.heading("%s ahead of it in its stream", count(e.AheadCount, "letter"))
		p.table(letterTable(e.Ahead))
	}
	if e.BehindCount > 0 {
		p.heading("%s behind it in its stream", count(e.BehindCount, "letter"))
		p.table(letterTable(e.Behind))
	}
	if len(e.Trail) > 0 {
		p.heading("Decisions")
		p.table(auditTable(e.Trail))
	}
}

// printFailures folds each run of identical failures into one.
func printFailures(p printer, history []deadletter.Attempt) {
	if len(history) > 0 {
		p.heading("Failures")
	}
	for len(history) > 0 {
		first, n := history[0], 1
		for n < len(history) && history[n].Cause == first.Cause && history[n].Error == first.Error {
			n++
		}
		var repeats string
		if n > 1 {
			repeats = fmt.Sprintf(", recorded %d times, last at %s", n, stamp(history[n-1].At))
		}
		p.line("  %s %s%s", stamp(first.At), first.Cause, repeats)
		p.block("  | ", first.Error)
		history = history[n:]
	}
}

// latestError is the error behind a letter's present cause, if it has one.
func latestError(e deadletter.Evidence) string {
	if n := len(e.History); n > 0 && e.History[n-1].Cause == e.Cause {
		return e.History[n-1].Error
	}
	return ""
}

// awaitedMarker explains a waive that the relay has yet to finish, and is empty for any other letter.
func awaitedMarker(e deadletter.Evidence) string {
	if e.Owner != deadletter.RelayOwner || e.Request != deadletter.ActionWaive {
		return ""
	}
	note := fmt.Sprintf("The waive waits for the relay to publish its marker to topic %q", e.Stream.Topic)
	if e.AheadCount > 0 {
		note += ", after the " + count(e.AheadCount, "letter") + " ahead of it"
	}
	if failure := latestError(e); failure != "" {
		note += ". The relay's latest error: " + failure
	}
	return note + "."
}

func printContent(p printer, headers map[string]string, body []byte) {
	for _, name := range slices.Sorted(maps.Keys(headers)) {
		p.line("  %s: %s", name, headers[name])
	}
	p.block("  | ", string(body[:min(len(body), shownBytes)]))
	if len(body) > shownBytes {
		p.line("  (%d bytes in all: see --save-body or --json)", len(body))
	}
}

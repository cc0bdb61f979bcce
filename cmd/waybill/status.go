package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

const (
	// screenRows keeps a status within one screen.
	screenRows = 8
	// tooLong is the age from which waiting is a problem.
	tooLong = 5 * time.Minute
)

type status struct {
	Database string `json:"database"`
	// Error says why the rest is missing.
	Error    string    `json:"error,omitzero"`
	Problems []problem `json:"problems"`
	// Retries are causes that are too young to be problems.
	Retries   []problem          `json:"retries,omitzero"`
	Outbox    *outbox.Status     `json:"outbox,omitzero"`
	Consumers []inbox.Status     `json:"consumers,omitzero"`
	Letters   deadletter.Summary `json:"letters,omitzero"`
}

type problem struct {
	What   string `json:"what"`
	Advice string `json:"advice"`
}

func (a *app) statusCommand() *cobra.Command {
	var tenant string
	cmd := command("status", "Show which tenant is stuck, why, and what to do\n\nIt takes several databases, and exits with 3 if anything needs attention.",
		cobra.NoArgs, func(ctx context.Context, _ []string) error {
			databases, err := a.connect(ctx)
			if err != nil {
				return err
			}
			var statuses []status
			var failure, attention error
			for _, db := range databases {
				s, err := a.status(ctx, db, tenant)
				if err != nil {
					s = status{Database: db.name, Error: err.Error()}
				}
				statuses = append(statuses, s)
				failure, attention = cmp.Or(failure, err), cmp.Or(attention, attentionIf(len(s.Problems) > 0))
			}
			return cmp.Or(a.report(statuses, func() {
				for i, s := range statuses {
					if i > 0 {
						a.out.line("")
					}
					s.print(a.out, len(a.urls)+len(a.schemas) > 0)
				}
			}), failure, attention)
		})
	tenantFlag(cmd, &tenant)
	return cmd
}

func (a *app) status(ctx context.Context, db *database, tenant string) (s status, err error) {
	s.Database = db.name
	if err := db.need(partLetters); err != nil {
		return s, err
	}
	if s.Letters, err = db.registry.Summary(ctx, a.actor, tenant); err == nil && db.has(partOutbox) {
		s.Outbox = &outbox.Status{}
		*s.Outbox, err = db.outbox.Status(ctx, a.actor, tenant)
	}
	if err == nil && db.has(partInbox) {
		s.Consumers, err = db.inbox.Status(ctx, a.actor, tenant)
		s.Consumers = append([]inbox.Status{}, s.Consumers...)
	}
	lasting, retries := s.letterProblems()
	s.Problems, s.Retries = slices.Concat(relayProblems(s.Outbox), consumerProblems(s.Consumers), lasting), retries
	s.Problems = append([]problem{}, s.Problems...)
	return s, err
}

func relayProblems(o *outbox.Status) (problems []problem) {
	if o == nil {
		return nil
	}
	late := lateSubscribers(o)
	switch {
	case !o.RelayLive:
		problems = append(problems, problem{"No relay is running.", "Start the producing service, and read its log. Nothing is lost meanwhile."})
	case len(late) > 0: // the relay waits for them
	case o.BacklogAge() > tooLong:
		problems = append(problems, problem{"The relay is " + age(o.At, o.OldestPendingAt) + " behind.", "Read the relay's log: the broker is probably down or slow."})
	case o.Approximate && o.Backlog == 0 && o.Parked == 0:
		problems = append(problems, problem{"The relay is too far behind to tell whether this tenant's events wait.", "Run waybill status without --tenant."})
	}
	// PostgreSQL hides the start of another role's transaction, and a young one is normal.
	if b := o.Blocker; b != nil && !b.Since.IsZero() && o.At.Sub(b.Since) > tooLong {
		who, cure := fmt.Sprintf("Process %d (%s, %s)", b.PID, b.Role, b.State), fmt.Sprintf("SELECT pg_terminate_backend(%d) rolls it back.", b.PID)
		if b.PreparedID != "" {
			who, cure = fmt.Sprintf("Prepared transaction %q", b.PreparedID), "ROLLBACK PREPARED or COMMIT PREPARED ends it."
		}
		problems = append(problems, problem{
			fmt.Sprintf("%s has appended and been open for %s, which keeps %s open.", who, age(o.At, b.Since), count(o.Holes, "hole")),
			"Have its owner finish it. " + cure})
	}
	return slices.Concat(problems, late, stuckRepublishes(o))
}

func consumerProblems(consumers []inbox.Status) (problems []problem) {
	for _, c := range consumers {
		name := shellWord(c.Consumer)
		if c.Replicas == 0 {
			problems = append(problems, problem{"Consumer " + c.Consumer + " is not running.", "Start it. If it is retired: waybill drop " + name})
		}
		if c.Replicas > 0 && !c.Paused && c.BacklogAge > tooLong {
			problems = append(problems, problem{
				fmt.Sprintf("Consumer %s has had events in its backlog for %s.", c.Consumer, spell(c.BacklogAge)),
				"They have not failed. If the backlog does not shrink, look for a slow handler, or add workers or replicas."})
		}
		if c.Paused {
			problems = append(problems, problem{"Consumer " + c.Consumer + " is paused.", "See why with waybill audit. Then: waybill resume " + name})
		}
		if n := len(c.PausedTenants); n > 0 {
			problems = append(problems, problem{
				fmt.Sprintf("Consumer %s is paused for %s: %s.", c.Consumer, count(n, "tenant"), strings.Join(c.PausedTenants[:min(n, screenRows)], ", ")),
				"See why with waybill audit. Then: waybill resume " + name + " --tenant " + shellWord(c.PausedTenants[0])})
		}
	}
	return problems
}

// letterProblems has one entry for each cause that will not pass soon by
// itself, and one for each other cause that is being retried.
func (s status) letterProblems() (lasting, retries []problem) {
	seen := map[deadletter.Cause]bool{deadletter.Behind: true, deadletter.Paused: true}
	pick := func(wanted func(deadletter.Group) bool) (problems []problem) {
		for _, g := range s.Letters.Groups {
			if !seen[g.Cause] && wanted(g) {
				seen[g.Cause] = true
				problems = append(problems, problem{string(g.Cause) + ": " + g.Cause.Meaning(), g.Cause.Advice()})
			}
		}
		return problems
	}
	lasting = pick(func(g deadletter.Group) bool {
		return g.State == deadletter.Quarantined || s.Letters.At.Sub(g.Oldest) > tooLong
	})
	return lasting, pick(func(g deadletter.Group) bool { return g.State == deadletter.Retrying })
}

// print cannot repeat the flags that named the database, since they may hold a password.
func (s status) print(p printer, namedByFlags bool) {
	if s.Error != "" {
		p.line("%s: could not be read", s.Database)
		p.block("  ", s.Error)
		return
	}
	l, verdict := s.Letters, "all is well"
	if len(s.Problems) > 0 {
		verdict = "needs attention"
	} else if l.Retrying > 0 {
		verdict = "still retrying"
	}
	p.line("%s: %s (%s, %d retrying, %d waiting)", s.Database, verdict, count(l.Quarantined, "dead letter"), l.Retrying, l.Waiting)
	p.table(s.owners())
	if len(l.Groups) > 0 {
		stuck := newTable("TENANT", "OWNER", "STATE", "CAUSE", "EVENTS", "OLDEST")
		for _, g := range l.Groups[:min(len(l.Groups), screenRows)] {
			stuck.add(cmp.Or(g.Tenant, "(unknown)"), g.Owner, g.State, g.Cause, g.Count, age(l.At, g.Oldest))
		}
		p.line("")
		p.table(stuck)
		if more := len(l.Groups) - screenRows; more > 0 {
			p.line("and %d more: narrow it with --tenant, or see all with --json", more)
		}
	}
	for i, problem := range slices.Concat(s.Problems, s.Retries) {
		if i == 0 {
			p.line("")
		}
		p.line("%s", problem.What)
		p.line("  %s", problem.Advice)
	}
	if len(l.Groups) > 0 {
		first := l.Groups[0]
		next := "waybill dead-letters list --state " + string(first.State) + " --cause " + string(first.Cause)
		if first.Tenant != "" {
			next += " --tenant " + shellWord(first.Tenant)
		}
		if p.heading("Next: %s", next); namedByFlags {
			p.line("  Add the --database and --schema that you gave for %s.", s.Database)
		}
	}
}

// owners has a row for the relay and for each consumer.
func (s status) owners() (rows table) {
	if o := s.Outbox; o == nil {
		rows.add("  outbox", "none in this database")
	} else {
		text := "no relay"
		if o.RelayLive {
			text = "relay running"
		}
		if text += ", "; o.Approximate {
			text += "about "
		}
		if text += fmt.Sprintf("%d pending", o.Backlog); !o.OldestPendingAt.IsZero() {
			text += ", oldest " + age(o.At, o.OldestPendingAt)
		}
		if !o.LastPublishedAt.IsZero() {
			text += ", last published " + age(o.At, o.LastPublishedAt) + " ago"
		}
		if o.Holes > 0 {
			text += ", " + count(o.Holes, "hole")
		}
		rows.add("  outbox", text)
		for _, s := range o.Subscribers {
			rows.add("  reader", describeSubscriber(o, s))
		}
		for _, r := range o.Republishes {
			if r.FinishedAt.IsZero() {
				rows.add("  republish", fmt.Sprintf("%d of %d, request %s", r.Published, r.Events, r.ID))
			}
		}
	}
	if s.Consumers == nil {
		rows.add("  inbox", "none in this database")
	} else if len(s.Consumers) == 0 {
		rows.add("  inbox", "no consumer has run yet")
	}
	for _, c := range s.Consumers {
		text := count(c.Replicas, "replica") + workInHand(c)
		if !c.LastAppliedAt.IsZero() {
			text += fmt.Sprintf(", last applied %s ago, lag %s, %s", age(s.Letters.At, c.LastAppliedAt), c.Lag.Round(time.Millisecond), count(c.Duplicates, "duplicate"))
		}
		rows.add("  "+c.Consumer, text)
	}
	return rows
}

func workInHand(c inbox.Status) (text string) {
	if c.Backlog > 0 {
		if text = ", "; c.Approximate {
			text += "over "
		}
		text += fmt.Sprintf("%d in the backlog, oldest %s", c.Backlog, spell(c.BacklogAge))
	}
	if c.Calls > 0 {
		text += ", " + count(c.Calls, "call") + " running"
	}
	return text
}

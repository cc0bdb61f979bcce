package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// sighting is what one database knows of an event.
type sighting struct {
	Database    string              `json:"database"`
	Publication *outbox.Publication `json:"publication,omitzero"`
	Receipts    []inbox.Receipt     `json:"receipts,omitempty"`
	Letters     []deadletter.Letter `json:"letters,omitempty"`
	// Backlog has the consumers that have set the event aside, and have no other record of it.
	Backlog []inbox.BacklogEntry `json:"backlog,omitempty"`
	// Unseen is the consumers of the event's topic that have no record of it.
	Unseen []string `json:"unseen,omitempty"`

	consumers []inbox.Status
	// owners has whose event each record is about.
	owners []owner
}

// owner is what an event ID is unique within. Empty text is unknown, or matches all.
type owner struct{ tenant, source string }

func (a *app) traceCommand() *cobra.Command {
	var only owner
	cmd := command("trace EVENT_ID", "Follow one event through the given databases\n\nIt exits with 3 if the event has not arrived everywhere.",
		cobra.ExactArgs(1), func(ctx context.Context, args []string) error {
			databases, err := a.all(ctx)
			if err != nil {
				return err
			}
			path := make([]sighting, len(databases))
			for i, db := range databases {
				if path[i], err = a.sight(ctx, db, only, args[0]); err != nil {
					return fmt.Errorf("database %s: %w", db.name, err)
				}
			}
			if owners := ownersOf(path); len(owners) > 1 {
				return usage("%d events have this ID. Choose one: %s", len(owners), strings.Join(owners[:min(len(owners), screenRows)], ", or "))
			}
			origin, topic := originOf(path)
			for i := range path {
				path[i].findUnseen(topic)
			}
			steps, complete := stepsOf(path)
			if len(steps) == 1 {
				return fmt.Errorf("no given database knows event %q: it never committed, it was pruned, or its --database is missing", args[0])
			}
			if err := a.report(path, func() {
				a.out.line("Event %s: %s", args[0], origin)
				a.out.table(steps)
			}); err != nil {
				return err
			}
			return attentionIf(!complete)
		})
	tenantFlag(cmd, &only.tenant)
	cmd.Flags().StringVar(&only.source, "source", "", "only this producing service")
	return cmd
}

func (a *app) sight(ctx context.Context, db *database, only owner, eventID string) (s sighting, err error) {
	s.Database = db.name
	publications, err := a.publicationsOf(ctx, db, only.tenant, eventID)
	if err != nil {
		return s, err
	}
	for _, p := range publications {
		if only.source == "" || only.source == p.Event.Source {
			s.Publication, s.owners = &p, append(s.owners, owner{p.Event.TenantID, p.Event.Source})
		}
	}
	// The backlog is read first, so that an event that leaves it meanwhile is still seen.
	var backlog []inbox.BacklogEntry
	if db.has(partInbox) {
		if backlog, err = db.inbox.InBacklog(ctx, a.actor, only.tenant, eventID); err != nil {
			return s, err
		}
	}
	filter := deadletter.Filter{Tenant: only.tenant, Source: only.source, EventID: eventID}
	listing, err := db.registry.List(ctx, a.actor, filter, deadletter.Page{Limit: 1000})
	for _, l := range listing.Letters {
		s.owners = append(s.owners, owner{l.Stream.Tenant, l.Stream.Source})
	}
	if s.Letters = listing.Letters; err != nil || !db.has(partInbox) {
		return s, err
	}
	receipts, err := db.inbox.Receipts(ctx, a.actor, only.tenant, eventID)
	if err != nil {
		return s, err
	}
	for _, r := range receipts {
		if only.source == "" || only.source == r.Source {
			s.Receipts, s.owners = append(s.Receipts, r), append(s.owners, owner{r.TenantID, r.Source})
		}
	}
	for _, e := range backlog {
		if only.source == "" || only.source == e.Stream.Source {
			if s.owners = append(s.owners, owner{e.Stream.Tenant, e.Stream.Source}); !s.hasRecordAt(e.Consumer) {
				s.Backlog = append(s.Backlog, e)
			}
		}
	}
	s.consumers, err = db.inbox.Status(ctx, a.actor, only.tenant)
	return s, err
}

func (a *app) publicationsOf(ctx context.Context, db *database, tenant, eventID string) ([]outbox.Publication, error) {
	if !db.has(partOutbox) {
		return nil, nil
	}
	found, err := db.outbox.Publication(ctx, a.actor, tenant, eventID)
	if several, ok := errors.AsType[*outbox.AmbiguousIDError](err); ok {
		return several.Matches, nil
	} else if errors.Is(err, outbox.ErrNotFound) {
		return nil, nil
	}
	return []outbox.Publication{found}, err
}

// ownersOf returns the flags that choose each of the events that were seen.
func ownersOf(path []sighting) (flags []string) {
	for _, s := range path {
		for _, o := range s.owners {
			if o.tenant != "" && o.source != "" {
				flags = append(flags, "--tenant "+shellWord(o.tenant)+" --source "+shellWord(o.source))
			}
		}
	}
	slices.Sort(flags)
	return slices.Compact(flags)
}

func originOf(path []sighting) (description, topic string) {
	description = "no given outbox has it"
	for _, s := range path {
		if s.Publication != nil {
			e := s.Publication.Event
			return fmt.Sprintf("%s v%d, number %d of %s, trace %s", e.EventType, e.EventVersion, e.AggregateSequence, e.Stream(), e.TraceID), e.Topic
		}
		if len(s.Letters) > 0 {
			topic = s.Letters[0].Stream.Topic
		} else if len(s.Backlog) > 0 {
			topic = s.Backlog[0].Stream.Topic
		}
	}
	return description, topic
}

func (s *sighting) findUnseen(topic string) {
	for _, c := range s.consumers {
		if slices.Contains(c.Topics, topic) && !s.hasRecordAt(c.Consumer) {
			s.Unseen = append(s.Unseen, c.Consumer)
		}
	}
}

func (s *sighting) hasRecordAt(consumer string) bool {
	return slices.ContainsFunc(s.Receipts, func(r inbox.Receipt) bool { return r.Consumer == consumer }) ||
		slices.ContainsFunc(s.Letters, func(l deadletter.Letter) bool { return l.Owner == consumer }) ||
		slices.ContainsFunc(s.Backlog, func(e inbox.BacklogEntry) bool { return e.Consumer == consumer })
}

// stepsOf puts the path in the order of time, with what has not happened last.
func stepsOf(path []sighting) (steps table, complete bool) {
	type step struct {
		at                          time.Time
		database, who, what, detail string
	}
	var done, awaited []step
	complete = true
	for _, s := range path {
		if p := s.Publication; p != nil {
			done = append(done, step{p.Event.AppendedAt, s.Database, p.Event.Source, "appended", fmt.Sprint("outbox position ", p.Position)})
			if p.State == outbox.Pending {
				awaited = append(awaited, step{database: s.Database, who: deadletter.RelayOwner, what: "pending"})
			} else if !p.PublishedAt.IsZero() {
				done = append(done, step{p.PublishedAt, s.Database, deadletter.RelayOwner, string(p.State), "broker message " + p.BrokerMessageID})
			}
		}
		for _, e := range s.Backlog {
			done = append(done, step{e.StoredAt, s.Database, e.Consumer, "set aside", "it is in the backlog, waiting or running"})
			complete = false
		}
		for _, l := range s.Letters {
			done = append(done, step{l.ParkedAt, s.Database, l.Owner, "parked", fmt.Sprintf("%s, now %s: letter %s", l.Cause, stateOf(l), l.ID)})
			complete = complete && !l.State.Open()
		}
		for _, r := range s.Receipts {
			done = append(done, step{r.AppliedAt, s.Database, r.Consumer, string(r.Result), fmt.Sprint("its stream stands at ", r.Position)})
		}
		for _, consumer := range s.Unseen {
			awaited = append(awaited, step{database: s.Database, who: consumer, what: "no record", detail: "not delivered, superseded, or its receipt was pruned"})
		}
	}
	slices.SortStableFunc(done, func(a, b step) int { return a.at.Compare(b.at) })
	steps = newTable("AT", "DATABASE", "WHO", "WHAT", "DETAIL")
	for _, s := range slices.Concat(done, awaited) {
		steps.add(s.at, s.database, s.who, s.what, s.detail)
	}
	return steps, complete && len(awaited) == 0
}

package main

import (
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/spelling"
)

const day = 24 * time.Hour

// parsed is a flag that a function reads.
type parsed[T any] struct {
	into       *T
	parse      func(string) (T, error)
	kind, text string
}

func (p *parsed[T]) String() string { return p.text }
func (p *parsed[T]) Type() string   { return p.kind }

func (p *parsed[T]) Set(text string) (err error) {
	p.text = text
	*p.into, err = p.parse(strings.TrimSpace(text))
	return err
}

func durationFlag(cmd *cobra.Command, into *time.Duration, name, initial, help string) {
	flag := &parsed[time.Duration]{into: into, parse: spelling.Duration, kind: "duration"}
	cobra.CheckErr(flag.Set(initial))
	cmd.Flags().Var(flag, name, help)
}

func periodFlags(cmd *cobra.Command, since, until *time.Time, what string) {
	parse := func(text string) (time.Time, error) { return spelling.Time(text, time.Now()) }
	cmd.Flags().Var(&parsed[time.Time]{into: since, parse: parse, kind: "time"}, "since", what+` at or after this time, such as 2h or "2026-03-01 15:04" (UTC)`)
	cmd.Flags().Var(&parsed[time.Time]{into: until, parse: parse, kind: "time"}, "until", what+" before this time")
}

func tenantFlag(cmd *cobra.Command, tenant *string) {
	cmd.Flags().StringVarP(tenant, "tenant", "t", "", "only this tenant")
}

func streamFlags(cmd *cobra.Command, source, topic, tenant, aggregate *string) {
	tenantFlag(cmd, tenant)
	cmd.Flags().StringVar(source, "source", "", "only this producing service")
	cmd.Flags().StringVar(topic, "topic", "", "only this topic")
	cmd.Flags().StringVar(aggregate, "aggregate", "", "only this aggregate ID")
}

func filterFlags(cmd *cobra.Command, f *deadletter.Filter) {
	flags := cmd.Flags()
	streamFlags(cmd, &f.Source, &f.Topic, &f.Tenant, &f.Aggregate)
	periodFlags(cmd, &f.Since, &f.Until, "parked")
	flags.StringVar(&f.Owner, "owner", "", `only this consumer, or "relay"`)
	flags.StringVar(&f.EventID, "event", "", "only this event ID")
	flags.StringVar(&f.EventType, "type", "", "only this event type")
	flags.Var(&parsed[deadletter.Cause]{into: &f.Cause, parse: spelling.Cause, kind: "cause"}, "cause", "only this cause, such as sequence-gap")
	flags.Var(&parsed[[]deadletter.State]{into: &f.States, parse: spelling.States, kind: "states"}, "state",
		"quarantined (the default), retrying, waiting, resolved, waived, open or all; several with commas")
}

func pageFlags(cmd *cobra.Command, page *deadletter.Page) {
	cmd.Flags().IntVarP(&page.Limit, "limit", "n", 50, "how many to show, up to 1000")
	cmd.Flags().StringVar(&page.After, "after", "", "the `cursor` that the page before ended with")
}

func (a *app) mentionNextPage(next string) {
	if next != "" {
		a.log.line("There are more: add --after %s", shellWord(next))
	}
}

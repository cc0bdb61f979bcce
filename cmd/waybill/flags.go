package main

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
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
	flag := &parsed[time.Duration]{into: into, parse: parseDuration, kind: "duration"}
	cobra.CheckErr(flag.Set(initial))
	cmd.Flags().Var(flag, name, help)
}

func periodFlags(cmd *cobra.Command, since, until *time.Time, what string) {
	parse := func(text string) (time.Time, error) { return parseTime(text, time.Now()) }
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

var (
	durationTerm  = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([a-z]+)[ ,]*`)
	durationUnits = map[string]time.Duration{
		"ms": time.Millisecond, "s": time.Second, "sec": time.Second, "second": time.Second,
		"m": time.Minute, "min": time.Minute, "minute": time.Minute, "h": time.Hour, "hr": time.Hour, "hour": time.Hour,
		"d": day, "day": day, "w": 7 * day, "week": 7 * day,
	}
	errDuration = errors.New(`write it like 90s, 1h30m or "7 days", up to 100 years`)
)

func parseDuration(text string) (time.Duration, error) {
	if text == "0" {
		return 0, nil
	}
	var total float64
	for text = strings.ToLower(text); ; {
		term := durationTerm.FindStringSubmatch(text)
		if term == nil {
			return 0, errDuration
		}
		unit, known := durationUnits[term[2]]
		if !known {
			unit, known = durationUnits[strings.TrimSuffix(term[2], "s")]
		}
		number, err := strconv.ParseFloat(term[1], 64)
		if total += number * float64(unit); err != nil || !known || total > float64(36500*day) {
			return 0, errDuration
		}
		if text = text[len(term[0]):]; text == "" {
			return time.Duration(total), nil
		}
	}
}

// parseTime takes a time as people, psql, Go and date(1) write it. With no zone it is UTC, as all output is.
func parseTime(text string, now time.Time) (time.Time, error) {
	text = strings.ToUpper(text)
	switch text {
	case "NOW":
		return now, nil
	case "TODAY":
		return now.Truncate(day), nil
	case "YESTERDAY":
		return now.Truncate(day).Add(-day), nil
	}
	if seconds, err := strconv.ParseInt(strings.TrimPrefix(text, "@"), 10, 64); err == nil && seconds >= 1e9 && seconds < 1e10 {
		return time.Unix(seconds, 0), nil
	}
	if ago, err := parseDuration(strings.TrimPrefix(strings.TrimSuffix(text, " AGO"), "-")); err == nil {
		return now.Add(-ago), nil
	}
	for _, clock := range []string{"", "T15:04:05", " 15:04:05", "T15:04", " 15:04"} {
		// A zone's abbreviation alone is ambiguous, so only UTC's are taken.
		for _, zone := range []string{"", "Z07:00", "Z0700", "Z07", " Z07:00", " Z0700", " -0700 MST", " UTC", " GMT"} {
			if t, err := time.Parse(time.DateOnly+clock+zone, text); err == nil {
				return t, nil
			}
		}
	}
	return time.Time{}, errors.New(`write it like 2026-03-01T15:04:05Z, "2026-03-01 15:04", yesterday, or "2h ago"`)
}

// letters drops the case and the separators that people vary.
func letters(text string) string {
	return strings.NewReplacer("_", "", "-", "", " ", "").Replace(strings.ToLower(text))
}

func parseCause(text string) (deadletter.Cause, error) {
	for _, cause := range deadletter.Causes() {
		if letters(string(cause)) == letters(text) {
			return cause, nil
		}
	}
	return "", fmt.Errorf("the causes are %v", deadletter.Causes())
}

func parseStates(text string) (states []deadletter.State, err error) {
	groups := map[string][]deadletter.State{"all": deadletter.States(), "open": deadletter.OpenStates(), "dead": {deadletter.Quarantined}}
	for _, state := range deadletter.States() {
		groups[string(state)] = []deadletter.State{state}
	}
	for name := range strings.SplitSeq(text, ",") {
		group, known := groups[letters(name)]
		if !known {
			return nil, fmt.Errorf("the states are %v, open and all", deadletter.States())
		}
		states = append(states, group...)
	}
	return states, nil
}

func filterFlags(cmd *cobra.Command, f *deadletter.Filter) {
	flags := cmd.Flags()
	streamFlags(cmd, &f.Source, &f.Topic, &f.Tenant, &f.Aggregate)
	periodFlags(cmd, &f.Since, &f.Until, "parked")
	flags.StringVar(&f.Owner, "owner", "", `only this consumer, or "relay"`)
	flags.StringVar(&f.EventID, "event", "", "only this event ID")
	flags.StringVar(&f.EventType, "type", "", "only this event type")
	flags.Var(&parsed[deadletter.Cause]{into: &f.Cause, parse: parseCause, kind: "cause"}, "cause", "only this cause, such as sequence-gap")
	flags.Var(&parsed[[]deadletter.State]{into: &f.States, parse: parseStates, kind: "states"}, "state",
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

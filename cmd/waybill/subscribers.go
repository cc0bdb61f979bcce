package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/parcelflow/waybill/outbox"
)

// lateSubscribers names the consumers with no broker that retention is waiting for.
func lateSubscribers(o *outbox.Status) (problems []problem) {
	for _, s := range o.Subscribers {
		if s.OldestUnreadAt.IsZero() || s.Live && o.At.Sub(s.OldestUnreadAt) <= tooLong {
			continue
		}
		what := fmt.Sprintf("Consumer %s is %s behind in the outbox, which keeps its events meanwhile.", nameSubscriber(o, s), age(o.At, s.OldestUnreadAt))
		if s.Live {
			problems = append(problems, problem{what, "Read its log: it is catching up or paused, or its database is down."})
			continue
		}
		drop := "waybill drop " + shellWord(s.Consumer)
		if hasNamesake(o, s) {
			drop += " --outbox-only"
		}
		problems = append(problems, problem{what, "Nothing is reading for it. Start it, and check its database. If it is retired: " + drop})
	}
	return problems
}

func describeSubscriber(o *outbox.Status, s outbox.Subscriber) string {
	text := nameSubscriber(o, s) + " of " + strings.Join(s.Topics, ", ")
	if !s.Live {
		text += ": not reading"
	} else {
		text += ": reading"
	}
	if s.OldestUnreadAt.IsZero() {
		return text + ", caught up"
	}
	return text + ", " + age(o.At, s.OldestUnreadAt) + " behind"
}

func nameSubscriber(o *outbox.Status, s outbox.Subscriber) string {
	if hasNamesake(o, s) && s.Inbox != "" {
		return s.Consumer + " (" + s.Inbox + ")"
	}
	return s.Consumer
}

func hasNamesake(o *outbox.Status, s outbox.Subscriber) bool {
	return slices.ContainsFunc(o.Subscribers, func(other outbox.Subscriber) bool { return other.Consumer == s.Consumer && other.Inbox != s.Inbox })
}

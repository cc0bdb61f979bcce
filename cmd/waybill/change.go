package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/user"
	"strings"

	"github.com/spf13/cobra"

	"github.com/parcelflow/waybill/deadletter"
)

func defaultActor() string {
	var login string
	if current, err := user.Current(); err == nil {
		login = current.Username
	}
	return cmp.Or(os.Getenv("WAYBILL_ACTOR"), os.Getenv("SUDO_USER"), login, "unknown")
}

// change is what every command that changes something is told.
type change struct {
	*app
	reason      string
	dryRun, yes bool
	needsReason bool
}

// flags adds the flags of a change. One that destroys needs a reason.
func (c *change) flags(cmd *cobra.Command, destroys bool) {
	c.needsReason = destroys
	help := "why, for the audit trail"
	if destroys {
		help += " (required)"
	}
	cmd.Flags().StringVarP(&c.reason, "reason", "r", "", help)
	cmd.Flags().BoolVar(&c.dryRun, "dry-run", false, "say what would happen, and change nothing")
	cmd.Flags().BoolVarP(&c.yes, "yes", "y", false, "do not ask for confirmation")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if c.needsReason && c.reason == "" && !c.dryRun {
			return usage("%s needs --reason, for the audit trail", cmd.Name())
		}
		return nil
	}
}

func (c *change) decision() deadletter.Decision {
	return deadletter.Decision{Actor: c.actor, Reason: c.reason}
}

// preview is the decision of a call that only counts.
func (c *change) preview() deadletter.Decision {
	return deadletter.Decision{Actor: c.actor, Reason: cmp.Or(c.reason, "dry run")}
}

// plan is a change that has not been made.
type plan struct {
	DryRun bool   `json:"dryRun"`
	Would  string `json:"would"`
	Counts any    `json:"counts,omitempty"`
	// harmless spares the question.
	harmless bool
}

// carryOut reports the plan in a dry run. Otherwise it acts, once that is confirmed.
func (c *change) carryOut(ctx context.Context, p plan, act func() error) error {
	if p.DryRun = c.dryRun; p.DryRun {
		return c.report(p, func() { c.out.line("Would %s.", p.Would) })
	}
	if c.yes || p.harmless {
		return act()
	}
	fmt.Fprintf(c.log.w, "This will %s. Go on? [y/N] ", visible(p.Would))
	answers := make(chan string, 1)
	go func() {
		answer, _ := bufio.NewReader(c.in).ReadString('\n') // no answer is no
		answers <- strings.ToLower(strings.TrimSpace(answer))
	}()
	select {
	case answer := <-answers:
		if answer == "y" || answer == "yes" {
			return act()
		}
	case <-ctx.Done():
	}
	c.log.line("")
	return errors.New("not confirmed, so nothing was changed: answer y, or pass --yes")
}

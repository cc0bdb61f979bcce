// Package retention has the default windows of the outbox and the inbox, and
// the rule that ties them together.
package retention

import (
	"fmt"
	"time"
)

const day = 24 * time.Hour

const (
	// ReplayWindow is how long the outbox keeps a published event.
	ReplayWindow = 7 * day
	// Receipts is how long a consumer remembers an applied event.
	Receipts = 30 * day
	// ClosedLetters is how long a resolved or waived letter keeps its content.
	ClosedLetters = 7 * day
)

// Check refuses windows under which a republished event could arrive after its
// receipt has gone.
func Check(replayWindow, receipts time.Duration) error {
	if receipts <= replayWindow {
		return fmt.Errorf("receipts (kept for %s) must outlive the replay window (%s), or a republished event is not recognised", receipts, replayWindow)
	}
	return nil
}

package observe

import (
	"context"
	"log/slog"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

// announce tells of a newly parked event.
func (o *Observer) announce(ctx context.Context, step *decide.Step) {
	row := &step.Change.Row
	switch {
	case step.Quarantines() && row.Cause == deadletter.SequenceGap:
		o.logLetter(ctx, slog.LevelInfo, "event quarantined", row.Notice()) // routine on a broker that keeps no order
	case step.Quarantines():
		o.logLetter(ctx, slog.LevelWarn, "event quarantined", row.Notice())
	// Once for each event, and an outage has a line of its own.
	case step.Verdict.Result == work.Retrying && row.Attempts+row.Deferrals == 1 && row.Cause != deadletter.Outage:
		o.logLetter(ctx, slog.LevelWarn, "a handler failed and will be retried; its error is in the letter", row.Notice())
	}
}

func (o *Observer) logLetter(ctx context.Context, level slog.Level, message string, n deadletter.Notice) {
	o.logger.Log(ctx, level, message,
		"cause", n.Cause, "letter", n.LetterID, "stream", n.Stream.String(), "sequence", n.Sequence, "event", n.EventID)
}

// OutageBegan tells that e's handler keeps failing.
func (o *Observer) OutageBegan(ctx context.Context, e *work.Event) {
	o.logger.WarnContext(ctx, "a handler keeps failing: its retries slow down and spend no attempts until it succeeds",
		"type", e.EventType, "tenant", e.TenantID)
}

// GroupFailed tells that a shared transaction was rolled back.
func (o *Observer) GroupFailed(ctx context.Context, events int, sqlstate string) {
	o.logger.DebugContext(ctx, "a shared transaction failed, and its events run one by one", "events", events, "sqlstate", sqlstate)
}

// HookFailed tells that OnQuarantine panicked or did not return.
func (o *Observer) HookFailed(ctx context.Context, n deadletter.Notice, err error) {
	o.logger.ErrorContext(ctx, "OnQuarantine failed", "letter", n.LetterID, "error", err)
}

// FoundDead tells that a replica has died.
func (o *Observer) FoundDead(ctx context.Context) {
	o.logger.WarnContext(ctx, "a replica did not stop cleanly: runs are recorded for a while, in case an event kills the process")
}

// Warn logs an error of the consumer's own, unless a shutdown explains it.
func (o *Observer) Warn(ctx context.Context, what string, err error) {
	if err != nil && ctx.Err() == nil {
		o.logger.WarnContext(ctx, "could not "+what+"; will try again", "error", err)
	}
}

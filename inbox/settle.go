package inbox

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/parcelflow/waybill/deadletter"
)

// settle follows a commit.
func (w *worker) settle(ctx context.Context, g *group) {
	for i := range g.steps[:g.done] {
		s := &g.steps[i]
		if s.verdict.cause == deadletter.Running && !s.verdict.leaveAlone {
			w.holdLease(s)
			continue
		}
		s.leased = false
		s.outcome = Outcome{Result: s.verdict.result, Err: cmp.Or(s.malformed, s.failure)}
		if s.verdict.result.isParked() {
			s.outcome.Cause, s.outcome.LetterID = s.verdict.cause, s.letterID.String()
		}
		if s.verdict.result == Applied || s.verdict.result == Rejected {
			w.outages.succeeded(s.delivery)
		}
		if s.isNews && s.verdict.result.isParked() {
			w.announce(ctx, s)
		}
	}
	w.telemetry.record(ctx, g.steps[:g.done])
	if len(g.woken) > 0 {
		w.job.noteWoken(g.woken)
	}
}

// announce tells of a newly parked event. Error text can quote personal data,
// so it stays in the letter, where erasure and expiry reach it.
func (w *worker) announce(ctx context.Context, s *step) {
	notice := s.change.Row.Notice()
	log := func(level slog.Level, message string) {
		w.config.Logger.Log(ctx, level, message, "cause", notice.Cause, "letter", notice.LetterID,
			"stream", notice.Stream.String(), "sequence", notice.Sequence, "event", notice.EventID)
	}
	switch s.verdict.result {
	case Retrying:
		w.pokeIn(s.verdict.dueIn)
		// Once for each event, and an outage has a line of its own.
		if row := &s.change.Row; s.failure != nil && row.Attempts+row.Deferrals == 1 && row.Cause != deadletter.Outage {
			log(slog.LevelWarn, "a handler failed and will be retried; its error is in the letter")
		}
	case Quarantined:
		level := slog.LevelWarn
		if notice.Cause == deadletter.SequenceGap {
			level = slog.LevelInfo // routine on a broker that keeps no order
		}
		log(level, "event quarantined")
		if w.config.OnQuarantine != nil {
			w.notices = append(w.notices, notice)
		}
	}
}

package console

import (
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
)

// bulk is a decision on the selected letters, or else on all that match the query.
type bulk struct {
	frame
	Database string
	Action   deadletter.Action
	Selected []string
	Filter   deadletter.Filter
	deadletter.BulkResult
	// Target is where the confirmation is posted.
	Target string
}

func (r *request) bulk() (*database, bulk, error) {
	db, err := r.database()
	if err != nil {
		return nil, bulk{}, err
	}
	if err := r.ParseForm(); err != nil {
		return nil, bulk{}, audit.Invalid("%w", err)
	}
	action, scope, _ := strings.Cut(r.PostForm.Get("do"), " ")
	b := bulk{frame: r.frame(capital(action)+" letters", "letters"), Database: db.Name, Action: deadletter.Action(action)}
	if b.Action != deadletter.ActionReplay && b.Action != deadletter.ActionWaive {
		return nil, b, errBulkAction
	}
	if scope != "matching" {
		b.Selected = r.PostForm["id"]
		b.Matched = int64(len(b.Selected))
		if b.Matched == 0 || b.Matched > 1000 {
			return nil, b, audit.Invalid("select from 1 to 1,000 letters, or act on all that match")
		}
	}
	b.Filter, err = r.filter()
	return db, b, err
}

// confirmPage changes nothing. It shows what a bulk decision would touch.
func confirmPage(w http.ResponseWriter, r *request) error {
	_, b, err := r.bulk()
	if err != nil {
		return err
	}
	b.Target = r.relink("bulk")
	if b.Selected == nil {
		if b.BulkResult, err = r.decideMatching(b.Action, "", true); err != nil {
			return err
		}
		// The user agrees to what was counted, not to what is parked, is quarantined or grows old enough while they read.
		until := b.Filter.Until
		if until.IsZero() || until.After(b.Start) {
			until = b.Start
		}
		b.Target = r.relink("bulk", "until", until.Format(time.RFC3339Nano))
	}
	return render(w, http.StatusOK, "confirm.html", b)
}

func bulkForm(w http.ResponseWriter, r *request) error {
	db, b, err := r.bulk()
	if err != nil {
		return err
	}
	reason := r.PostForm.Get("reason")
	if b.Selected == nil {
		if b.BulkResult, err = r.decideMatching(b.Action, reason, false); err != nil {
			return err
		}
	}
	for _, id := range b.Selected {
		_, err := db.decide(r.Context(), r.decision(reason), b.Action, id, deadletter.Repair{})
		_, conflict := errors.AsType[*deadletter.ConflictError](err)
		switch {
		case err == nil:
			b.Requested++
		// A letter that went on and was forgotten is a denial to a tenant's responder.
		case !conflict && !errors.Is(err, deadletter.ErrNotFound) && !errors.Is(err, deadletter.ErrDenied):
			return err
		}
	}
	return render(w, http.StatusOK, "requested.html", b)
}

package console

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/spelling"
)

// outcomePatience is how long a click waits for the owner, so that the next
// page can usually say what came of it.
const outcomePatience = 3 * time.Second

func (r *request) evidence() (*database, deadletter.Evidence, error) {
	db, err := r.database()
	if err != nil {
		return nil, deadletter.Evidence{}, err
	}
	evidence, err := db.registry.Evidence(r.Context(), r.user.Actor, r.param("id"))
	return db, evidence, err
}

type letterView struct {
	frame
	deadletter.Evidence
	Database string
	Picture  []cell
}

func letterPage(w http.ResponseWriter, r *request) error {
	db, e, err := r.evidence()
	if err != nil {
		return err
	}
	// The backlog is read first, so that an event that leaves it meanwhile counts as passed.
	backlog, err := db.backlog(r.Context(), e)
	if err != nil {
		return err
	}
	passed, err := db.passed(r.Context(), r.user.Actor, e)
	if err != nil {
		return err
	}
	return render(w, http.StatusOK, "letter.html", letterView{
		frame: r.frame(cmp.Or(e.EventType, "Unreadable message"), "letters"), Evidence: e, Database: db.Name,
		Picture: picture(e, passed, backlog),
	})
}

func (v letterView) Payload() payload { return showPayload(v.Message.Body) }

func (v letterView) RepairedPayload() payload { return showPayload(v.Repair.Body) }

// LastError is the first thing that a responder wants to read.
func (v letterView) LastError() string {
	if len(v.History) == 0 {
		return ""
	}
	return v.History[len(v.History)-1].Error
}

// Outcome returns what came of the decision that led to this page, if anything has.
func (v letterView) Outcome() (outcome string) {
	for _, entry := range v.Trail {
		if entry.Action == deadletter.ActionOutcome && entry.ReplayID == v.Param("replayId") {
			outcome = entry.Outcome
		}
	}
	return outcome
}

// Draft returns the text that the repair form starts from, or nil if the body is no text.
func (v letterView) Draft() *string {
	body := currentBody(v.Evidence)
	if !editable(body) {
		return nil
	}
	return new(string(body))
}

func currentBody(e deadletter.Evidence) []byte {
	switch {
	case e.Repair != nil && e.Repair.Body != nil:
		return e.Repair.Body
	case e.Message != nil:
		return e.Message.Body
	}
	return nil
}

func downloadPayload(w http.ResponseWriter, r *request) error {
	_, e, err := r.evidence()
	if err != nil {
		return err
	}
	if e.Message == nil {
		return audit.Invalid("the payload was erased, or has expired")
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Content-Disposition", `attachment; filename="`+e.ID+`.bin"`)
	_, _ = w.Write(e.Message.Body) // the client has gone
	return nil
}

func decideForm(w http.ResponseWriter, r *request) error {
	db, err := r.database()
	if err != nil {
		return err
	}
	if err := r.ParseForm(); err != nil {
		return audit.Invalid("%w", err)
	}
	action := deadletter.Action(r.param("action"))
	var repair deadletter.Repair
	if action == deadletter.ActionRepair {
		if repair, err = r.repair(); err != nil {
			return err
		}
	}
	ticket, err := db.decide(r.Context(), r.decision(r.PostFormValue("reason")), action, r.param("id"), repair)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(r.Context(), outcomePatience)
	defer cancel()
	_, _ = db.registry.Await(ctx, r.user.Actor, ticket) // without an outcome, the page says that it is pending
	redirect(w, r.link("letter", "database", db.Name, "id", ticket.LetterID, "replayId", ticket.ReplayID))
	return nil
}

// repair reads the repair form.
func (r *request) repair() (repair deadletter.Repair, err error) {
	// The request's size is limited already, and no payload should reach a temporary file.
	if err := r.ParseMultipartForm(1 << 40); err != nil {
		return repair, audit.Invalid("%w", err)
	}
	if repair.Version, err = parseNumber("version", r.PostFormValue("version")); err != nil {
		return repair, err
	}
	if repair.Headers, err = spelling.Headers(strings.Split(r.PostFormValue("headers"), "\n")); err != nil {
		return repair, audit.Invalid("%w", err)
	}
	if file, _, err := r.FormFile("file"); err == nil {
		defer file.Close()
		repair.Body, err = io.ReadAll(file)
		return repair, err
	}
	_, e, err := r.evidence()
	if err != nil && !errors.Is(err, deadletter.ErrDenied) { // the decision's own refusal is the audited one
		return repair, err
	}
	// A browser rewrites line ends, so text that is the same but for those was not edited.
	lineFeeds := strings.NewReplacer("\r\n", "\n", "\r", "\n")
	if text := lineFeeds.Replace(r.PostFormValue("body")); r.PostForm.Has("body") && text != lineFeeds.Replace(string(currentBody(e))) {
		repair.Body = []byte(text)
	} else if e.Repair != nil {
		repair.Body = e.Repair.Body
	}
	return repair, nil
}

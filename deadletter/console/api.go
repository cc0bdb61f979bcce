package console

import (
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
)

// api answers with what call returns, as JSON.
func api[T any](c *console, call func(*request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, httpRequest *http.Request) {
		var result T
		r, err := c.accept(httpRequest)
		if err == nil {
			result, err = call(r)
		}
		w.Header().Set("Content-Type", "application/json")
		if err != nil {
			status, message := r.explain(err)
			w.WriteHeader(status)
			_ = json.NewEncoder(w).Encode(map[string]string{"error": message}) // the client has gone
			return
		}
		_ = json.NewEncoder(w).Encode(result) // the client has gone
	}
}

// decode reads a JSON body, which may be empty. A misspelt field is an error,
// since a lost dryRun would do the real thing.
func (r *request) decode(into any) error {
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil && !errors.Is(err, io.EOF) {
		return audit.Invalid("the body: %w", err)
	}
	if decoder.More() {
		return audit.Invalid("the body must be one JSON object")
	}
	return nil
}

func (r *request) decision(reason string) deadletter.Decision {
	return deadletter.Decision{Actor: r.user.Actor, Reason: reason}
}

func getLetters(r *request) (deadletter.Listing, error) {
	db, err := r.database()
	if err != nil {
		return deadletter.Listing{}, err
	}
	return r.list(r.Context(), db)
}

func getLetter(r *request) (deadletter.Evidence, error) {
	db, err := r.database()
	if err != nil {
		return deadletter.Evidence{}, err
	}
	return db.registry.Evidence(r.Context(), r.user.Actor, r.PathValue("id"))
}

func getAudit(r *request) (deadletter.Trail, error) {
	db, err := r.database()
	if err != nil {
		return deadletter.Trail{}, err
	}
	return r.trail(r.Context(), db)
}

func postDecision(r *request) (deadletter.Ticket, error) {
	db, err := r.database()
	if err != nil {
		return deadletter.Ticket{}, err
	}
	var body struct {
		Reason string             `json:"reason"`
		Repair *deadletter.Repair `json:"repair"`
	}
	if err := r.decode(&body); err != nil {
		return deadletter.Ticket{}, err
	}
	action := deadletter.Action(r.PathValue("action"))
	var repair deadletter.Repair
	if body.Repair != nil {
		if action != deadletter.ActionRepair {
			return deadletter.Ticket{}, audit.Invalid("only the action repair takes a repair")
		}
		repair = *body.Repair
	}
	return db.decide(r.Context(), r.decision(body.Reason), action, r.PathValue("id"), repair)
}

func postBulk(r *request) (deadletter.BulkResult, error) {
	var body struct {
		Reason string `json:"reason"`
		DryRun bool   `json:"dryRun"`
	}
	if err := r.decode(&body); err != nil {
		return deadletter.BulkResult{}, err
	}
	return r.decideMatching(deadletter.Action(r.PathValue("action")), body.Reason, body.DryRun)
}

func (r *request) decideMatching(action deadletter.Action, reason string, dryRun bool) (deadletter.BulkResult, error) {
	if r.params.Has("limit") || r.params.Has("after") {
		return deadletter.BulkResult{}, audit.Invalid("a bulk decision takes every letter that matches, so it has no limit or after")
	}
	for name := range r.params {
		// A script's unset variable would widen the decision, perhaps to every tenant.
		if r.param(name) == "" {
			return deadletter.BulkResult{}, audit.Invalid("the parameter %.64q is empty: give it a value, or leave it out", name)
		}
	}
	db, err := r.database()
	if err != nil {
		return deadletter.BulkResult{}, err
	}
	filter, err := r.filter()
	if err != nil {
		return deadletter.BulkResult{}, err
	}
	return db.decideAll(r.Context(), r.decision(reason), action, filter, dryRun)
}

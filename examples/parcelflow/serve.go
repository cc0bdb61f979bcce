package main

import (
	"context"
	"embed"
	"encoding/json"
	"errors"
	"io/fs"
	"net/http"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/examples/parcelflow/app"
)

const userCookie = "parcelflow_demo_user"

//go:embed page
var page embed.FS

func serve(ctx context.Context, s *script) {
	db := s.app.DB
	operations := http.StripPrefix("/ops", must(console.New(console.Config{
		Databases: []console.Database{
			{Name: "fulfillment", Pool: db.Fulfillment}, {Name: "order", Pool: db.Order}, {Name: "notification", Pool: db.Notification},
		},
		Identify:   fakeConsoleLogin,
		Authorizer: app.Authorize,
	})))
	s.mux.Handle("/ops/", operations)
	s.mux.HandleFunc("GET /ops/{$}", func(w http.ResponseWriter, r *http.Request) {
		if _, err := fakeConsoleLogin(r); err != nil {
			http.Redirect(w, r, "/", http.StatusSeeOther) // The front page offers the users.
			return
		}
		operations.ServeHTTP(w, r)
	})
	s.mux.HandleFunc("GET /fake-login/{user}", func(w http.ResponseWriter, r *http.Request) {
		http.SetCookie(w, &http.Cookie{Name: userCookie, Value: r.PathValue("user"), Path: "/", HttpOnly: true, SameSite: http.SameSiteStrictMode}) //nolint:gosec // Plain HTTP on loopback.
		http.Redirect(w, r, "/ops/", http.StatusSeeOther)
	})
	s.mux.HandleFunc("GET /progress/{id}", s.serveProgress)
	s.mux.Handle("/", http.FileServerFS(must(fs.Sub(page, "page"))))

	s.app.Fulfillment.BeforeExpress = true
	s.start(ctx)
	s.say("\nFailures to try in the console")
	s.say("   Replay: this parcel had no depot, which has opened since. Its cancellation waits behind it.")
	stuck := s.place(ctx, "alice", parcel("IS"))
	s.expectLetter(ctx, stuck, deadletter.Quarantined, deadletter.PermanentFailure)
	check(s.app.Fulfillment.OpenDepot(ctx, "IS"))
	s.say("   Repair: this event is version 1, and was mislabelled as 2, which Fulfillment does not know here. Set it to 1.")
	mislabelled := s.placeDuring(ctx, &s.broker.mislabelling, parcel("DE"))
	s.expectLetter(ctx, mislabelled, deadletter.Quarantined, deadletter.UnsupportedVersion)
	must(s.client("alice").Cancel(ctx, stuck.ID))
	s.say("   Waive: no depot will ever serve Antarctica. This one is tn-b's, so Alice cannot see it.")
	s.expectLetter(ctx, s.place(ctx, "bob", parcel("AQ")), deadletter.Quarantined, deadletter.PermanentFailure)

	s.say(`
Place an order
   curl %s/v1/orders -H 'Authorization: Bearer alice' -H 'Idempotency-Key: my-first' \
     -d '{"sku": "teapot", "quantity": 1, "country": "NL", "email": "you@example.com"}'
`, s.url)
	s.field("Order page", "%s/", s.url)
	s.field("Console", "%s/fake-login/olga sees all tenants; alice sees tn-a, and bob tn-b", s.url)
	s.say("\nThe login is fake, so this listens on loopback only. Press Ctrl-C to stop.")
	<-ctx.Done()
}

// fakeConsoleLogin believes a cookie that anybody can set. A service would ask its real login here.
func fakeConsoleLogin(r *http.Request) (console.User, error) {
	cookie, err := r.Cookie(userCookie)
	if err != nil || app.FakeUsers[cookie.Value] == "" {
		return console.User{}, errors.New("pick a demo user on the front page")
	}
	return console.User{Actor: cookie.Value, Tenant: app.FakeUsers[cookie.Value]}, nil
}

func (s *script) serveProgress(w http.ResponseWriter, r *http.Request) {
	caller, ok := app.FakeLogin(r)
	if !ok {
		http.Error(w, "send Authorization: Bearer alice", http.StatusUnauthorized)
		return
	}
	var progress app.Progress
	if id := r.PathValue("id"); envelope.CheckIdentifier("id", id) == nil {
		var err error
		if progress, err = s.app.Progress(r.Context(), caller.Tenant, id); err != nil {
			http.Error(w, "the databases could not be read", http.StatusInternalServerError)
			return
		}
	}
	if progress.Order == "" {
		http.Error(w, "no such order", http.StatusNotFound)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(progress) // It fails only when the client has gone.
}

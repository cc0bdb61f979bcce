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
	"github.com/parcelflow/waybill/examples/parcelflow/app"
)

const userCookie = "parcelflow_demo_user"

//go:embed page
var page embed.FS

func serve(ctx context.Context, s *script) {
	db := s.app.DB
	operations := must(console.New(console.Config{
		Databases: []console.Database{
			{Name: "fulfillment", Pool: db.Fulfillment}, {Name: "order", Pool: db.Order}, {Name: "notification", Pool: db.Notification},
		},
		Identify:   fakeConsoleLogin,
		Authorizer: app.Authorize,
	}))
	s.mux.Handle("/ops/", http.StripPrefix("/ops", operations))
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
	must(s.client("alice").Cancel(ctx, stuck.ID))
	check(s.app.Fulfillment.OpenDepot(ctx, "IS"))
	s.say("   Repair: Fulfillment does not know version 2 here. Set the version to 1.")
	s.expectLetter(ctx, s.place(ctx, "alice", expressParcel()), deadletter.Quarantined, deadletter.UnsupportedVersion)
	s.say("   Waive: no depot will ever serve Antarctica. This one is tn-b's, so Alice cannot see it.")
	s.expectLetter(ctx, s.place(ctx, "bob", parcel("AQ")), deadletter.Quarantined, deadletter.PermanentFailure)

	s.say(`
Place an order
   curl %s/v1/orders -H 'Authorization: Bearer alice' -H 'Idempotency-Key: my-first' \
     -d '{"sku": "teapot", "quantity": 1, "country": "NL", "email": "you@example.com"}'
`, s.url)
	s.field("Order page", "%s/", s.url)
	s.field("Console", "%s/fake-login/olga (all tenants), or /alice (tn-a), or /bob (tn-b)", s.url)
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
	progress, err := s.app.Progress(r.Context(), caller.Tenant, r.PathValue("id"))
	if err != nil {
		http.Error(w, "the databases could not be read", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(progress) // It fails only when the client has gone.
}

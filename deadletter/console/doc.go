// Package console is the operator's web console and JSON API: which tenant is
// stuck, why, and what to do about it.
//
// Mount it behind your own login, under any prefix:
//
//	handler, err := console.New(console.Config{
//		Databases:  []console.Database{{Name: "fulfillment", Pool: pool}},
//		Identify:   identify,
//		Authorizer: authorize,
//	})
//	mux.Handle("/ops/", http.StripPrefix("/ops", handler))
//
// # Who sees what
//
// Identify says who sent a request, and the [deadletter.Authorizer] what they
// may read and do, tenant by tenant. The console adds no authority of its own:
// every page is a call to a [deadletter.Registry], an outbox.Admin or an
// inbox.Admin in the user's name.
//
// # In the browser
//
// The pages need no JavaScript and make no outside request. Payloads and error
// text are shown as text, under a content security policy that allows no
// script. Posts from another site are refused by [http.CrossOriginProtection].
//
// # The JSON API
//
//	GET  api/overview
//	GET  api/letters
//	GET  api/letters/{id}
//	POST api/letters/{id}/replay, /repair, /waive
//	POST api/bulk/replay, /waive
//	GET  api/audit
//
// docs/console.md lists their parameters.
package console

package console_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// session stands for your login.
func session(*http.Request) (name string, err error) { return "alice", nil }

func ExampleNew() {
	dsn, drop := pgtest.NewDatabase()
	defer drop()
	pool, err := pgxpool.New(context.Background(), dsn)
	if err != nil {
		log.Panic(err)
	}
	defer pool.Close()
	if err := inbox.Migrate(context.Background(), pool, inbox.DefaultSchema); err != nil {
		log.Panic(err)
	}
	mux := http.NewServeMux()

	tenantOf := map[string]string{"alice": "tn-a", "olga": deadletter.AllTenants}
	handler, err := console.New(console.Config{
		Databases: []console.Database{{Name: "fulfillment", Pool: pool}},
		Identify: func(r *http.Request) (console.User, error) {
			name, err := session(r)
			return console.User{Actor: name, Tenant: tenantOf[name]}, err
		},
		Authorizer: func(_ context.Context, actor string, _ deadletter.Action, tenant string) bool {
			return tenantOf[actor] == tenant
		},
	})
	if err != nil {
		log.Panic(err)
	}
	mux.Handle("/ops/", http.StripPrefix("/ops", handler))

	for _, target := range []string{"/ops/api/letters", "/ops/api/letters?tenantId=tn-b"} {
		response := httptest.NewRecorder()
		mux.ServeHTTP(response, httptest.NewRequest(http.MethodGet, target, nil))
		fmt.Print(response.Code, " ", response.Body)
	}
	// Output:
	// 200 {"letters":[]}
	// 403 {"error":"not authorized, or no such thing"}
}

package app

import (
	"context"
	"net/http"
	"strings"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/examples/parcelflow/order"
)

// FakeUsers gives each made-up user's tenant. They have no passwords: a name is its own token.
var FakeUsers = map[string]string{"alice": "tn-a", "bob": "tn-b", "olga": deadletter.AllTenants}

// FakeLogin believes the header "Authorization: Bearer alice". Olga is an operator, and has no orders.
func FakeLogin(r *http.Request) (order.Caller, bool) {
	scheme, name, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	tenant, known := FakeUsers[name]
	return order.Caller{Actor: name, Tenant: tenant}, known && strings.EqualFold(scheme, "Bearer") && tenant != deadletter.AllTenants
}

// Authorize is the [deadletter.Authorizer]: a responder may do anything, within their own tenant.
func Authorize(_ context.Context, actor string, _ deadletter.Action, tenant string) bool {
	own, known := FakeUsers[actor]
	return known && (own == tenant || own == deadletter.AllTenants)
}

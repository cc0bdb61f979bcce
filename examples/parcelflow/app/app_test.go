package app_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/bus/membus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/examples/parcelflow/app"
	"github.com/parcelflow/waybill/examples/parcelflow/notification"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const teapot = `{"sku": "teapot", "quantity": 1, "country": "NL", "email": "a@example.com"}`

var access = deadletter.Config{Authorizer: app.Authorize}

type system struct {
	*app.App
	t        *testing.T
	broker   *membus.Bus
	provider notification.FakeProvider
}

func databases(t *testing.T) app.Databases {
	t.Helper()
	database := func() *pgxpool.Pool { return pgtest.Connect(t, pgtest.Database(t)) }
	return app.Databases{Order: database(), Fulfillment: database(), Notification: database()}
}

func open(t *testing.T) *system {
	t.Helper()
	t.Parallel()
	s := &system{t: t, broker: membus.New()}
	var err error
	s.App, err = app.Open(t.Context(), databases(t), &s.provider)
	require.NoError(t, err)
	return s
}

func (s *system) run(publisher bus.Publisher) {
	pgtest.Go(s.t, func(ctx context.Context) error { return s.Run(ctx, publisher, s.broker) })
}

func (s *system) call(user, method, path, key, body string) int {
	request := httptest.NewRequestWithContext(s.t.Context(), method, "/v1/orders"+path, strings.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+user)
	request.Header.Set("Idempotency-Key", key)
	response := httptest.NewRecorder()
	s.Order.Handler(app.FakeLogin).ServeHTTP(response, request)
	return response.Code
}

func (s *system) place(user, key, body string) int {
	return s.call(user, http.MethodPost, "", key, body)
}

func (s *system) assertStored(orders, events int) {
	s.t.Helper()
	assert.Equal(s.t, orders, pgtest.Value[int](s.t, s.DB.Order, `SELECT count(*) FROM orders`), "orders")
	assert.Equal(s.t, events, pgtest.Value[int](s.t, s.DB.Order, `SELECT count(*) FROM waybill.events`), "events")
}

func (s *system) await(tenant, id string, want app.Progress) {
	s.t.Helper()
	pgtest.Eventually(s.t, func() bool {
		got, err := s.Progress(s.t.Context(), tenant, id)
		require.NoError(s.t, err)
		return got == want
	}, "%s should be %v", id, want)
}

func TestReplicasStartTogether(t *testing.T) {
	t.Parallel()
	db := databases(t)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			_, err := app.Open(t.Context(), db, &notification.FakeProvider{})
			assert.NoError(t, err)
		})
	}
	group.Wait()
}

func TestOneKeyMakesOneOrder(t *testing.T) {
	s := open(t)
	var group sync.WaitGroup
	codes := make([]int, 4)
	for i := range codes {
		group.Go(func() { codes[i] = s.place("alice", "k", teapot) })
	}
	group.Wait()
	assert.ElementsMatch(t, []int{201, 200, 200, 200}, codes)
	assert.Equal(t, 200, s.place("alice", "k", strings.Replace(teapot, "NL", "nl", 1)))
	assert.Equal(t, 409, s.place("alice", "k", strings.Replace(teapot, "NL", "DE", 1)))
	s.assertStored(1, 1)
	assert.Equal(t, 201, s.place("bob", "k", teapot), "a key belongs to its tenant")
}

func TestBadInputStoresNothing(t *testing.T) {
	s := open(t)
	for _, change := range [][2]string{{"1", "0"}, {"NL", "Holland"}, {"@", ""}, {"teapot", `\u0000`}, {"sku", "tenant"}, {"}", ""}, {"}", "}}"}, {"{", strings.Repeat(" ", 1<<20) + "{"}} {
		assert.Equal(t, 400, s.place("alice", "k", strings.Replace(teapot, change[0], change[1], 1)), change[0])
	}
	assert.Equal(t, 400, s.place("alice", "", teapot))
	assert.Equal(t, 401, s.place("nobody", "k", teapot))
	assert.Equal(t, 422, s.place("alice", "k", strings.Replace(teapot, "teapot", "sold-out", 1)))
	assert.Equal(t, 404, s.call("alice", http.MethodGet, "/%00", "", ""))
	s.assertStored(0, 0)
}

func TestA10_OnlyItsTenantSeesOrCancelsAnOrderAndOnlyOnce(t *testing.T) {
	s := open(t)
	require.Equal(t, 201, s.place("alice", "k", teapot))
	assert.Equal(t, 200, s.call("alice", http.MethodGet, "/ord-701", "", ""))
	assert.Equal(t, 404, s.call("bob", http.MethodGet, "/ord-701", "", ""))
	assert.Equal(t, 404, s.call("bob", http.MethodPost, "/ord-701/cancel", "", ""))
	s.assertStored(1, 1)
	for range 2 {
		assert.Equal(t, 200, s.call("alice", http.MethodPost, "/ord-701/cancel", "", ""))
		s.assertStored(1, 2)
	}
	s.run(s.broker)
	s.await("tn-a", "ord-701", app.Progress{Order: "cancelled", Jobs: 1, Job: "cancelled", Confirmations: 1, Sent: 1})
}

func TestA1_NeitherOrderNorEventSurvivesAFailure(t *testing.T) {
	s := open(t)
	pgtest.Exec(t, s.DB.Order, `
		ALTER TABLE waybill.events ADD CHECK (event_id <> 'evt-701');
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''refused at commit''; END';
		CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON orders INITIALLY DEFERRED
			FOR EACH ROW WHEN (new.id = 'ord-702') EXECUTE FUNCTION refuse()`)
	assert.Equal(t, 500, s.place("alice", "k", teapot), "the append fails")
	assert.Equal(t, 500, s.place("alice", "k", teapot), "the commit fails after the append")
	s.assertStored(0, 0)
	assert.Equal(t, 201, s.place("bob", "k", teapot))
	s.assertStored(1, 1)
}

func TestA2_ANewRelayPublishesWhatWasCommitted(t *testing.T) {
	s := open(t)
	require.Equal(t, 201, s.place("alice", "k", teapot))
	admin, err := outbox.NewAdmin(s.DB.Order, access)
	require.NoError(t, err)
	publication, err := admin.Publication(t.Context(), "alice", "tn-a", "evt-701")
	require.NoError(t, err)
	assert.Equal(t, outbox.Pending, publication.State)
	s.await("tn-a", "ord-701", app.Progress{Order: "accepted"})
	s.run(s.broker)
	require.Equal(t, 201, s.place("bob", "k", teapot))
	s.await("tn-a", "ord-701", app.Fulfilled)
	s.await("tn-b", "ord-702", app.Fulfilled)
}

type twice struct{ bus.Publisher }

func (p twice) Publish(ctx context.Context, messages []bus.Message) []bus.Result {
	for _, message := range messages {
		message.ID += "-copy"
		p.Publisher.Publish(ctx, []bus.Message{message})
	}
	return p.Publisher.Publish(ctx, messages)
}

func TestA3_TwoReplicasGetEveryEventTwice(t *testing.T) {
	s := open(t)
	s.run(twice{s.broker})
	s.run(twice{s.broker})
	require.Equal(t, 201, s.place("alice", "k", teapot))
	for _, pool := range []*pgxpool.Pool{s.DB.Fulfillment, s.DB.Notification} {
		admin, err := inbox.NewAdmin(pool, access)
		require.NoError(t, err)
		pgtest.Eventually(t, func() bool {
			statuses, err := admin.Status(t.Context(), "olga", "")
			require.NoError(t, err)
			return len(statuses) > 0 && statuses[len(statuses)-1].Duplicates > 0
		})
	}
	require.Equal(t, 201, s.place("bob", "k", teapot))
	s.await("tn-a", "ord-701", app.Fulfilled)
	s.await("tn-b", "ord-702", app.Fulfilled)
	assert.Equal(t, 2, s.provider.Sent())
}

func TestA12_AFailingConsumerNeitherHoldsNorRepeatsTheOther(t *testing.T) {
	s := open(t)
	pgtest.Exec(t, s.DB.Fulfillment, `ALTER TABLE jobs ADD CONSTRAINT broken CHECK (tenant <> 'tn-a')`)
	s.run(s.broker)
	require.Equal(t, 201, s.place("alice", "k", teapot))
	require.Equal(t, 201, s.place("bob", "k", teapot))
	pgtest.Eventually(t, func() bool {
		return pgtest.Value[bool](t, s.DB.Fulfillment, `SELECT count(*) > 0 FROM waybill.parked WHERE attempts > 0`)
	})
	s.await("tn-a", "ord-701", app.Progress{Order: "accepted", Confirmations: 1, Sent: 1})
	s.await("tn-b", "ord-702", app.Fulfilled)
	pgtest.Exec(t, s.DB.Fulfillment, `ALTER TABLE jobs DROP CONSTRAINT broken`)
	s.await("tn-a", "ord-701", app.Fulfilled)
	assert.Equal(t, 2, s.provider.Sent())
}

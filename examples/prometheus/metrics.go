// Package prometheus is a recipe: it serves Waybill's metrics to Prometheus.
// Copy it into your service, and alerts.yml into your rules.
package prometheus

import (
	"errors"
	"net/http"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// Metrics returns the handler for /metrics, and the provider for relays and
// consumers. Leave out the Observe of a part that the database does not have.
func Metrics(pool *pgxpool.Pool, schema string) (http.Handler, *sdkmetric.MeterProvider, error) {
	registry := prometheus.NewRegistry()
	exporter, err := otelprom.New(otelprom.WithRegisterer(registry), otelprom.WithoutScopeInfo())
	if err != nil {
		return nil, nil, err
	}
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))
	_, outboxErr := outbox.Observe(pool, schema, provider)
	_, inboxErr := inbox.Observe(pool, schema, provider)
	_, lettersErr := deadletter.Observe(pool, schema, provider)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), provider, errors.Join(outboxErr, inboxErr, lettersErr)
}

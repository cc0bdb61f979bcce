package prometheus_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/prometheus/promql/parser"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.yaml.in/yaml/v3"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/examples/prometheus"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// incident sends one order to two consumers, of which one fails twice, is
// replayed and succeeds. It stops everything, leaves one event pending and one
// quarantined, and then scrapes.
func incident(t *testing.T) (scrape string, spans []sdktrace.ReadOnlySpan) {
	s, recorder := lettertest.New(t), tracetest.NewSpanRecorder()
	traces := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(recorder))
	metrics, meters, err := prometheus.Metrics(s.Pool, s.Schema)
	require.NoError(t, err)
	relay, err := outbox.NewRelay(s.Pool, s.Bus, outbox.RelayConfig{Schema: s.Schema, TracerProvider: traces, MeterProvider: meters})
	require.NoError(t, err)
	stops := []func(){pgtest.Go(t, relay.Run)}
	var runs atomic.Int32
	for _, name := range []string{"billing", "shipping"} {
		c, err := inbox.NewConsumer(s.Pool, inbox.Config{Name: name, Schema: s.Schema, TracerProvider: traces, MeterProvider: meters,
			MaxBatch: 1, Retry: inbox.RetryPolicy{MaxAttempts: 2, FirstDelay: time.Millisecond}})
		require.NoError(t, err)
		inbox.Handle(c, lettertest.Accepted, func(context.Context, pgx.Tx, envelope.DomainEvent[lettertest.Order]) error {
			if name == "shipping" && runs.Add(1) <= 2 {
				return errors.New("secret")
			}
			return nil
		})
		stops = append(stops, pgtest.Go(t, func(ctx context.Context) error { return c.Run(ctx, s.Bus) }))
	}
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: s.Schema, TracerProvider: traces})
	require.NoError(t, err)
	http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		ctx, span := traces.Tracer("shop").Start(r.Context(), "POST /orders")
		defer span.End()
		assert.NoError(t, pgx.BeginFunc(ctx, s.Pool, func(tx pgx.Tx) error {
			_, err := writer.Append(ctx, tx, lettertest.Accepted.New(envelope.Key{Tenant: "tn-a", Aggregate: "ord-1"}, lettertest.Order{}))
			return err
		}))
	}).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders", nil))
	s.AwaitCount(1, "parked WHERE state = 'quarantined'")
	_, err = s.Registry.ReplayAll(t.Context(), deadletter.Decision{Actor: lettertest.Operator}, deadletter.Filter{}, deadletter.BulkOptions{})
	require.NoError(t, err)
	s.AwaitCount(2, "receipts")
	for _, stop := range stops {
		stop()
	}
	s.Append("tn-a", "ord-2", lettertest.Order{})
	s.Quarantine("tn-a", "ord-3")
	response := httptest.NewRecorder()
	metrics.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return response.Body.String(), recorder.Ended()
}

func TestOneTraceSurvivesRetryAndReplay(t *testing.T) {
	t.Parallel()
	_, spans := incident(t)
	names := map[string]int{}
	for _, span := range spans {
		names[span.Name()]++
		assert.Equal(t, spans[0].SpanContext().TraceID(), span.SpanContext().TraceID(), span.Name())
	}
	assert.Equal(t, map[string]int{"POST /orders": 1, "create orders": 1, "send orders": 1, "process orders": 4}, names)
}

func TestGaugesNeedNoOwnerAndLabelsAreBounded(t *testing.T) {
	t.Parallel()
	scrape, _ := incident(t)
	for name, value := range map[string]string{
		"outbox_backlog": "1", "outbox_relay_live": "0", "inbox_replicas": "0", "deadletter_quarantined": "1",
	} {
		assert.Regexp(t, `(?m)^waybill_`+name+`\{.*\} `+value+`$`, scrape)
	}
	assert.NotRegexp(t, `tn-a|ord-\d|secret|OrderAccepted|"orders"`, scrape)
	for _, label := range regexp.MustCompile(`(\w+)="`).FindAllStringSubmatch(strings.Join(regexp.MustCompile(`(?m)^waybill_.*`).FindAllString(scrape, -1), "\n"), -1) {
		require.Regexp(t, `^(le|error_type|messaging_consumer_group_name|waybill_(schema|owner|state|cause|result))$`, label[1])
	}
}

func TestAlertsNameWhatIsExportedAndHaveARunbookEntry(t *testing.T) {
	t.Parallel()
	scrape, _ := incident(t)
	rules, rulesErr := os.ReadFile("alerts.yml")
	runbook, runbookErr := os.ReadFile("../../docs/runbook.md")
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	require.NoError(t, errors.Join(rulesErr, runbookErr, yaml.Unmarshal(rules, &file)))
	assert.Len(t, file.Groups[0].Rules, strings.Count(string(runbook), "\n## "))
	for _, rule := range file.Groups[0].Rules {
		assert.Contains(t, string(runbook), "\n## "+rule.Alert+"\n")
		expr, err := parser.NewParser(parser.Options{}).ParseExpr(rule.Expr)
		require.NoError(t, err, rule.Alert)
		parser.Inspect(expr, func(node parser.Node, path []parser.Node) error {
			selector, ok := node.(*parser.VectorSelector)
			if !ok {
				return nil
			}
			var labels []string
			for _, matcher := range selector.LabelMatchers {
				labels = append(labels, matcher.Name)
			}
			for _, outer := range path {
				if aggregate, ok := outer.(*parser.AggregateExpr); ok {
					labels = append(labels, aggregate.Grouping...)
				}
			}
			for _, label := range labels {
				if label != "__name__" && label != "job" { // Prometheus adds these
					assert.Regexp(t, `(?m)^`+selector.Name+`\{(.*,)?`+label+`="`, scrape, rule.Alert)
				}
			}
			return nil
		})
	}
}

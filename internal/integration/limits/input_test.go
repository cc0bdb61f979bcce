//go:build linux

package limits_test

import (
	"bytes"
	"context"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
)

const (
	cappedVariable = "WAYBILL_LIMITS_CAPPED"
	inputBytes     = 8 << 20
	memoryCap      = 512 << 20
)

// refuses bounds work by what is allocated, as a multiple of the input, since time depends on the machine.
func refuses(t *testing.T, name string, copies float64, try func(t *testing.T)) {
	t.Run(name, func(t *testing.T) {
		var before, after runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&before)
		began := time.Now()
		try(t)
		took := time.Since(began)
		runtime.ReadMemStats(&after)
		allocated := float64(after.TotalAlloc-before.TotalAlloc) / inputBytes
		t.Logf("%s: %s, %.1f times the input allocated", name, took.Round(time.Microsecond), allocated)
		assert.Less(t, allocated, copies)
	})
}

func requireShortError(t *testing.T, err error, fragment string) {
	t.Helper()
	require.Error(t, err)
	require.Less(t, len(err.Error()), 2000, "the error must not quote the input")
	require.ErrorContains(t, err, fragment)
}

func TestInputPastEachLimitIsRefusedUnderAMemoryCap(t *testing.T) {
	if os.Getenv(cappedVariable) == "" {
		t.Parallel()
		cmd := self(t, cappedVariable+"=1", "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(cmd.Env, pgtest.DSNVariable+"="+pgtest.DSN())
		cmd.Stdout, cmd.Stderr = t.Output(), t.Output()
		require.NoError(t, cmd.Run())
		return
	}
	if !raceDetector { // whose shadow memory would count
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_DATA, &syscall.Rlimit{Cur: memoryCap, Max: memoryCap}))
	}
	huge := strings.Repeat("x", inputBytes)
	t.Run("append", func(t *testing.T) { refuseAppends(t, huge) })
	t.Run("wire", func(t *testing.T) { refuseMessages(t, huge) })
	t.Run("operator", func(t *testing.T) { refuseRequests(t, huge) })
}

func refuseAppends(t *testing.T, huge string) {
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop"})
	require.NoError(t, err)
	key, manyKeys := envelope.Key{Tenant: "tn-a", Aggregate: "a"}, map[string]string{}
	for n := range inputBytes / 32 {
		manyKeys[strconv.Itoa(n)] = "value"
	}
	with := func(change func(*envelope.Draft)) envelope.Draft {
		draft := noted.New(key, "")
		change(&draft)
		return draft
	}
	for name, draft := range map[string]envelope.Draft{
		"data":           noted.New(key, huge),
		"tenant":         noted.New(envelope.Key{Tenant: huge, Aggregate: "a"}, ""),
		"aggregate":      noted.New(envelope.Key{Tenant: "tn-a", Aggregate: huge}, ""),
		"topic":          envelope.Define[string](huge, "Noted", 1).New(key, ""),
		"type":           envelope.Define[string]("orders", huge, 1).New(key, ""),
		"event ID":       with(func(d *envelope.Draft) { d.EventID = huge }),
		"trace ID":       with(func(d *envelope.Draft) { d.TraceID = huge }),
		"correlation ID": with(func(d *envelope.Draft) { d.CorrelationID = huge }),
		"causation ID":   with(func(d *envelope.Draft) { d.CausationID = huge }),
		"metadata value": with(func(d *envelope.Draft) { d.Metadata = map[string]string{"k": huge} }),
		"metadata keys":  with(func(d *envelope.Draft) { d.Metadata = manyKeys }),
	} {
		refuses(t, name, 6, func(t *testing.T) {
			batch := &pgx.Batch{}
			requireShortError(t, writer.Queue(t.Context(), batch, draft), "limit")
			assert.Zero(t, batch.Len())
		})
	}
}

func newConsumer(t *testing.T) (*pgxpool.Pool, *inbox.Consumer) {
	pool := pgtest.Connect(t, pgtest.Database(t))
	require.NoError(t, inbox.Migrate(t.Context(), pool, inbox.DefaultSchema))
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "ledger", Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	inbox.Ignore(consumer, noted.Topic(), noted.Type())
	return pool, consumer
}

// A consumer keeps what it refuses, so it makes the copies that storing takes.
func refuseMessages(t *testing.T, huge string) {
	_, consumer := newConsumer(t)
	event, err := noted.New(envelope.Key{Tenant: "tn-a", Aggregate: "a"}, "").Seal(t.Context(), "shop", "")
	require.NoError(t, err)
	valid, err := envelope.CloudEvents{}.Encode(event)
	require.NoError(t, err)

	header := func(name, value string) bus.Message {
		m := valid
		m.Key, m.Headers = name, maps.Clone(valid.Headers)
		m.Headers[name] = value
		return m
	}
	structured := func(body string) bus.Message {
		return bus.Message{Topic: valid.Topic, Headers: map[string]string{"content-type": "application/cloudevents+json"}, Body: []byte(body)}
	}
	fields := func() string {
		var text strings.Builder
		for n := 0; text.Len() < inputBytes; n++ {
			text.WriteString(`"k` + strconv.Itoa(n) + `":"",`)
		}
		return "{" + text.String() + `"last":""}`
	}
	for name, build := range map[string]func() bus.Message{
		"data":          func() bus.Message { m := valid; m.Body = []byte(huge); return m },
		"event ID":      func() bus.Message { return header("ce_id", huge) },
		"time":          func() bus.Message { return header("ce_time", huge) },
		"sequence":      func() bus.Message { return header("ce_aggregatesequence", strings.Repeat("9", inputBytes)) },
		"trace state":   func() bus.Message { return header("ce_tracestate", huge) },
		"metadata keys": func() bus.Message { return header("ce_metadata", fields()) },
		"nesting":       func() bus.Message { return structured(`{"data":` + strings.Repeat("[", inputBytes)) },
		"attributes":    func() bus.Message { return structured(fields()) },
	} {
		message := build()
		refuses(t, name, 40, func(t *testing.T) {
			outcomes, err := consumer.Apply(t.Context(), message)
			require.NoError(t, err)
			require.Equal(t, deadletter.Malformed, outcomes[0].Cause)
			requireShortError(t, outcomes[0].Err, "")
		})
	}
	outcomes, err := consumer.Apply(t.Context(), valid)
	require.NoError(t, err)
	assert.Equal(t, inbox.Ignored, outcomes[0].Result, "the consumer goes on")
}

func refuseRequests(t *testing.T, huge string) {
	ctx := t.Context()
	pool, consumer := newConsumer(t)
	outcomes, err := consumer.Apply(ctx, bus.Message{Topic: noted.Topic(), Body: []byte("junk")})
	require.NoError(t, err)
	letter := outcomes[0].LetterID
	anybody := func(context.Context, string, deadletter.Action, string) bool { return true }
	registry, err := deadletter.NewRegistry(pool, deadletter.Config{Authorizer: anybody})
	require.NoError(t, err)
	pages, err := console.New(console.Config{
		Databases: []console.Database{{Name: "ledger", Pool: pool}}, Authorizer: anybody,
		Identify: func(*http.Request) (console.User, error) { return console.User{Actor: "operator"}, nil },
	})
	require.NoError(t, err)
	body := []byte(`{"reason":"` + huge + `"}`)

	refuses(t, "repair", 1, func(t *testing.T) {
		_, err := registry.Repair(ctx, deadletter.Decision{Actor: "operator", Reason: "a test"}, letter, deadletter.Repair{Body: body})
		requireShortError(t, err, strconv.Itoa(envelope.DefaultMaxBytes))
	})
	refuses(t, "filter", 1, func(t *testing.T) {
		_, err := registry.List(ctx, "operator", deadletter.Filter{Aggregate: huge}, deadletter.Page{})
		requireShortError(t, err, strconv.Itoa(envelope.MaxIdentifierBytes))
	})
	refuses(t, "page", 1, func(t *testing.T) {
		_, err := registry.List(ctx, "operator", deadletter.Filter{}, deadletter.Page{Limit: 1 << 30})
		requireShortError(t, err, "limit")
	})
	refuses(t, "console request", 3, func(t *testing.T) {
		request := httptest.NewRequestWithContext(ctx, http.MethodPost, "/api/letters/"+letter+"/waive", bytes.NewReader(body))
		request.Header.Set("Content-Type", "application/json")
		response := httptest.NewRecorder()
		pages.ServeHTTP(response, request)
		assert.Equal(t, http.StatusRequestEntityTooLarge, response.Code)
	})
}

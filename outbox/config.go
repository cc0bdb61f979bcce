package outbox

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/retention"
)

// DefaultReplayWindow is how long a published event is kept: 7 days.
const DefaultReplayWindow = retention.ReplayWindow

// Archive takes events before retention deletes them. If it fails they stay,
// and it is given them again, so it may see an event twice. An erased event
// comes as its marker.
type Archive func(ctx context.Context, events []envelope.Event) error

// RelayConfig configures a [Relay]. The zero value is fit for production.
type RelayConfig struct {
	// Schema holds the tables. The default is [DefaultSchema].
	Schema string
	// Codec is the wire format. The default is [envelope.CloudEvents] in binary mode.
	Codec envelope.Codec

	// PollInterval is the longest wait between reads, reached when no event has
	// come for a while. While events flow the wait is a millisecond. The
	// default is 200 ms.
	PollInterval time.Duration
	// PublishTimeout bounds one call to the publisher, and so how long a topic
	// that hangs can delay the others, once. The default is 10 seconds, or
	// longer if the publisher is a [bus.Patient] one that needs it.
	PublishTimeout time.Duration
	// LeaseDuration is how long the others wait for an active relay that died
	// without a word. The default is 10 seconds.
	LeaseDuration time.Duration
	// ShutdownTimeout is how long work in flight may take to settle once the
	// context of [Relay.Run] has ended. The default is 15 seconds.
	ShutdownTimeout time.Duration

	// ReplayWindow is how long an event is kept after it was published, as
	// evidence and for [Admin.Republish]. The relay's closed dead letters keep
	// their content as long. The default is [DefaultReplayWindow].
	ReplayWindow time.Duration
	// ConsumerReceipts is how long the consumers keep their receipts. It only
	// serves to check that they outlive ReplayWindow. The default is the
	// inbox's, 30 days.
	ConsumerReceipts time.Duration
	// Archive, if set, takes events before they are deleted. Each call has a
	// minute. Give every replica the same one.
	Archive Archive

	// OnQuarantine, if set, is called after an event has become a dead letter.
	// The relay waits for it, so it should be quick. A crash can lose a call.
	OnQuarantine func(context.Context, deadletter.Notice)
	// Logger defaults to [slog.Default].
	Logger *slog.Logger
	// TracerProvider and MeterProvider default to the global ones.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

func (c RelayConfig) withDefaults(publisher bus.Publisher) (RelayConfig, error) {
	publishTimeout := 10 * time.Second
	if patient, ok := publisher.(bus.Patient); ok {
		publishTimeout = max(publishTimeout, patient.Patience())
	}
	for _, d := range []struct {
		name     string
		value    *time.Duration
		fallback time.Duration
	}{
		{"PollInterval", &c.PollInterval, 200 * time.Millisecond},
		{"PublishTimeout", &c.PublishTimeout, publishTimeout},
		{"LeaseDuration", &c.LeaseDuration, 10 * time.Second},
		{"ShutdownTimeout", &c.ShutdownTimeout, 15 * time.Second},
		{"ReplayWindow", &c.ReplayWindow, DefaultReplayWindow},
		{"ConsumerReceipts", &c.ConsumerReceipts, retention.Receipts},
	} {
		if *d.value = cmp.Or(*d.value, d.fallback); *d.value < time.Millisecond {
			return c, fmt.Errorf("outbox: RelayConfig.%s is %s: it must be at least 1ms, or 0 for %s", d.name, *d.value, d.fallback)
		}
	}
	if err := retention.Check(c.ReplayWindow, c.ConsumerReceipts); err != nil {
		return c, fmt.Errorf("outbox: %w: shorten RelayConfig.ReplayWindow, or keep receipts longer and say so in ConsumerReceipts", err)
	}
	if c.Codec == nil {
		c.Codec = envelope.CloudEvents{}
	}
	c.Logger = cmp.Or(c.Logger, slog.Default())
	return c, nil
}

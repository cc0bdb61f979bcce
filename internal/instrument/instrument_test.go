package instrument_test

import (
	"testing"

	"github.com/parcelflow/waybill/internal/instrument"
)

// BenchmarkNoSDK times what one event pays at one stage: a span, and asking whether to measure.
func BenchmarkNoSDK(b *testing.B) {
	tracer, lag := instrument.Tracer(nil, "inbox"), instrument.NewMeter(nil, "inbox").Seconds("lag", "")
	for b.Loop() {
		ctx, span := tracer.Start(b.Context(), "process")
		if span.IsRecording() || lag.Enabled(ctx) {
			b.Fatal("an SDK is installed")
		}
		span.End()
	}
}

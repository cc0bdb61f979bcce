package envelope_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnyISO8601TimeWithAnOffsetIsReadInAttributesAndData(t *testing.T) {
	t.Parallel()
	want := time.Date(2026, 11, 3, 9, 30, 0, 0, time.UTC)
	for _, text := range []string{
		"2026-11-03T10:30:00+01:00[Europe/Paris]", "2026-11-03T09:30Z[UTC][u-ca=iso8601]", "2026-11-03T10:30+01:00",
		"20261103T103000+0100", "2026-11-03T10:30:00,000+01", "2026-11-03T10.5+01", "2026-11-03T15+05:30",
		"2026-307T09:30:00Z", "2026-W45-2T09:30:00Z", "2026W452T0930Z", "2026-11-02T24:00\u221209:30",
		"2026-11-03 10:30:00 +0100", "2026-11-03 10:30:00 +0100 CET", "2026-11-03 09:30:00 UTC",
	} {
		event := decode(t, binary, withHeaders(encode(t, binary, plain()), map[string]string{"ce_time": text, "ce_appendedat": text}))
		assert.Equal(t, []time.Time{want, want}, []time.Time{event.OccurredAt, event.AppendedAt}, text)

		data, err := unmarshal[map[string]*time.Time](`{"due":"` + text + `"}`)
		require.NoError(t, err, text)
		assert.Equal(t, want, data["due"].UTC(), text)
	}
}

func TestATimeInTheDataKeepsItsOffsetAndPrecision(t *testing.T) {
	t.Parallel()
	got, err := unmarshal[time.Time](`"2026-11-03T10:30:00.123456789+01:00[Europe/Paris]"`)
	require.NoError(t, err)
	assert.Equal(t, "2026-11-03T10:30:00.123456789+01:00", got.Format(time.RFC3339Nano))
}

func TestATimeThatNamesNoInstantIsMalformed(t *testing.T) {
	t.Parallel()
	for _, text := range []string{
		"2026-11-03T10:30:00[Europe/Paris]", "2026-11-03 10:30:00 CST", "2026-11-03", "2026-11-03+01:00", "2026-02-30T10:30Z",
		"2026-366T10:30Z", "2025-W53-1T10:30Z", "2026-W00-1T10:30Z", "2026-11-03T24:01Z", "2026-11-03T10:60Z", "2026-11-03T10:30+25",
	} {
		_, err := binary.Decode(binaryWith(t, "ce_time", text))
		requireField(t, err, "time")
		_, err = unmarshal[time.Time](`"` + text + `"`)
		assert.ErrorContains(t, err, text)
	}
}

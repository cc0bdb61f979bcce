package spelling_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/parcelflow/waybill/internal/spelling"
)

func TestTime(t *testing.T) {
	want := time.Date(2026, 3, 1, 15, 4, 0, 0, time.UTC)
	now := want.Add(26 * time.Hour)
	for _, text := range []string{
		"2026-03-01t15:04:00z", "2026-03-01T15:04", " 2026-03-01  15:04", "2026-3-1 15:04", "2026/03/01 15:04:00", "20260301T150400Z",
		"2026-03-01 16:04:00+01", "2026-03-01 20:34:00.000+05:30", "2026-03-01 16:04 +01:00", "2026-03-01 15:04:00,000 UTC",
		want.String(), "2026-03-01 16:04:00 +0100 CET m=+0.001", "1 Mar 2026 15:04", "Mar 1, 2026 15:04",
		want.Format(time.UnixDate), want.Format(time.RFC1123Z), "Sun, 01 Mar 2026 15:04:00 GMT", "Sun Mar 1 16:04:00 2026 +0100",
		fmt.Sprint("@", want.Unix()), fmt.Sprint(want.UnixMilli()), "1 day 2h ago", "26H", "-26h", "now-26h", "1560 minutes AGO",
	} {
		got, err := spelling.Time(text, now)
		assert.True(t, err == nil && got.Equal(want), "%s: %v, %v", text, got, err)
	}
	for _, text := range []string{"2026-03-01", "Yesterday"} {
		got, err := spelling.Time(text, now)
		assert.True(t, err == nil && got.Equal(want.Truncate(24*time.Hour)), "%s: %v, %v", text, got, err)
	}
	for _, text := range []string{"", "01/03/2026", "2026-03-01 15:04 CST", "2026-02-30", "15:04", "20260301", "2026030115", "7", "1M", "1 month ago"} {
		_, err := spelling.Time(text, now)
		assert.ErrorContains(t, err, "write it like", text)
	}
}

func TestDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{"0": 0, "50ms": 50 * time.Millisecond, "1h30m": 90 * time.Minute, "1.5 Days": 36 * time.Hour} {
		got, err := spelling.Duration(text)
		assert.True(t, err == nil && got == want, "%s: %v, %v", text, got, err)
	}
	for _, text := range []string{"", "30", "-1h", "3M", "1,5h", "999999w"} {
		_, err := spelling.Duration(text)
		assert.ErrorContains(t, err, "write it like", text)
	}
}

func TestHeaders(t *testing.T) {
	for line, want := range map[string]map[string]string{
		"content-type: text/plain; charset=utf-8": {"content-type": "text/plain; charset=utf-8"},
		"content-type:text/plain;charset=utf-8":   {"content-type": "text/plain;charset=utf-8"},
		"ce_source=urn:shop: one":                 {"ce_source": "urn:shop: one"},
		"ce_source:urn:shop":                      {"ce_source": "urn:shop"},
		"cloudEvents:type = Noted\r\n":            {"cloudEvents:type": "Noted"},
		"cloudEvents:type: ":                      {"cloudEvents:type": ""},
		" ":                                       {},
		"no separator":                            nil,
		"=value":                                  nil,
	} {
		got, err := spelling.Headers([]string{line})
		assert.Equal(t, want, got, line)
		assert.Equal(t, want == nil, err != nil, line)
	}
}

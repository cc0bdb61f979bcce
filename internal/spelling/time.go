// Package spelling reads what operators type, on the command line and in the
// console alike. What could mean two things is an error that shows a way to write it.
package spelling

import (
	"errors"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const day = 24 * time.Hour

var (
	durationTerm  = regexp.MustCompile(`^(\d+(?:\.\d+)?) *([a-zA-Z]+)[ ,]*`)
	durationUnits = map[string]time.Duration{
		"ms": time.Millisecond, "s": time.Second, "sec": time.Second, "second": time.Second,
		"m": time.Minute, "min": time.Minute, "minute": time.Minute, "h": time.Hour, "hr": time.Hour, "hour": time.Hour,
		"d": day, "day": day, "w": 7 * day, "week": 7 * day,
	}
	errDuration = errors.New(`write it like 90s, 1h30m or "7 days", up to 100 years`)
	errMonths   = errors.New("a capital M could be minutes or months: write it like 30m or 30d")
)

// Duration takes Go's spelling, days and weeks, and units in words.
func Duration(text string) (time.Duration, error) {
	if text == "0" {
		return 0, nil
	}
	for total := 0.0; ; {
		term := durationTerm.FindStringSubmatch(text)
		if term == nil {
			return 0, errDuration
		}
		if term[2] == "M" {
			return 0, errMonths
		}
		name := strings.ToLower(term[2])
		unit, known := durationUnits[name]
		if !known {
			unit, known = durationUnits[strings.TrimSuffix(name, "s")]
		}
		number, err := strconv.ParseFloat(term[1], 64)
		if total += number * float64(unit); err != nil || !known || total > float64(36500*day) {
			return 0, errDuration
		}
		if text = text[len(term[0]):]; text == "" {
			return time.Duration(total), nil
		}
	}
}

var (
	relative = regexp.MustCompile(`(?i)^(?:now)?-| ago$`)
	// monotonic is what Go prints after a time that came from time.Now.
	monotonic = regexp.MustCompile(` M=[+-][\d.]+$`)
)

// Time takes a time as people, browsers, psql, Go, logs and date(1) write it,
// a Unix time, or a duration before now. With no zone it is UTC, as all output is.
func Time(text string, now time.Time) (time.Time, error) {
	text = strings.Join(strings.Fields(text), " ")
	switch ago, err := Duration(relative.ReplaceAllString(text, "")); {
	case err == nil:
		return now.Add(-ago), nil
	case errors.Is(err, errMonths):
		return time.Time{}, err
	}
	text = monotonic.ReplaceAllString(strings.ToUpper(text), "")
	switch text {
	case "NOW":
		return now, nil
	case "TODAY":
		return now.Truncate(day), nil
	case "YESTERDAY":
		return now.Truncate(day).Add(-day), nil
	}
	switch unix, _ := strconv.ParseInt(strings.TrimPrefix(text, "@"), 10, 64); {
	case unix >= 1e9 && unix < 2e9: // higher, it could be a date and an hour, such as 2026030115
		return time.Unix(unix, 0), nil
	case unix >= 1e12 && unix < 1e13:
		return time.UnixMilli(unix), nil
	}
	for _, layout := range layouts() {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, errors.New(`write it like 2026-03-01T15:04:05Z, "2026-03-01 15:04 +01:00", yesterday, or "2h ago"`)
}

// layouts has no date that could be month first or day first, and no zone's
// abbreviation alone but UTC's.
func layouts() []string {
	all := []string{"Mon Jan 2 15:04:05 UTC 2006", "Mon Jan 2 15:04:05 2006 -0700", "20060102T150405Z0700"}
	for _, date := range []string{"2006-1-2", "2006/1/2", "2 Jan 2006", "Mon, 2 Jan 2006", "Jan 2, 2006"} {
		for _, clock := range []string{"", "T15:04:05", " 15:04:05", "T15:04", " 15:04"} {
			for _, zone := range []string{"", "Z07:00", "Z0700", "Z07", " Z07:00", " Z0700", " -0700 MST", " UTC", " GMT"} {
				all = append(all, date+clock+zone)
			}
		}
	}
	return all
}

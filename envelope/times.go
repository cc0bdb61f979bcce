package envelope

import (
	"cmp"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// isoTime matches ISO 8601's forms, with or without their separators. It also
// takes the spaces and zone names that databases and languages print.
var isoTime = regexp.MustCompile(`^(\d{4})-?(\d\d-?\d\d|\d{3}|W\d\d-?[1-7])` + // month and day, day of the year, or week and day
	`[T ](\d\d)(?::?([0-5]\d)(?::?([0-5]\d|60))?)?(?:[.,](\d+))?` + // a fraction belongs to the last part that is given
	` ?(?:Z|UTC|GMT|([+-]\d\d(?::?\d\d)?)(?: [A-Z]{3,5})?)` +
	`(?:\[[^\[\]]+\])*$`) // RFC 9557's zone and calendar, which the offset makes needless

// parseTime reads a time that has an offset, and keeps that offset.
func parseTime(text string) (time.Time, bool) {
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return t, true
	}
	parts := isoTime.FindStringSubmatch(strings.ReplaceAll(strings.ToUpper(text), "\u2212", "-")) // ISO's own minus sign
	if parts == nil {
		return time.Time{}, false
	}
	midnight, ok := parseDate(parts[1], strings.ReplaceAll(parts[2], "-", ""), cmp.Or(parts[7], "+00"))
	elapsed := sinceMidnight(parts[3], parts[4], parts[5], parts[6])
	return midnight.Add(elapsed), ok && elapsed <= 24*time.Hour // 24:00 is the end of the day
}

// parseDate returns the start of a day, which is spelled as 1103, 307 or W452.
func parseDate(year, day, offset string) (time.Time, bool) {
	offset = (strings.ReplaceAll(offset, ":", "") + "00")[:len("+0100")]
	if day[0] != 'W' {
		layout := "2006 0102 -0700"
		if len(day) == len("307") {
			layout = "2006 002 -0700"
		}
		t, err := time.ParseInLocation(layout, year+" "+day+" "+offset, time.UTC)
		return t, err == nil
	}
	inFirstWeek, ok := parseDate(year, "0104", offset)
	week, weekday := valueOf(day[1:3]), valueOf(day[3:])
	t := inFirstWeek.AddDate(0, 0, 7*(week-1)+weekday-cmp.Or(int(inFirstWeek.Weekday()), 7))
	_, reached := t.ISOWeek()
	return t, ok && reached == week
}

// sinceMidnight takes a leap second for the second before it, since package time has none.
func sinceMidnight(hours, minutes, seconds, fraction string) time.Duration {
	lastUnit := time.Second
	if minutes == "" {
		lastUnit = time.Hour
	} else if seconds == "" {
		lastUnit = time.Minute
	}
	billionths := valueOf((fraction + "000000000")[:9])
	return time.Duration(valueOf(hours)*3600+valueOf(minutes)*60+min(valueOf(seconds), 59))*time.Second +
		time.Duration(int64(billionths)*int64(lastUnit/time.Second))
}

// valueOf reads digits that isoTime has matched. None are 0.
func valueOf(digits string) int {
	n, _ := strconv.Atoi(digits)
	return n
}

func formatTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return instant(t).Format(time.RFC3339Nano)
}

// instant gives a time the form in which it comes back from PostgreSQL.
func instant(t time.Time) time.Time { return t.UTC().Truncate(time.Microsecond) }

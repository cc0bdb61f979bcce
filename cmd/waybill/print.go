package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/parcelflow/waybill/internal/escaped"
)

// printer is the only way to the terminal. Nothing that it prints can move the
// cursor, reorder text, or forge a line.
type printer struct{ w io.Writer }

func isHidden(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf, unicode.Zl, unicode.Zp) }

func visible(text string) string { return escaped.Visible(text, isHidden) }

func (p printer) line(format string, args ...any) {
	fmt.Fprintln(p.w, visible(fmt.Sprintf(format, args...)))
}

func (p printer) heading(format string, args ...any) {
	p.line("")
	p.line(format, args...)
}

// block prints text of several lines, each behind a margin. Tabs that indent
// become spaces. Any other is spelt out, since it may be what broke a payload.
func (p printer) block(margin, text string) {
	for line := range strings.Lines(text) {
		rest := strings.TrimLeft(line, "\t")
		p.line("%s%s%s", margin, strings.Repeat("    ", len(line)-len(rest)), strings.TrimRight(rest, "\r\n"))
	}
}

// table is rows of cells.
type table [][]string

func newTable(columns ...string) table { return table{columns} }

func (t *table) add(cells ...any) {
	row := make([]string, len(cells))
	for i, cell := range cells {
		if at, ok := cell.(time.Time); ok {
			cell = stamp(at)
		}
		if row[i] = fmt.Sprint(cell); row[i] == "" {
			row[i] = "-"
		}
	}
	*t = append(*t, row)
}

func (p printer) table(t table) {
	w := tabwriter.NewWriter(p.w, 0, 0, 2, ' ', 0)
	for _, row := range t {
		for i := range row {
			row[i] = visible(row[i])
		}
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	_ = w.Flush() // there is nowhere to report a terminal that is gone
}

// json also escapes what JSON allows bare: DEL, C1 and the direction marks.
func (p printer) json(value any) error {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	var b strings.Builder
	for _, r := range string(encoded) {
		if r == '\n' || !isHidden(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	_, err = fmt.Fprintln(p.w, b.String())
	return err
}

// report prints a command's result, for scripts or for people.
func (a *app) report(result any, forPeople func()) error {
	if a.json {
		return a.out.json(result)
	}
	forPeople()
	return nil
}

// progress returns a function that logs at most once a second, and not in the first.
func (a *app) progress() func(format string, args ...any) {
	last := time.Now()
	return func(format string, args ...any) {
		if time.Since(last) >= time.Second {
			last = time.Now()
			a.log.line(format, args...)
		}
	}
}

// patiently runs a call that tells nothing of its progress, and shows that it goes on.
func (a *app) patiently(call func() error) error {
	done, began := make(chan error, 1), time.Now()
	go func() { done <- call() }()
	for tick := time.Tick(5 * time.Second); ; {
		select {
		case err := <-done:
			return err
		case <-tick:
			a.log.line("Still working, after %s.", age(time.Now(), began))
		}
	}
}

func stamp(at time.Time) string {
	if at.IsZero() {
		return ""
	}
	return at.UTC().Format(time.RFC3339)
}

func age(now, since time.Time) string { return spell(max(now.Sub(since), 0)) }

func spell(d time.Duration) string {
	switch {
	case d >= 2*day:
		return fmt.Sprintf("%dd", d/day)
	case d >= time.Hour:
		return fmt.Sprintf("%dh%02dm", d/time.Hour, d%time.Hour/time.Minute)
	}
	return d.Truncate(time.Second).String()
}

func count[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// shellWord quotes stored text for a command that somebody may paste.
func shellWord(text string) string {
	if text != "" && strings.Trim(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:/") == "" {
		return text
	}
	return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'"
}

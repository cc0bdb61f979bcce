package console

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"strconv"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/parcelflow/waybill/internal/escaped"
)

// maxShownBytes keeps a page light. The whole payload is a download away.
const maxShownBytes = 64 << 10

func age(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d > 0 && d < time.Second:
		return fmt.Sprintf("%d ms", d/time.Millisecond)
	case d < time.Minute:
		return fmt.Sprintf("%d s", max(d, 0)/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 2*day:
		return fmt.Sprintf("%d h", d/time.Hour)
	}
	return fmt.Sprintf("%d days", d/day)
}

func ago(t time.Time) string { return age(time.Since(t)) + " ago" }

func clock(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05 UTC") }

func count(n int64) string {
	digits := strconv.FormatInt(n, 10)
	for at := len(digits) - 3; at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}

func plural(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return count(n) + " " + noun
}

func hidden(r rune) bool {
	return r != '\n' && r != '\t' && r != '\r' && (unicode.IsControl(r) || unicode.Is(unicode.Bidi_Control, r) || r == '\uFEFF')
}

// visible spells out what would be unseen, or would reorder the text around it.
func visible(text string) string { return escaped.Visible(text, hidden) }

// payload is a body made fit for a page.
type payload struct {
	Text    string
	Bytes   int64
	Clipped bool
}

func showPayload(body []byte) payload {
	p := payload{Bytes: int64(len(body)), Clipped: len(body) > maxShownBytes}
	shown := body[:min(len(body), maxShownBytes)]
	var indented bytes.Buffer
	switch {
	case !utf8.Valid(body) && bytes.ContainsFunc(shown, hidden):
		p.Text = hex.Dump(shown)
	// Indenting grows with the square of the depth, which the brackets bound.
	case bytes.Count(shown, []byte("["))+bytes.Count(shown, []byte("{")) <= 500 && json.Indent(&indented, shown, "", "  ") == nil:
		p.Text = visible(indented.String())
	default:
		p.Text = visible(string(shown))
	}
	return p
}

// editable reports whether body survives a trip through a text area.
func editable(body []byte) bool {
	return len(body) <= maxShownBytes && utf8.Valid(body) && !bytes.ContainsFunc(body, hidden)
}

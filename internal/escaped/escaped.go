// Package escaped makes text from outside fit a text column, which takes
// neither NUL nor bad UTF-8, or a screen.
package escaped

import (
	"encoding/json"
	"net/url"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/parcelflow/waybill/bus"
)

const maxTextBytes = 2000

// Text clips text for people to read, and replaces what cannot be stored.
func Text(text string) string {
	if len(text) > maxTextBytes {
		text = strings.ToValidUTF8(text[:maxTextBytes], "\uFFFD") + "…"
	}
	return strings.ReplaceAll(strings.ToValidUTF8(text, "\uFFFD"), "\x00", "\uFFFD")
}

// ASCII is [Text] for an ID, in characters that every database encoding has.
func ASCII(id string) string {
	foreign := func(r rune) bool { return r >= utf8.RuneSelf }
	if id = Text(id); strings.ContainsFunc(id, foreign) {
		return Visible(id, foreign)
	}
	return id
}

type storedMessage struct {
	ID      string            `json:"id,omitempty"`
	Topic   string            `json:"topic,omitempty"`
	Key     string            `json:"key,omitempty"`
	Origin  string            `json:"origin,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
}

func (m storedMessage) each(change func(string) string) storedMessage {
	changed := storedMessage{change(m.ID), change(m.Topic), change(m.Key), change(m.Origin), make(map[string]string, len(m.Headers))}
	for name, value := range m.Headers {
		changed.Headers[change(name)] = change(value)
	}
	return changed
}

// Message encodes all of a message but its body, without losing a byte.
func Message(m bus.Message) string {
	stored := storedMessage{m.ID, m.Topic, m.Key, m.Origin, m.Headers}
	encoded, _ := json.Marshal(stored.each(url.PathEscape)) // strings always encode
	return string(encoded)
}

// ParseMessage undoes [Message].
func ParseMessage(text string, body []byte) (bus.Message, error) {
	var m storedMessage
	err := json.Unmarshal([]byte(text), &m)
	m = m.each(func(escaped string) string {
		plain, unescapeErr := url.PathUnescape(escaped)
		if err == nil {
			err = unescapeErr
		}
		return plain
	})
	return bus.Message{ID: m.ID, Topic: m.Topic, Key: m.Key, Origin: m.Origin, Headers: m.Headers, Body: body}, err
}

// Visible spells out bad UTF-8, and the characters that hidden picks, as Go does.
func Visible(text string, hidden func(rune) bool) string {
	var shown strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		piece := text[:size]
		if hidden(r) || r == utf8.RuneError && size == 1 {
			piece = strings.Trim(strconv.QuoteToASCII(piece), `"`)
		}
		shown.WriteString(piece)
		text = text[size:]
	}
	return shown.String()
}

package nats

import (
	"net/url"
	"strconv"
	"strings"
	"unicode"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/parcelflow/waybill/bus"
)

const (
	keyHeader     = "Waybill-Key"
	escapedHeader = "Waybill-Escaped"
	pinHeader     = "Nats-Pin-Id"
)

func toNATS(m bus.Message) *nats.Msg {
	header := make(nats.Header, len(m.Headers)+2)
	escaped := url.Values{}
	for name, value := range m.Headers {
		if isPlainName(name) && isPlainValue(value) {
			header.Set(name, value)
		} else {
			escaped.Set(name, value)
		}
	}
	if len(escaped) > 0 {
		header.Set(escapedHeader, escaped.Encode())
	}
	header.Set(keyHeader, escape(m.Key))
	if m.ID != "" {
		header.Set(jetstream.MsgIDHeader, escape(m.ID))
	}
	return &nats.Msg{Subject: m.Topic, Header: header, Data: m.Body}
}

func fromNATS(msg jetstream.Msg, origin string) bus.Message {
	header := msg.Headers()
	m := bus.Message{
		ID:      unescape(header.Get(jetstream.MsgIDHeader)),
		Topic:   msg.Subject(),
		Key:     unescape(header.Get(keyHeader)),
		Headers: make(map[string]string, len(header)),
		Body:    msg.Data(),
		Origin:  origin,
	}
	add := func(name string, values []string) {
		for _, value := range values {
			m.Headers[name] = bus.JoinHeader(m.Headers[name], value)
		}
	}
	for name, values := range header {
		if !isReserved(name) {
			add(name, values)
		}
	}
	// What does not parse is left out, and the inbox quarantines a message that needed it.
	escaped, _ := url.ParseQuery(strings.Join(header.Values(escapedHeader), "&"))
	for name, values := range escaped {
		add(name, values)
	}
	return m
}

func brokerMessageID(stream string, sequence uint64) string {
	return stream + "/" + strconv.FormatUint(sequence, 10)
}

// isReserved covers the server's headers, since some are commands: Nats-Rollup purges a stream.
func isReserved(name string) bool {
	const prefix = "Nats-"
	return name == keyHeader || name == escapedHeader || len(name) >= len(prefix) && strings.EqualFold(name[:len(prefix)], prefix)
}

func isPlainName(name string) bool {
	return name != "" && !isReserved(name) && !strings.ContainsFunc(name, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"()/,:;<=>?@[\]{}`, r)
	})
}

// isPlainValue says whether the client leaves a value alone. It trims values,
// and turns line breaks into spaces.
func isPlainValue(value string) bool {
	return value == strings.TrimSpace(value) && !strings.ContainsFunc(value, unicode.IsControl)
}

// escape keeps different strings different in a header, and ordinary ones as they are.
func escape(s string) string {
	if isPlainValue(s) && !strings.Contains(s, "%") {
		return s
	}
	return url.PathEscape(s)
}

func unescape(s string) string {
	if plain, err := url.PathUnescape(s); err == nil {
		return plain
	}
	return s
}

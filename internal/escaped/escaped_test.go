package escaped_test

import (
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/escaped"
)

func requireStorable(t *testing.T, text string) {
	t.Helper()
	require.True(t, utf8.ValidString(text))
	require.NotContains(t, text, "\x00")
}

func TestF16_TextIsCleanedAndClipped(t *testing.T) {
	t.Parallel()
	assert.Equal(t, "naïve\n", escaped.Text("naïve\n"))
	assert.Equal(t, "a\uFFFDb\uFFFDc", escaped.Text("a\x00b\xffc"))
	assert.Equal(t, strings.Repeat("€", 666)+"\uFFFD…", escaped.Text(strings.Repeat("€", 2<<20)))
}

func TestParseMessageRefusesOtherText(t *testing.T) {
	t.Parallel()
	for _, text := range []string{``, `[]`, `{"key":"%zz"}`, `{"headers":{"%":""}}`} {
		_, err := escaped.ParseMessage(text, nil)
		assert.Error(t, err, text)
	}
}

func FuzzMessage(f *testing.F) {
	f.Add("id", "orders", "tn-a/ord-701", "ce_id", "a\x00\xff%41+\\u0000\"")
	f.Add("", "", `{"id":"%41","headers":{"a":"b"}}`, "", "")
	f.Fuzz(func(t *testing.T, id, topic, key, name, value string) {
		requireStorable(t, escaped.Text(value))

		message := bus.Message{ID: id, Topic: topic, Key: key, Origin: value, Headers: map[string]string{name: value, value: id}, Body: []byte(key)}
		text := escaped.Message(message)
		requireStorable(t, text)
		require.NotContains(t, text, `\u0000`, "jsonb refuses it")
		got, err := escaped.ParseMessage(text, message.Body)
		require.NoError(t, err)
		require.Equal(t, message, got)

		if parsed, err := escaped.ParseMessage(key, nil); err == nil {
			again, err := escaped.ParseMessage(escaped.Message(parsed), nil)
			require.NoError(t, err)
			require.Equal(t, parsed, again)
		}
	})
}

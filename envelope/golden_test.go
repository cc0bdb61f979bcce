package envelope_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// golden is one event in every released form. Brokers and receipts hold these
// for longer than a release lasts: add files to testdata/golden, and change none.
type golden struct {
	Event    json.RawMessage          `json:"event"`
	Digest   string                   `json:"digest"`
	Messages map[string]goldenMessage `json:"messages"` // by codec
}

type goldenMessage struct {
	ID         string            `json:"id,omitempty"`
	Topic      string            `json:"topic"`
	Key        string            `json:"key"`
	Headers    map[string]string `json:"headers"`
	Body       string            `json:"body,omitempty"`
	BinaryBody []byte            `json:"bodyBase64,omitempty"`
}

func (m goldenMessage) message() bus.Message {
	return bus.Message{ID: m.ID, Topic: m.Topic, Key: m.Key, Headers: m.Headers, Body: append(m.BinaryBody, m.Body...)}
}

func goldens(t testing.TB) map[string]golden {
	t.Helper()
	paths, err := filepath.Glob("testdata/golden/*.json")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	byName := map[string]golden{}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		var g golden
		require.NoError(t, json.Unmarshal(text, &g))
		byName[filepath.Base(path)] = g
	}
	return byName
}

func TestReleasedFormsNeverChange(t *testing.T) {
	t.Parallel()
	for name, g := range goldens(t) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var event envelope.Event
			require.NoError(t, json.Unmarshal(g.Event, &event))
			require.NoError(t, event.Validate(0))
			assert.Equal(t, g.Digest, event.Digest().String())
			text, err := json.Marshal(event)
			require.NoError(t, err)
			assert.JSONEq(t, string(g.Event), string(text))

			for name, codec := range codecs {
				require.Contains(t, g.Messages, name)
				message := g.Messages[name].message()
				assert.Equal(t, message, encode(t, codec, event), name)
				requireSame(t, event, decode(t, codec, message))
			}
		})
	}
}

package envelope_test

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/envelope"
)

// addSeed spells headers as lines of name=value, which a fuzzer can change.
func addSeed(f *testing.F, message bus.Message) {
	var lines []string
	for _, name := range slices.Sorted(maps.Keys(message.Headers)) {
		lines = append(lines, name+"="+message.Headers[name])
	}
	f.Add(strings.Join(lines, "\n"), message.Body)
}

// fuzzCodec requires that a message reads the same each time, that errors name
// a field, and that what is read can be written and read again.
func fuzzCodec(f *testing.F, codec envelope.Codec) {
	f.Fuzz(func(t *testing.T, lines string, body []byte) {
		message := bus.Message{Topic: "orders", Headers: map[string]string{}, Body: body}
		for line := range strings.SplitSeq(lines, "\n") {
			name, value, _ := strings.Cut(line, "=")
			message.Headers[name] = value
		}
		event, err := codec.Decode(message)
		again, errAgain := codec.Decode(message)
		requireSame(t, event, again)
		require.Equal(t, err, errAgain)
		if err != nil {
			require.ErrorAs(t, err, new(*envelope.FieldError))
			return
		}
		if event.Validate(0) == nil {
			requireSame(t, event, decode(t, binary, encode(t, binary, event)))
			requireSame(t, event, decode(t, structured, encode(t, structured, event)))
		}
	})
}

func FuzzCloudEvents(f *testing.F) {
	for _, g := range goldens(f) {
		addSeed(f, g.Messages["binary"].message())
		addSeed(f, g.Messages["structured"].message())
	}
	fuzzCodec(f, binary)
}

func FuzzWatermill(f *testing.F) {
	addSeed(f, watermillMessage())
	addSeed(f, encode(f, envelope.Watermill{}, full()))
	fuzzCodec(f, envelope.Watermill{})
}

// FuzzMetadata holds our reader of JSON objects against package json.
func FuzzMetadata(f *testing.F) {
	f.Add(`{"a":"b\u00e9\"", "c" : [1,{"d":"}"}], "e":null, "f":1.5}`)
	f.Add(`{"\ud83d\ude00":"\\", "a":"1", "a":"1"}`)
	f.Fuzz(func(t *testing.T, text string) {
		event, err := binary.Decode(binaryWith(t, "ce_metadata", text))
		text = strings.TrimSpace(text)
		var members map[string]json.RawMessage
		if text != "" && json.Unmarshal([]byte(text), &members) != nil {
			requireField(t, err, "metadata")
			return
		}
		if err != nil {
			// What is left to refuse is a repeated key or bad text, and package json rewrites both.
			tidy, _ := json.Marshal(members)
			require.NotEqual(t, string(tidy), strings.NewReplacer(`\u`, "").Replace(strings.ToValidUTF8(text, "")))
			return
		}
		require.Len(t, event.Metadata, len(members))
		for key, value := range members {
			var want string
			if json.Unmarshal(value, &want) != nil {
				want = string(value)
			}
			require.Equal(t, want, event.Metadata[key])
		}
	})
}

func FuzzJSONForm(f *testing.F) {
	for _, g := range goldens(f) {
		f.Add([]byte(g.Event))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var event, again envelope.Event
		if json.Unmarshal(text, &event) != nil || event.Validate(0) != nil {
			return
		}
		text, err := json.Marshal(event)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(text, &again))
		require.Equal(t, event.Digest(), again.Digest())
	})
}

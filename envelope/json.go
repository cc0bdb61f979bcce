package envelope

import (
	"bytes"
	"encoding/json"
	"strings"
	"unicode/utf8"
)

const jsonContentType = "application/json"

var byteOrderMark = []byte("\xef\xbb\xbf")

// isJSON follows CloudEvents, where data with no content type is JSON.
func isJSON(contentType string) bool {
	mediaType, _, _ := strings.Cut(contentType, ";")
	mediaType = strings.ToLower(strings.TrimSpace(mediaType))
	return mediaType == "" || strings.HasSuffix(mediaType, "/json") || strings.HasSuffix(mediaType, "+json")
}

// embedJSON returns the data as it reads inside a JSON document, or nil if it
// is not JSON, and whether that is the data byte for byte.
func (e Event) embedJSON() (embedded json.RawMessage, exact bool) {
	if len(e.Data) == 0 {
		return nil, true
	}
	if !isJSON(e.ContentType) || !utf8.Valid(e.Data) {
		return nil, false
	}
	embedded, err := json.Marshal(json.RawMessage(e.Data))
	return embedded, err == nil && bytes.Equal(embedded, e.Data)
}

type jsonForm struct {
	Header
	Data       json.RawMessage `json:"data,omitempty"`
	DataBase64 []byte          `json:"dataBase64,omitempty"`
}

// MarshalJSON writes the header's fields, and JSON data as "data". Data that
// is not JSON, or that embedding would respell, is in "dataBase64", so that
// the digest survives.
func (e Event) MarshalJSON() ([]byte, error) {
	embedded, exact := e.embedJSON()
	form := jsonForm{Header: e.Header, Data: embedded}
	if !exact {
		form.DataBase64 = e.Data
	}
	return json.Marshal(form)
}

// UnmarshalJSON reads what [Event.MarshalJSON] writes, also once indented.
func (e *Event) UnmarshalJSON(text []byte) error {
	var form jsonForm
	if err := json.Unmarshal(text, &form); err != nil {
		return err
	}
	*e = Event{Header: form.Header, Data: form.DataBase64}
	if e.Data == nil && form.Data != nil {
		e.Data, _ = json.Marshal(form.Data) // undoes indenting; the data has just been parsed
	}
	e.OccurredAt, e.AppendedAt = instant(e.OccurredAt), instant(e.AppendedAt)
	return nil
}

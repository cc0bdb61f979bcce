package envelope

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
)

const structuredContentType = "application/cloudevents+json"

// isStructured follows the bindings, where every event format shares a prefix.
func isStructured(contentType string) bool {
	const prefix = "application/cloudevents"
	contentType = strings.TrimSpace(contentType)
	return len(contentType) >= len(prefix) && strings.EqualFold(contentType[:len(prefix)], prefix)
}

func encodeStructured(event *Event, attrs *attributes) []byte {
	body := append(make([]byte, 0, 768+len(event.Data)), '{')
	for attr, value := range attrs.values {
		if value != "" {
			body = appendMember(body, attributeNames[attr], value)
		}
	}
	switch embedded, exact := event.embedJSON(); {
	case !exact:
		body = append(base64.StdEncoding.AppendEncode(append(body, `"data_base64":"`...), event.Data), '"')
	case embedded != nil:
		body = append(append(body, `"data":`...), embedded...)
	default:
		body = body[:len(body)-1]
	}
	return append(body, '}')
}

// readStructured adds the body's attributes to those of the headers, which a
// sender may use to repeat them, and returns the data.
func (a *attributes) readStructured(body []byte) ([]byte, error) {
	var data, dataBase64 dataMember
	body = bytes.TrimPrefix(body, byteOrderMark)
	whole := eachMember(body, func(quotedName, value []byte) {
		name, _ := jsonText(quotedName)
		name = strings.ToLower(name)
		switch attr, known := attributeByName[name]; {
		case known:
			a.setJSON(attr, value)
		case name == "data":
			data.set(value)
		case name == "data_base64" && string(value) != `""`:
			dataBase64.set(value)
		}
	})
	switch {
	case !whole:
		a.cutShort = true
		return nil, invalid("body", "is not a JSON object%s: if it is not meant to be a CloudEvent in structured mode, "+
			"send the ce_ headers or set the consumer's Codec", syntaxProblem(body))
	case data.repeated || dataBase64.repeated || data.given() && dataBase64.given():
		return nil, invalid("data", "%s", flawTexts[repeated])
	case dataBase64.given():
		text, _ := jsonText(dataBase64.value)
		decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(text, "=\r\n"))
		if err != nil || text == "" || dataBase64.value[0] != '"' {
			return nil, invalid("data_base64", "is not a Base64 string")
		}
		return decoded, nil
	case data.value == nil || isJSON(a.values[attrContentType]):
		return data.value, nil
	}
	text, ok := jsonText(data.value)
	if !ok {
		return nil, invalid("data", "%s: send other bytes as data_base64", flawTexts[notText])
	}
	return []byte(text), nil
}

func syntaxProblem(body []byte) string {
	if err, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(body, &struct{}{})); ok {
		return fmt.Sprintf(" (byte %d: %v)", err.Offset, err)
	}
	return ""
}

func (a *attributes) setJSON(attr attribute, value []byte) {
	text, ok := jsonText(value)
	if !ok || value[0] == '[' || value[0] == '{' && attr != attrMetadata {
		a.flaws[attr] = notText
		return
	}
	if value[0] != '"' && (attr == attrVersion || attr == attrSequence) {
		if digits, whole := wholeNumber(text); whole { // in a JSON number, a point never groups thousands
			text = digits
		}
	}
	a.set(attr, text)
}

// dataMember is "data" or "data_base64". A null gives way to anything else.
type dataMember struct {
	value    []byte
	repeated bool
}

func (m *dataMember) given() bool { return m.value != nil && string(m.value) != "null" }

func (m *dataMember) set(value []byte) {
	if !m.given() {
		m.value = value
	} else if string(value) != "null" && !bytes.Equal(m.value, value) {
		m.repeated = true
	}
}

package envelope

import (
	"bytes"
	"cmp"
	"encoding/json"
	"strings"

	"github.com/parcelflow/waybill/bus"
)

const (
	contentTypeHeader     = "content-type"
	structuredContentType = "application/cloudevents+json"
)

// CloudEvents is the default [Codec]: CloudEvents 1.0 in its Kafka binding.
//
// The aggregate is the subject. The extensions are tenantid, eventversion,
// aggregatesequence, closesstream, appendedat, traceid, traceparent,
// tracestate, correlationid, causationid and metadata (a JSON object), all
// written as strings.
//
// It reads both modes, whoever wrote them. An event without eventversion is
// version 1, and one without aggregatesequence is unsequenced.
type CloudEvents struct {
	// Structured writes the whole event as one JSON body. The default is
	// binary mode: attributes in headers, and the data as the body.
	Structured bool
}

var binaryHeaderNames = func() (names [attributeCount]string) {
	for attr, name := range attributeNames {
		names[attr] = "ce_" + name
	}
	names[attrContentType] = contentTypeHeader
	return names
}()

// Encode implements [Codec].
func (c CloudEvents) Encode(event Event) (bus.Message, error) {
	message, attrs := event.Message(), attributesOf(&event.Header)
	if c.Structured {
		body, err := encodeStructured(event, &attrs)
		message.Headers, message.Body = map[string]string{contentTypeHeader: structuredContentType}, body
		return message, err
	}
	message.Headers = make(map[string]string, 14)
	for attr, value := range attrs.values {
		if value != "" {
			message.Headers[binaryHeaderNames[attr]] = value
		}
	}
	return message, nil
}

func encodeStructured(event Event, attrs *attributes) ([]byte, error) {
	document := map[string]any{}
	for attr, value := range attrs.values {
		if value != "" {
			document[attributeNames[attr]] = value
		}
	}
	if embedded, exact := event.embedJSON(); !exact {
		document["data_base64"] = event.Data
	} else if embedded != nil {
		document["data"] = embedded
	}
	return json.Marshal(document)
}

// Decode implements [Codec].
func (CloudEvents) Decode(message bus.Message) (Event, error) {
	attrs := binaryAttributes(message.Headers)
	data, problem := message.Body, error(nil)
	// Some brokers carry no content type, so a body alone may be the event too.
	if attrs.values[attrSpecVersion] == "" && attrs.values[attrID] == "" ||
		strings.HasPrefix(strings.ToLower(attrs.values[attrContentType]), structuredContentType) {
		attrs = attributes{}
		data, problem = decodeStructured(message.Body, &attrs)
	}
	header, err := attrs.header(message.Topic)
	problem = cmp.Or(problem, err)
	if version := attrs.values[attrSpecVersion]; problem == nil && version != "1.0" {
		problem = invalid("specversion", `is %.64q, not "1.0": is this a CloudEvent?`, version)
	}
	return Event{Header: header, Data: data}, problem
}

// binaryAttributes takes the prefixes of the Kafka, HTTP and AMQP bindings.
func binaryAttributes(headers map[string]string) (attrs attributes) {
	for name, value := range headers {
		name = strings.ToLower(name)
		if name == contentTypeHeader {
			attrs.set(attrContentType, value)
			continue
		}
		for _, prefix := range [...]string{"ce_", "ce-", "cloudevents_", "cloudevents:"} {
			if rest, ok := strings.CutPrefix(name, prefix); ok {
				if attr, known := attributeByName[rest]; known {
					attrs.set(attr, value)
				}
				break
			}
		}
	}
	return attrs
}

// decodeStructured walks the members itself, since a map would hide repeats.
func decodeStructured(body []byte, attrs *attributes) ([]byte, error) {
	body = bytes.TrimPrefix(body, byteOrderMark)
	members := json.NewDecoder(bytes.NewReader(body))
	if open, _ := members.Token(); open != json.Delim('{') || !json.Valid(body) {
		return nil, invalid("specversion", "there are no CloudEvents headers, and the body is not a JSON object")
	}
	var data json.RawMessage
	var dataName string
	var problem error
	for members.More() {
		// Neither can fail in a valid object.
		token, _ := members.Token()
		var value json.RawMessage
		_ = members.Decode(&value)

		name, _ := token.(string)
		name = strings.ToLower(name)
		if attr, known := attributeByName[name]; known {
			attrs.set(attr, jsonText(value))
		} else if name == "data" || name == "data_base64" && jsonText(value) != "" {
			if data != nil && string(data) != "null" && string(value) != "null" {
				problem = invalid("data", "is given twice")
			}
			if data == nil || string(value) != "null" {
				data, dataName = value, name
			}
		}
	}
	switch {
	case dataName == "data_base64":
		var decoded []byte
		if err := json.Unmarshal(data, &decoded); err != nil {
			return nil, &FieldError{Field: dataName, Err: err}
		}
		return decoded, problem
	case !isJSON(attrs.values[attrContentType]):
		return []byte(jsonText(data)), problem
	}
	return data, problem
}

// jsonText returns a string's content, nothing for null, and any other value
// as it is spelled, so that 7 and "7" read alike.
func jsonText(value json.RawMessage) string {
	var text string
	if err := json.Unmarshal(value, &text); err != nil {
		return string(value)
	}
	return text
}

package envelope

import (
	"cmp"
	"strings"

	"github.com/parcelflow/waybill/bus"
)

const (
	specVersion       = "1.0"
	contentTypeHeader = "content-type"
)

// CloudEvents is the default [Codec]: CloudEvents 1.0 in its Kafka binding.
//
// The aggregate is the subject. The extensions are tenantid, eventversion,
// aggregatesequence, closesstream, appendedat, traceid, traceparent,
// tracestate, correlationid, causationid and metadata (a JSON object), all
// written as strings.
//
// It reads both modes, whoever wrote them. An event without eventversion is
// version 1, and one without aggregatesequence is unsequenced. One without
// a trace context takes that of the plain traceparent and tracestate headers.
type CloudEvents struct {
	// Structured writes the whole event as one JSON body, in which data that is
	// not compact JSON grows by a third. The default is binary mode: attributes
	// in headers, and the data as the body.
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
	// In binary mode, data that is itself a CloudEvent would be taken for the event.
	if c.Structured || isStructured(event.ContentType) {
		message.Headers = map[string]string{contentTypeHeader: structuredContentType}
		message.Body = encodeStructured(&event, &attrs)
		return message, nil
	}
	message.Headers = make(map[string]string, 14) // the most that fit the map's second size
	for attr, value := range attrs.values {
		if value != "" {
			message.Headers[binaryHeaderNames[attr]] = value
		}
	}
	return message, nil
}

// Decode implements [Codec].
func (CloudEvents) Decode(message bus.Message) (Event, error) {
	attrs := binaryAttributes(message.Headers)
	return attrs.cloudEvent(message)
}

// announced reports whether the headers say that the message is a CloudEvent.
func (a *attributes) announced() bool {
	return a.values[attrSpecVersion] != "" || a.values[attrID] != "" ||
		a.flaws[attrContentType] == 0 && isStructured(a.values[attrContentType])
}

// cloudEvent reads a message whose headers are already in a.
func (a *attributes) cloudEvent(message bus.Message) (Event, error) {
	data, problem := message.Body, error(nil)
	// Some brokers carry no content type, so a body alone may be the event too.
	// Two content types are an error in either mode, and tell neither.
	if a.flaws[attrContentType] != 0 {
		a.cutShort = true
	} else if !a.announced() || isStructured(a.values[attrContentType]) {
		a.values[attrContentType] = ""
		data, problem = a.readStructured(message.Body)
	}
	header, err := a.header(message.Topic)
	problem = cmp.Or(problem, err)
	if version := a.values[attrSpecVersion]; problem == nil && strings.TrimSpace(version) != specVersion {
		problem = invalid("specversion", `is %.64q, not "1.0": is this a CloudEvent? If not, set the consumer's Codec`, version)
		// Another format may name its tenant in another way.
		header.TenantID = cmp.Or(header.TenantID, UnreadableTenant)
	}
	return Event{Header: header, Data: data}, problem
}

func binaryAttributes(headers map[string]string) (attrs attributes) {
	for name, value := range headers {
		name = strings.ToLower(name)
		if attr, known := binaryAttribute(name); known {
			attrs.set(attr, value)
		} else {
			attrs.plain.set(name, value)
		}
	}
	return attrs
}

// binaryAttribute takes the prefixes of the Kafka, HTTP and AMQP bindings.
func binaryAttribute(lowerName string) (attr attribute, known bool) {
	for _, prefix := range [...]string{"ce_", "ce-", "cloudevents_", "cloudevents:"} {
		if rest, ok := strings.CutPrefix(lowerName, prefix); ok {
			attr, known = attributeByName[rest]
			return attr, known
		}
	}
	return attrContentType, lowerName == contentTypeHeader
}

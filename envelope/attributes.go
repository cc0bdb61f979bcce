package envelope

import (
	"cmp"
	"strconv"
	"strings"
	"time"

	"github.com/parcelflow/waybill/bus"
)

// attribute is one field of a [Header] on the wire, where all are text.
type attribute int

const (
	attrSpecVersion attribute = iota
	attrID
	attrType
	attrSource
	attrSubject
	attrTime
	attrContentType
	attrTenant
	attrVersion
	attrSequence
	attrClosesStream
	attrAppendedAt
	attrTraceID
	attrTraceParent
	attrTraceState
	attrCorrelation
	attrCausation
	attrMetadata
	attributeCount
)

var attributeNames = [attributeCount]string{
	attrSpecVersion: "specversion", attrID: "id", attrType: "type", attrSource: "source",
	attrSubject: "subject", attrTime: "time", attrContentType: "datacontenttype",
	attrTenant: "tenantid", attrVersion: "eventversion", attrSequence: "aggregatesequence",
	attrClosesStream: "closesstream", attrAppendedAt: "appendedat",
	attrTraceID: "traceid", attrTraceParent: "traceparent", attrTraceState: "tracestate",
	attrCorrelation: "correlationid", attrCausation: "causationid", attrMetadata: "metadata",
}

var attributeByName = func() map[string]attribute {
	byName := map[string]attribute{}
	for attr, name := range attributeNames {
		byName[name] = attribute(attr)
	}
	return byName
}()

// flaw is why an attribute that was given has no value.
type flaw uint8

const (
	repeated flaw = iota + 1
	notText
)

var flawTexts = [...]string{repeated: "is given twice, with different values", notText: "must be UTF-8 text"}

// attributes is a header as text. An empty value is an absent one.
type attributes struct {
	values [attributeCount]string
	flaws  [attributeCount]flaw
	plain  plainTrace
	// cutShort is set when a part of the message that may hold more cannot be read.
	cutShort bool
}

func attributesOf(h *Header) attributes {
	a := attributes{values: [attributeCount]string{
		attrSpecVersion: specVersion, attrID: h.EventID, attrType: h.EventType, attrSource: h.Source,
		attrSubject: h.AggregateID, attrTime: formatTime(h.OccurredAt), attrContentType: h.ContentType,
		attrTenant: h.TenantID, attrVersion: strconv.Itoa(h.EventVersion), attrAppendedAt: formatTime(h.AppendedAt),
		attrTraceParent: h.TraceParent, attrTraceState: h.TraceState,
		attrCorrelation: h.CorrelationID, attrCausation: h.CausationID, attrMetadata: formatMetadata(h.Metadata),
	}}
	if h.AggregateSequence != 0 {
		a.values[attrSequence] = strconv.FormatInt(h.AggregateSequence, 10)
	}
	if h.ClosesStream {
		a.values[attrClosesStream] = "true"
	}
	if h.TraceID != traceIDOf(h.TraceParent) {
		a.values[attrTraceID] = h.TraceID
	}
	return a
}

// set notes a value. A name may repeat it, in any spelling, but not disagree.
func (a *attributes) set(attr attribute, value string) {
	if value == "" {
		return
	}
	if earlier := a.values[attr]; earlier != "" && earlier != value || strings.Contains(value, bus.HeaderSeparator) {
		a.flaws[attr] = repeated
	}
	a.values[attr] = value
}

func (a *attributes) setDefault(attr attribute, value string) {
	a.values[attr] = cmp.Or(a.values[attr], value)
}

// header returns every field that can be read, and the first problem.
func (a *attributes) header(topic string) (Header, error) {
	v := &a.values
	var problem error
	for attr, flaw := range a.flaws {
		if flaw != 0 {
			problem = cmp.Or(problem, invalid(attributeNames[attr], "%s", flawTexts[flaw]))
			v[attr] = ""
		}
	}
	if a.flaws[attrTenant] != 0 || a.cutShort {
		a.setDefault(attrTenant, UnreadableTenant)
	}
	h := Header{
		EventID: v[attrID], EventType: v[attrType], Source: v[attrSource], Topic: topic,
		TenantID: v[attrTenant], AggregateID: v[attrSubject], ContentType: v[attrContentType],
		CorrelationID: v[attrCorrelation], CausationID: v[attrCausation],
	}
	h.TraceID, h.TraceParent, h.TraceState = a.trace()
	const aTime = "an ISO 8601 time with an offset"
	h.EventVersion = parse(a, attrVersion, 1, parseWhole[int], "a whole number", &problem)
	h.AggregateSequence = parse(a, attrSequence, 0, parseWhole[int64], "a whole number", &problem)
	h.ClosesStream = parse(a, attrClosesStream, false, parseBool, "true or false", &problem)
	h.OccurredAt = instant(parse(a, attrTime, time.Time{}, parseTime, aTime, &problem))
	h.AppendedAt = instant(parse(a, attrAppendedAt, time.Time{}, parseTime, aTime, &problem))
	h.Metadata = parse(a, attrMetadata, nil, parseMetadata, "a JSON object with one text for each key", &problem)
	if problem == nil && !a.cutShort && h.AggregateID == "" && h.AggregateSequence == 0 {
		h.AggregateID = h.EventID // an event about nothing in particular is a stream of its own
	}
	return h, problem
}

// parse returns absent for an attribute that is missing or cannot be read.
func parse[T any](a *attributes, attr attribute, absent T, read func(string) (T, bool), want string, problem *error) T {
	text := strings.TrimSpace(a.values[attr])
	if text == "" {
		return absent
	}
	value, ok := read(text)
	if !ok {
		*problem = cmp.Or(*problem, invalid(attributeNames[attr], "%.64q is not %s", text, want))
		return absent
	}
	return value
}

func parseBool(text string) (value, ok bool) {
	value, err := strconv.ParseBool(text)
	return value, err == nil
}

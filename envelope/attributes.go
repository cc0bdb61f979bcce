package envelope

import (
	"cmp"
	"encoding/json"
	"strconv"
	"strings"
	"time"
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

// attributes is a header as text. An empty value is an absent one.
type attributes struct {
	values    [attributeCount]string
	ambiguous [attributeCount]bool
}

func attributesOf(h *Header) attributes {
	a := attributes{values: [attributeCount]string{
		attrSpecVersion: "1.0", attrID: h.EventID, attrType: h.EventType, attrSource: h.Source,
		attrSubject: h.AggregateID, attrTime: formatTime(h.OccurredAt), attrContentType: h.ContentType,
		attrTenant: h.TenantID, attrVersion: strconv.Itoa(h.EventVersion), attrAppendedAt: formatTime(h.AppendedAt),
		attrTraceParent: h.TraceParent, attrTraceState: h.TraceState,
		attrCorrelation: h.CorrelationID, attrCausation: h.CausationID,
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
	if len(h.Metadata) > 0 {
		encoded, _ := json.Marshal(h.Metadata) // a map of strings always encodes
		a.values[attrMetadata] = string(encoded)
	}
	return a
}

// set notes a value. Two spellings of a name may repeat it, but not disagree.
func (a *attributes) set(attr attribute, value string) {
	if value == "" {
		return
	}
	if earlier := a.values[attr]; earlier != "" && earlier != value {
		a.ambiguous[attr] = true
	}
	a.values[attr] = value
}

// header returns every field that can be read, and the first problem.
func (a *attributes) header(topic string) (Header, error) {
	var problem error
	for attr, ambiguous := range a.ambiguous {
		if ambiguous {
			problem = cmp.Or(problem, invalid(attributeNames[attr], "is given twice, with different values"))
			a.values[attr] = ""
		}
	}
	v := &a.values
	h := Header{
		EventID: v[attrID], EventType: v[attrType], EventVersion: 1, Source: v[attrSource], Topic: topic,
		TenantID: v[attrTenant], AggregateID: v[attrSubject], ContentType: v[attrContentType],
		TraceID: cmp.Or(v[attrTraceID], traceIDOf(v[attrTraceParent])), TraceParent: v[attrTraceParent],
		TraceState: v[attrTraceState], CorrelationID: v[attrCorrelation], CausationID: v[attrCausation],
	}
	problem = cmp.Or(problem,
		parse(a, attrVersion, &h.EventVersion, "a whole number", strconv.Atoi),
		parse(a, attrSequence, &h.AggregateSequence, "a whole number", parseInt64),
		parse(a, attrClosesStream, &h.ClosesStream, "true or false", strconv.ParseBool),
		parse(a, attrTime, &h.OccurredAt, "an RFC 3339 time with an offset", parseTime),
		parse(a, attrAppendedAt, &h.AppendedAt, "an RFC 3339 time with an offset", parseTime),
		parse(a, attrMetadata, &h.Metadata, "a JSON object of strings", parseMetadata),
	)
	if problem == nil && h.AggregateID == "" && v[attrSequence] == "" {
		h.AggregateID = h.EventID // an event about nothing in particular is a stream of its own
	}
	return h, problem
}

func parse[T any](a *attributes, attr attribute, into *T, want string, read func(string) (T, error)) error {
	text := strings.TrimSpace(a.values[attr])
	if text == "" {
		return nil
	}
	value, err := read(text)
	if err != nil {
		return invalid(attributeNames[attr], "%.64q is not %s", text, want)
	}
	*into = value
	return nil
}

func parseInt64(text string) (int64, error) { return strconv.ParseInt(text, 10, 64) }

func parseMetadata(text string) (metadata map[string]string, err error) {
	err = json.Unmarshal([]byte(text), &metadata)
	return metadata, err
}

// parseTime also takes what RFC 3339 allows and package time does not: lower
// case, a space for the T, and a leap second.
func parseTime(text string) (time.Time, error) {
	text = strings.Replace(strings.ToUpper(text), " ", "T", 1)
	if len(text) > 19 && text[16:19] == ":60" {
		text = text[:16] + ":59" + text[19:]
	}
	t, err := time.Parse(time.RFC3339Nano, text)
	return instant(t), err
}

func formatTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return instant(t).Format(time.RFC3339Nano)
}

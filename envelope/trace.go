package envelope

import (
	"regexp"
	"strings"

	"github.com/parcelflow/waybill/bus"
)

var traceParentForm = regexp.MustCompile(`^[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$`)

// traceIDOf cuts the trace ID out of "00-<32 digits>-<16 digits>-<flags>". One of all zeros means no trace.
func traceIDOf(traceParent string) string {
	if len(traceParent) < 36 || traceParent[2] != '-' || traceParent[35] != '-' || strings.Trim(traceParent[3:35], "0") == "" {
		return ""
	}
	return traceParent[3:35]
}

// bareTraceID takes a trace ID, or a whole traceparent in its place, as Dapr sends.
func bareTraceID(id string) string {
	if traceParentForm.MatchString(id) {
		return traceIDOf(id)
	}
	return id
}

// plainTrace is the W3C headers without a prefix, which tracing libraries add
// on the way. They are no part of the event, so bad ones are ignored.
type plainTrace struct{ parent, state string }

// set notes a header, if it is one of the two.
func (p *plainTrace) set(lowerName, value string) {
	switch lowerName {
	case attributeNames[attrTraceParent]:
		p.parent = bus.JoinHeader(p.parent, strings.TrimSpace(value))
	case attributeNames[attrTraceState]:
		p.state = bus.JoinHeader(p.state, strings.TrimSpace(value))
	}
}

// trace returns the event's own trace context, or else that of the plain headers.
func (a *attributes) trace() (id, parent, state string) {
	id, parent, state = a.values[attrTraceID], a.values[attrTraceParent], a.values[attrTraceState]
	switch {
	case parent != "":
	case traceParentForm.MatchString(id):
		parent = id
	case traceParentForm.MatchString(a.plain.parent):
		parent = a.plain.parent
		if checkText("", a.plain.state, maxTraceStateBytes) == nil {
			state = a.plain.state
		}
	}
	if id = bareTraceID(id); id == "" {
		id = traceIDOf(parent)
	}
	return id, parent, state
}

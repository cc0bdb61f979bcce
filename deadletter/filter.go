package deadletter

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/parcelflow/waybill/internal/audit"
)

// Filter selects letters. A letter must match every field that is set.
type Filter struct {
	// Tenant is whose letters to select. Empty or [AllTenants] selects every
	// tenant's and those of no known tenant, and needs authority over all.
	Tenant string `json:"tenantId,omitzero"`
	Owner  string `json:"owner,omitzero"`
	// Source, Topic and Aggregate, with Tenant, name a stream.
	Source    string `json:"source,omitzero"`
	Topic     string `json:"topic,omitzero"`
	Aggregate string `json:"aggregateId,omitzero"`
	EventID   string `json:"eventId,omitzero"`
	EventType string `json:"eventType,omitzero"`
	Cause     Cause  `json:"cause,omitzero"`
	// States is the states to select. The default is every state in a
	// listing, and only [Quarantined] in a bulk decision.
	States []State `json:"states,omitempty"`
	// Since and Until bound the time of parking. Until itself is left out.
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
}

// operators admits a statement over a table named p to the operators' indexes.
const operators = `p.parked_at > '-infinity'`

const matchesFilter = operators + `
	AND (@tenant::text = '' OR p.tenant_id = @tenant::text)
	AND (@owner::text = '' OR p.owner = @owner::text)
	AND (@source::text = '' OR p.source = @source::text)
	AND (@topic::text = '' OR p.topic = @topic::text)
	AND (@aggregate::text = '' OR p.aggregate_id = @aggregate::text)
	AND (@event_id::text = '' OR p.event_id = @event_id::text)
	AND (@event_type::text = '' OR p.event_type = @event_type::text)
	AND (@cause::text = '' OR p.cause = @cause::text)
	AND (@states::text[] IS NULL OR p.state = ANY (@states::text[]))
	AND (@since::timestamptz IS NULL OR p.parked_at >= @since::timestamptz)
	AND (@until::timestamptz IS NULL OR p.parked_at < @until::timestamptz)`

type term struct{ name, value string }

func (f Filter) terms() []term {
	tenant := f.Tenant
	if tenant == AllTenants {
		tenant = ""
	}
	return []term{
		{"tenant", tenant}, {"owner", f.Owner}, {"source", f.Source}, {"topic", f.Topic}, {"aggregate", f.Aggregate},
		{"event_id", f.EventID}, {"event_type", f.EventType}, {"cause", strings.ToUpper(string(f.Cause))},
	}
}

// args checks f and returns the values for matchesFilter. A misspelt cause or
// state is an error, since an empty list would read as good news.
func (f Filter) args() (pgx.NamedArgs, error) {
	args := pgx.NamedArgs{"since": optionalTime(f.Since), "until": optionalTime(f.Until)}
	for _, t := range f.terms() {
		if err := audit.CheckIdentifier(t.name, t.value); t.value != "" && err != nil {
			return nil, err
		}
		args[t.name] = t.value
	}
	if f.Cause != "" && !slices.Contains(Causes(), Cause(strings.ToUpper(string(f.Cause)))) {
		return nil, audit.Invalid("cause %q is none of %v", f.Cause, Causes())
	}
	var states []string
	for _, state := range f.States {
		state = State(strings.ToLower(string(state)))
		if !slices.Contains(States(), state) {
			return nil, audit.Invalid("state %.64q is none of %v", state, States())
		}
		states = append(states, string(state))
	}
	args["states"] = states
	return args, nil
}

// String returns the fields that are set, for people to read.
func (f Filter) String() string {
	terms := f.terms()
	for _, state := range f.States {
		terms = append(terms, term{"state", string(state)})
	}
	if !f.Since.IsZero() {
		terms = append(terms, term{"since", f.Since.UTC().Format(time.RFC3339)})
	}
	if !f.Until.IsZero() {
		terms = append(terms, term{"until", f.Until.UTC().Format(time.RFC3339)})
	}
	var set []string
	for _, t := range terms {
		if t.value != "" {
			set = append(set, t.name+"="+t.value)
		}
	}
	return cmp.Or(strings.Join(set, " "), "everything")
}

func optionalTime(t time.Time) pgtype.Timestamptz {
	return pgtype.Timestamptz{Time: t, Valid: !t.IsZero()}
}

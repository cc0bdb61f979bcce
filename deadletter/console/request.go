package console

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/spelling"
)

var errUnidentified = errors.New("sign in first")

// request is an HTTP request from a known user.
type request struct {
	*http.Request
	console *console
	user    User
	// params is the query. Posts name their target there too.
	params url.Values
}

func (c *console) accept(r *http.Request) (*request, error) {
	req := &request{Request: r, console: c}
	user, err := c.identify(r)
	if err != nil || user.Actor == "" {
		return req, errUnidentified
	}
	req.user = user
	// URL.Query would drop what it cannot parse, and so widen a filter.
	if req.params, err = url.ParseQuery(r.URL.RawQuery); err != nil {
		return req, audit.Invalid("%w", err)
	}
	return req, nil
}

// explain returns the status for err, and words that the user may see.
func (r *request) explain(err error) (status int, message string) {
	if conflict, ok := errors.AsType[*deadletter.ConflictError](err); ok {
		return http.StatusConflict, conflict.Error()
	}
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return http.StatusRequestEntityTooLarge, fmt.Sprintf("the request has more than %d bytes", tooLarge.Limit)
	}
	switch {
	case errors.Is(err, errUnidentified):
		return http.StatusUnauthorized, err.Error()
	case errors.Is(err, deadletter.ErrDenied):
		return http.StatusForbidden, deadletter.ErrDenied.Error()
	case errors.Is(err, deadletter.ErrNotFound):
		return http.StatusNotFound, err.Error()
	case errors.Is(err, deadletter.ErrInvalid):
		return http.StatusBadRequest, err.Error()
	}
	if !errors.Is(r.Context().Err(), context.Canceled) {
		r.console.logger.ErrorContext(r.Context(), "waybill console: request failed", "path", r.URL.Path, "error", err)
	}
	return http.StatusServiceUnavailable, "the database did not answer as it should: the service's log has the details"
}

func (r *request) param(name string) string { return strings.TrimSpace(r.params.Get(name)) }

// tenant returns the tenant in view, which may be AllTenants.
func (r *request) tenant() string {
	return cmp.Or(r.params.Get("tenantId"), r.user.Tenant, deadletter.AllTenants)
}

// databases returns the one that the request names, or else all.
func (r *request) databases() ([]*database, error) {
	name, all := r.params.Get("database"), r.console.databases
	if name == "" {
		return all, nil
	}
	i := slices.IndexFunc(all, func(db *database) bool { return db.Name == name })
	if i < 0 {
		return nil, audit.Invalid("there is no database %.64q", name)
	}
	return all[i : i+1], nil
}

func (r *request) database() (*database, error) {
	databases, err := r.databases()
	if err != nil {
		return nil, err
	}
	if len(databases) > 1 {
		return nil, audit.Invalid("name one database, with the parameter database")
	}
	return databases[0], nil
}

var listParams = []string{
	"database", "tenantId", "owner", "source", "topic", "aggregateId", "eventId", "eventType", "cause", "state", "since", "until",
	"after", "limit",
}

// filter reads the query. With no state it selects the dead letters.
func (r *request) filter() (deadletter.Filter, error) {
	filter := deadletter.Filter{
		Tenant: r.tenant(), Owner: r.params.Get("owner"), Source: r.params.Get("source"), Topic: r.params.Get("topic"),
		Aggregate: r.params.Get("aggregateId"), EventID: r.params.Get("eventId"), EventType: r.params.Get("eventType"),
	}
	for name := range r.params {
		if !slices.Contains(listParams, name) {
			return filter, audit.Invalid("there is no parameter %.64q; there are %s", name, strings.Join(listParams, ", "))
		}
		if len(r.params[name]) > 1 {
			return filter, audit.Invalid("the parameter %s is given twice", name)
		}
	}
	parseTime := func(text string) (time.Time, error) { return spelling.Time(text, time.Now()) }
	var errs [4]error
	filter.Cause, errs[0] = parse("cause", r.param("cause"), spelling.Cause)
	filter.States, errs[1] = parse("state", r.state(), spelling.States)
	filter.Since, errs[2] = parse("since", r.param("since"), parseTime)
	filter.Until, errs[3] = parse("until", r.param("until"), parseTime)
	return filter, cmp.Or(errs[:]...)
}

func (r *request) state() string {
	return cmp.Or(strings.ToLower(r.param("state")), string(deadletter.Quarantined))
}

// parse reads a parameter, or gives the zero value for an empty one.
func parse[T any](name, text string, read func(string) (T, error)) (value T, err error) {
	if text == "" {
		return value, nil
	}
	if value, err = read(text); err != nil {
		err = audit.Invalid("%s is %.64q; %w", name, text, err)
	}
	return value, err
}

func (r *request) page() (deadletter.Page, error) {
	limit, err := parseNumber("limit", r.param("limit"))
	return deadletter.Page{After: r.param("after"), Limit: limit}, err
}

func parseNumber(name, text string) (int, error) {
	number, err := strconv.Atoi(cmp.Or(strings.TrimSpace(text), "0"))
	if err != nil {
		return 0, audit.Invalid("%s is %.64q; it must be a whole number", name, text)
	}
	return number, nil
}

// link returns a relative URL with the given names and values, less the empty ones.
func link(path string, pairs ...string) string { return withParams(path, url.Values{}, pairs) }

func withParams(path string, params url.Values, pairs []string) string {
	for pair := range slices.Chunk(pairs, 2) {
		if params.Del(pair[0]); pair[1] != "" {
			params.Set(pair[0], pair[1])
		}
	}
	if len(params) == 0 {
		return path
	}
	return path + "?" + params.Encode()
}

// link is like the function, but stays with the tenant that the user picked.
func (r *request) link(path string, pairs ...string) string {
	return link(path, append([]string{"tenantId", r.params.Get("tenantId")}, pairs...)...)
}

// relink is like link, but keeps the whole query.
func (r *request) relink(path string, pairs ...string) string {
	params := url.Values{}
	for name := range r.params {
		if value := r.params.Get(name); value != "" {
			params.Set(name, value)
		}
	}
	return withParams(path, params, pairs)
}

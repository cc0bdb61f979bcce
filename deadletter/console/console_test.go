package console_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"html"
	"io"
	"log/slog"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strings"
	"testing"
	"uuid"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const alice, bob, operator = lettertest.Alice, lettertest.Bob, lettertest.Operator

func identify(r *http.Request) (console.User, error) {
	actor := r.Header.Get("Test-Actor")
	if actor == "" {
		return console.User{}, errors.New("no session")
	}
	return console.User{Actor: actor, Tenant: map[string]string{alice: "tn-a", lettertest.Reader: "tn-a", bob: "tn-b"}[actor]}, nil
}

// site is a console over one service and any other databases.
type site struct {
	*lettertest.Service
	t       testing.TB
	handler http.Handler
}

func newSite(t testing.TB, others ...console.Database) *site {
	s := &site{Service: lettertest.New(t), t: t}
	var err error
	s.handler, err = console.New(console.Config{
		Databases: append([]console.Database{{Name: "main", Pool: s.Pool, Schema: s.Schema}}, others...),
		Identify:  identify, Authorizer: lettertest.Authorize, Logger: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	return s
}

// send takes headers as names and values.
func (s *site) send(actor, method, target string, body io.Reader, headers ...string) *httptest.ResponseRecorder {
	request, response := httptest.NewRequest(method, "/ops/"+target, body), httptest.NewRecorder()
	request.Header.Set("Test-Actor", actor)
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	http.StripPrefix("/ops", s.handler).ServeHTTP(response, request)
	return response
}

func (s *site) get(actor, target string) *httptest.ResponseRecorder {
	return s.send(actor, http.MethodGet, target, nil)
}

func (s *site) postJSON(actor, target, body string) *httptest.ResponseRecorder {
	return s.send(actor, http.MethodPost, target, strings.NewReader(body), "Content-Type", "application/json")
}

func (s *site) postForm(actor, target string, form url.Values) *httptest.ResponseRecorder {
	return s.send(actor, http.MethodPost, target, strings.NewReader(form.Encode()), "Content-Type", "application/x-www-form-urlencoded")
}

func (s *site) ok(response *httptest.ResponseRecorder) string {
	s.t.Helper()
	require.Equal(s.t, http.StatusOK, response.Code, response.Body.String())
	return response.Body.String()
}

func decode[T any](s *site, response *httptest.ResponseRecorder) (value T) {
	s.t.Helper()
	require.NoError(s.t, json.Unmarshal([]byte(s.ok(response)), &value))
	return value
}

func TestNewRefusesAnUnguardedConsole(t *testing.T) {
	t.Parallel()
	one := console.Database{Name: "main", Pool: pgtest.Pool(t)}
	for want, config := range map[string]console.Config{
		"Identify":        {Databases: []console.Database{one}, Authorizer: lettertest.Authorize},
		"Authorizer":      {Databases: []console.Database{one}, Identify: identify},
		"at least one":    {Identify: identify, Authorizer: lettertest.Authorize},
		"name of its own": {Databases: []console.Database{one, one}, Identify: identify, Authorizer: lettertest.Authorize},
		"pool is nil":     {Databases: []console.Database{{Name: "main"}}, Identify: identify, Authorizer: lettertest.Authorize},
	} {
		_, err := console.New(config)
		assert.ErrorContains(t, err, want)
	}
}

func TestATenantSeesNothingOfAnother(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Quarantine("tn-b", "ord-901")
	pages := []string{"", "letters", "letters?state=all", "audit", "api/overview", "api/letters", "api/audit"}
	passing := regexp.MustCompile(`\d+ (ms|s|min)\b|\d{4}-\d\d-\d\dT[\d:.]+Z|\d\d:00 UTC`)
	look := func() (seen []string) {
		for _, page := range pages {
			seen = append(seen, passing.ReplaceAllString(s.ok(s.get(bob, page)), ""))
		}
		return seen
	}
	before := look()

	id := s.Quarantine("tn-a", "ord-701")
	s.Append("tn-a", "ord-702", lettertest.Order{})
	s.DeliverMessages(bus.Message{Topic: "orders", Body: []byte("junk")})
	s.ok(s.postJSON(alice, "api/letters/"+id+"/replay", ""))
	assert.Equal(t, http.StatusForbidden, s.postJSON(bob, "api/letters/"+id+"/waive", `{"reason":"x"}`).Code)
	assert.Equal(t, before, look())

	for _, page := range pages {
		path, _, _ := strings.Cut(page, "?")
		assert.Equal(t, http.StatusForbidden, s.get(bob, path+"?tenantId=tn-a").Code, page)
		assert.Equal(t, http.StatusForbidden, s.get(bob, path+"?tenantId=*").Code, page)
		assert.Equal(t, http.StatusUnauthorized, s.get("", page).Code, page)
	}
	for _, page := range []string{"letter?id=", "payload?id=", "api/letters/"} {
		theirs, missing := s.get(bob, page+id), s.get(bob, page+uuid.New().String())
		assert.Equal(t, http.StatusForbidden, theirs.Code)
		assert.Equal(t, missing.Body.String(), theirs.Body.String())
	}
}

func TestCrossSitePostsAreRefused(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	id := s.Quarantine("tn-a", "ord-701")
	for _, target := range []string{"decide?action=replay&id=" + id, "api/letters/" + id + "/replay", "api/bulk/replay", "bulk"} {
		assert.Equal(t, http.StatusForbidden, s.send(alice, http.MethodPost, target, nil, "Sec-Fetch-Site", "cross-site").Code)
		assert.Equal(t, http.StatusForbidden, s.send(alice, http.MethodPost, target, nil, "Origin", "https://other.test").Code)
		assert.Equal(t, http.StatusMethodNotAllowed, s.get(alice, target).Code)
	}
	assert.Zero(t, s.Count("audit"))
}

func TestContentIsShownAsText(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	const markup = `</textarea></pre><b id="x">`
	event := s.Event("tn-a", markup, 1, lettertest.Order{})
	event.Data = []byte(`{"problem": "</textarea></pre><b id=\"x\">\u202e\u001b"}`)
	message := s.Message(event)
	message.Headers[markup] = "\xff" + markup
	s.DeliverMessages(message)
	id := s.LetterID(event.EventID)
	s.ok(s.postJSON(alice, "api/bulk/replay", `{"dryRun": true}`))
	s.postJSON(bob, "api/letters/"+id+"/replay", `{"reason": "<b id=x>"}`)

	for _, page := range []string{"", "letters", "letter?id=" + id, "audit", "letters?owner=" + url.QueryEscape(markup)} {
		response := s.get(operator, page)
		assert.NotRegexp(t, "<b id|\u202e|\x1b|<script|style=", s.ok(response), page)
		assert.Contains(t, response.Header().Get("Content-Security-Policy"), "default-src 'none'")
	}
	assert.Contains(t, html.UnescapeString(s.ok(s.get(alice, "letter?id="+id))), "create the job: "+markup+`\u202e\x1b`)
	download := s.get(alice, "payload?id="+id)
	assert.Equal(t, string(event.Data), s.ok(download))
	assert.Equal(t, "application/octet-stream", download.Header().Get("Content-Type"))
}

func TestAReaderGetsNoButtons(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	id := s.Quarantine("tn-a", "ord-701")
	for _, page := range []string{"letters", "letter?id=" + id} {
		assert.Regexp(t, ">Replay.*</button>", s.ok(s.get(alice, page)))
		assert.NotRegexp(t, ">(Replay|Waive|Repair).*</button>", s.ok(s.get(lettertest.Reader, page)))
	}
}

func TestAPI(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	replayed, repaired := s.Quarantine("tn-a", "ord-1"), s.Quarantine("tn-a", "ord-2")
	s.Quarantine("tn-a", "ord-3")

	listing := decode[deadletter.Listing](s, s.get(alice, "api/letters?limit=2&since=2+hours+ago&cause=permanent-failure&state=dead,retrying"))
	require.Len(t, listing.Letters, 2)
	assert.Equal(t, replayed, decode[deadletter.Listing](s, s.get(alice, "api/letters?after="+listing.Next)).Letters[0].ID)

	ticket := decode[deadletter.Ticket](s, s.postJSON(alice, "api/letters/"+replayed+"/replay", ""))
	assert.Equal(t, ticket.ReplayID, decode[deadletter.Evidence](s, s.get(alice, "api/letters/"+replayed)).ReplayID)
	assert.Equal(t, http.StatusConflict, s.postJSON(alice, "api/letters/"+replayed+"/replay", "").Code)
	s.ok(s.postJSON(alice, "api/letters/"+repaired+"/repair", `{"repair": {"body": "e30="}}`))
	assert.Equal(t, http.StatusNotFound, s.get(operator, "api/letters/"+uuid.New().String()).Code)
	assert.Equal(t, http.StatusRequestEntityTooLarge, s.postJSON(alice, "api/bulk/waive", `{"reason": "`+strings.Repeat("x", 5<<20)).Code)

	// None of these may widen a bulk decision, or turn a dry run into a real one.
	for target, body := range map[string]string{
		"api/bulk/waive": `{}`, "api/bulk/repair": `{}`, "api/bulk/replay": `{"dry_run": true}`,
		"api/bulk/replay?": `{} {"dryRun": true}`, "api/bulk/replay?aggregate=ord-9": "", "api/bulk/replay?owner=%zz": "",
		"api/bulk/replay?limit=1": "", "api/bulk/replay?until=soon": "", "api/bulk/replay?tenantId=": "", "api/bulk/replay?owner=%20": "",
		"api/bulk/replay?owner=&owner=b": "",
		"api/bulk/replay?database=other": "", "api/letters/" + repaired + "/replay": `{"repair": {"version": 2}}`,
	} {
		assert.Equal(t, http.StatusBadRequest, s.postJSON(alice, target, body).Code, target)
	}
	assert.EqualValues(t, 1, decode[deadletter.BulkResult](s, s.postJSON(alice, "api/bulk/waive", `{"dryRun": true}`)).Matched)
	assert.EqualValues(t, 1, decode[deadletter.BulkResult](s, s.postJSON(alice, "api/bulk/waive", `{"reason": "junk"}`)).Requested)

	s.Fixed.Store(true)
	s.RunConsumer()
	s.AwaitCount(3, "parked WHERE closed_at IS NOT NULL")
	assert.ElementsMatch(t, []string{"ord-1.1", "ord-2.1"}, s.Effects())
	assert.Len(t, decode[deadletter.Trail](s, s.get(alice, "api/audit")).Entries, 7)
}

func TestBulkFormTouchesOnlyWhatWasConfirmed(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	selected := s.Quarantine("tn-a", "ord-1")
	s.Quarantine("tn-a", "ord-2")
	other := s.Quarantine("tn-b", "ord-3")

	assert.Equal(t, http.StatusBadRequest, s.postForm(alice, "confirm", url.Values{"do": {"replay selected"}}).Code)
	assert.Contains(t, s.ok(s.postForm(alice, "bulk", url.Values{"do": {"replay selected"}, "id": {selected, other}})), "Replay requested for 1 letter")

	form := url.Values{"do": {"waive matching"}, "reason": {"junk"}}
	assert.Regexp(t, `action="bulk\?until=\d{4}-`, s.ok(s.postForm(alice, "confirm?until=2h", form)), "a relative time is pinned")
	confirmation := s.ok(s.postForm(alice, "confirm", form))
	assert.Contains(t, confirmation, "Waive 1 letter?")
	s.Quarantine("tn-a", "ord-4")
	s.ok(s.postForm(alice, html.UnescapeString(regexp.MustCompile(`action="(bulk[^"]*)`).FindStringSubmatch(confirmation)[1]), form))
	assert.Equal(t, []string{"ord-1 replay", "ord-2 waive"}, pgtest.Column[string](t, s.Pool,
		`SELECT aggregate_id || ' ' || request FROM `+s.Schema+`.parked WHERE request IS NOT NULL ORDER BY 1`))
}

func TestBulkFormLeavesOutWhatWasQuarantinedSinceItsQuestion(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Quarantine("tn-a", "ord-1")
	retrying := s.Quarantine("tn-a", "ord-2")
	pgtest.Exec(t, s.Pool, `UPDATE `+s.Schema+`.parked SET state = 'retrying', cause = 'HANDLER_FAILED', due_at = now() WHERE id = $1::text::uuid`, retrying)

	form := url.Values{"do": {"replay matching"}}
	confirmation := s.ok(s.postForm(alice, "confirm", form))
	require.Contains(t, confirmation, "Replay 1 letter?")
	s.RunConsumer()
	s.AwaitCount(2, "parked WHERE state = 'quarantined'")

	// The second post is a reload, after the replay has failed again.
	for range 2 {
		s.ok(s.postForm(alice, html.UnescapeString(regexp.MustCompile(`action="(bulk[^"]*)`).FindStringSubmatch(confirmation)[1]), form))
		s.AwaitCount(2, "parked WHERE state = 'quarantined' AND request IS NULL")
		assert.Equal(t, []string{"ord-1.1"}, pgtest.Column[string](t, s.Pool, `SELECT subject FROM `+s.Schema+`.audit WHERE outcome = 'requested'`))
	}
}

func TestRepairFormKeepsAnUneditedPayload(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	event := s.Event("tn-a", "ord-701", 1, lettertest.Order{})
	event.Data, event.EventVersion = []byte("{\n\"problem\": \"x\"\r\n}"), 7
	s.Deliver(event)
	id := s.LetterID(event.EventID)
	s.RunConsumer()
	repair := func(text, file string) *deadletter.Repair {
		var body bytes.Buffer
		form := multipart.NewWriter(&body)
		require.NoError(t, errors.Join(form.WriteField("body", text), form.WriteField("version", " 1"), form.WriteField("headers", "a:b: c\r\n\r\n")))
		if file != "" {
			part, err := form.CreateFormFile("file", "payload.bin")
			require.NoError(t, err)
			_, err = io.WriteString(part, file)
			require.NoError(t, err)
		}
		require.NoError(t, form.Close())
		response := s.send(alice, http.MethodPost, "decide?action=repair&id="+id, &body, "Content-Type", form.FormDataContentType())
		require.Equal(t, http.StatusSeeOther, response.Code, response.Body.String())
		s.AwaitCount(0, "parked WHERE request IS NOT NULL")
		assert.Contains(t, s.ok(s.get(alice, response.Header().Get("Location"))), "Your decision was carried out")
		return decode[deadletter.Evidence](s, s.get(alice, "api/letters/"+id)).Repair
	}

	const asSentBack = "{\r\n\"problem\": \"x\"\r\n}"
	assert.Equal(t, &deadletter.Repair{Version: 1, Headers: map[string]string{"a:b": "c"}}, repair(asSentBack, ""))
	assert.Equal(t, "\x00\xff", string(repair(asSentBack, "\x00\xff").Body))
	assert.Equal(t, "{\n}", string(repair("{\r\n}", "").Body))
	assert.Len(t, s.Effects(), 1)
}

func TestOneBrokenDatabaseSpoilsOnlyItsSection(t *testing.T) {
	t.Parallel()
	second := lettertest.New(t)
	second.Quarantine("tn-b", "ord-901")
	s := newSite(t,
		console.Database{Name: "second", Pool: second.Pool, Schema: second.Schema},
		console.Database{Name: "unmigrated", Pool: second.Pool, Schema: pgtest.Schema(t)})
	s.Quarantine("tn-a", "ord-701")

	overview := s.ok(s.get(operator, ""))
	assert.Contains(t, overview, "2 dead letters across 2 tenants")
	assert.Contains(t, overview, "Cannot read <strong>unmigrated</strong>")
	assert.NotContains(t, overview, "SQLSTATE")
	assert.Regexp(t, `(?s)ord-701.*ord-901.*Cannot read`, s.ok(s.get(operator, "letters")))
	assert.Equal(t, http.StatusBadRequest, s.get(operator, "api/letters").Code)
	assert.Equal(t, http.StatusServiceUnavailable, s.get(operator, "api/letters?database=unmigrated").Code)
}

func TestOverviewShowsBacklogAndConsumers(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Deliver(s.Event("tn-a", "ord-700", 1, lettertest.Order{}))
	s.Append("tn-a", "ord-701", lettertest.Order{})
	s.Append("tn-a", "ord-702", lettertest.Order{})
	page := s.ok(s.get(alice, ""))
	assert.Contains(t, page, "No relay is running in <strong>main</strong>, and 2 events cannot go out")

	s.RunRelay()
	s.RunConsumer()
	s.AwaitCount(3, "effects")
	pgtest.Eventually(t, func() bool {
		page = s.ok(s.get(operator, ""))
		return strings.Count(page, ">running<") == 2 && strings.Contains(page, "0 events to publish")
	})
	admin, err := inbox.NewAdmin(s.Pool, deadletter.Config{Schema: s.Schema, Authorizer: lettertest.Authorize})
	require.NoError(t, err)
	require.NoError(t, admin.Pause(t.Context(), deadletter.Decision{Actor: alice}, lettertest.Consumer, "tn-a"))
	assert.Contains(t, s.ok(s.get(alice, "")), "paused for tn-a")
	assert.NotContains(t, s.ok(s.get(bob, "")), "paused")
}

func TestAnyPrefix(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	for prefix, targets := range map[string]map[string]int{
		"":      {"/": http.StatusOK, "/letters": http.StatusOK},
		"/a/b/": {"/a/b/": http.StatusOK, "/a/b/letters": http.StatusOK, "/a/b/assets/console.css": http.StatusOK},
		"/a/b":  {"/a/b": http.StatusSeeOther, "/a/b/assets/..%2Ftemplates%2Fframe.html": http.StatusBadRequest},
	} {
		for target, want := range targets {
			request, response := httptest.NewRequest(http.MethodGet, target, nil), httptest.NewRecorder()
			request.Header.Set("Test-Actor", operator)
			http.StripPrefix(prefix, s.handler).ServeHTTP(response, request)
			assert.Equal(t, want, response.Code, target)
			assert.NotRegexp(t, `(href|src|action)="(/|http)`, response.Body.String(), target)
			if want == http.StatusSeeOther {
				assert.Equal(t, "./b/", response.Header().Get("Location"))
			}
		}
	}
}

func TestStreamPicture(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	deliver := func(sequence int64, problem string) {
		s.Deliver(s.Event("tn-a", "ord-701", sequence, lettertest.Order{Problem: problem}))
	}
	picture := func(eventID string) (cells []string) {
		page := s.ok(s.get(alice, "letter?id="+s.LetterID(eventID)))
		for _, cell := range regexp.MustCompile(`<b>(.*?)</b> (\w+)`).FindAllStringSubmatch(page, -1) {
			cells = append(cells, cell[1]+" "+cell[2])
		}
		return cells
	}
	deliver(4, "no depot")
	deliver(1, "")
	deliver(2, "")
	assert.Equal(t, []string{"1–2 applied", "3 missing", "4 quarantined"}, picture("ord-701.4"))
	deliver(3, "")
	s.RunConsumer()
	s.AwaitCount(1, "parked WHERE cause = 'PERMANENT_FAILURE'")
	deliver(7, "")
	assert.Equal(t, []string{"1–3 applied", "4 quarantined", "5–6 missing", "7 waiting"}, picture("ord-701.7"))
}

func TestAnEventInTheBacklogIsShownThereAndNotAsMissing(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	s.Deliver(s.Event("tn-a", "ord-701", 3, lettertest.Order{}))
	s.HoldCall(s.Event("tn-a", "ord-701", 1, lettertest.Order{}))
	assert.Regexp(t, `(?s)<b>1</b> backlog.*<b>2</b> missing.*<b>3</b> quarantined`, s.ok(s.get(alice, "letter?id="+s.LetterID("ord-701.3"))))
	assert.Regexp(t, `(?s)1 event in the backlog.*1 outside call running`, s.ok(s.get(alice, "")))
	assert.NotContains(t, s.ok(s.get(bob, "")), "in the backlog")
}

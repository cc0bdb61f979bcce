// Package operator_test does a responder's whole job on each surface.
package operator_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"regexp"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/deadletter/console"
	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// A responder finds the stuck tenant's letter, shows fix the error that it read, and replays.
func TestA9_ResponderUnsticksATenant(t *testing.T) {
	for name, respond := range map[string]func(*testing.T, *lettertest.Service, func(string)){
		"library": byLibrary, "command line": byCommandLine, "browser": byBrowser,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := lettertest.New(t)
			s.RunRelay()
			s.RunConsumer()
			first, second := s.Append("tn-a", "ord-701", lettertest.Order{Problem: "no depot"}), s.Append("tn-a", "ord-701", lettertest.Order{})
			control := s.Append("tn-b", "ord-901", lettertest.Order{})
			s.AwaitCount(2, "parked")
			s.AwaitCount(1, "effects")
			respond(t, s, func(evidence string) {
				require.Contains(t, evidence, "no depot")
				s.Fixed.Store(true)
			})
			s.AwaitCount(3, "effects")
			assert.Equal(t, []string{control, first, second}, s.Effects())
			assert.Equal(t, 1, s.Count("audit WHERE actor = 'olga' AND action = 'replay' AND reason = 'depot added'"))
		})
	}
}

func byLibrary(t *testing.T, s *lettertest.Service, fix func(string)) {
	summary, err := s.Registry.Summary(t.Context(), "olga", "")
	require.NoError(t, err)
	stuck := summary.Groups[0]
	listing, err := s.Registry.List(t.Context(), "olga", deadletter.Filter{Tenant: stuck.Tenant, Cause: stuck.Cause}, deadletter.Page{})
	require.NoError(t, err)
	evidence, err := s.Registry.Evidence(t.Context(), "olga", listing.Letters[0].ID)
	require.NoError(t, err)
	fix(evidence.History[0].Error)
	_, err = s.Registry.Replay(t.Context(), deadletter.Decision{Actor: "olga", Reason: "depot added"}, evidence.ID)
	require.NoError(t, err)
}

func byCommandLine(t *testing.T, s *lettertest.Service, fix func(string)) {
	dir := t.TempDir()
	built, err := exec.Command("go", "build", "-C", "../../..", "-o", dir, "./cmd/waybill").CombinedOutput()
	require.NoError(t, err, "%s", built)
	find := func(code int, pattern, line string) string {
		cmd := exec.CommandContext(t.Context(), "sh", "-c", line)
		cmd.Env = append(cmd.Environ(), "PATH="+dir, "DATABASE_URL="+pgtest.DSN(), "WAYBILL_SCHEMA="+s.Schema, "WAYBILL_ACTOR=olga")
		out, _ := cmd.CombinedOutput()
		require.Equal(t, code, cmd.ProcessState.ExitCode(), "%s", out)
		require.Regexp(t, pattern, string(out))
		return regexp.MustCompile(pattern).FindString(string(out))
	}
	next := find(3, `waybill dead-letters list .*tn-a`, "waybill status")
	id := find(0, `[0-9a-f-]{36}`, next)
	fix(find(0, `(?s).+`, "waybill dead-letters show "+id))
	find(0, "applied", "waybill dead-letters replay --wait 1m --reason 'depot added' "+id)
}

func byBrowser(t *testing.T, s *lettertest.Service, fix func(string)) {
	handler, err := console.New(console.Config{
		Databases: []console.Database{{Name: "shop", Pool: s.Pool, Schema: s.Schema}}, Authorizer: lettertest.Authorize,
		Identify: func(*http.Request) (console.User, error) { return console.User{Actor: "olga"}, nil },
	})
	require.NoError(t, err)
	server := httptest.NewServer(handler)
	defer server.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 2*pgtest.Patience)
	defer cancel()
	ctx, cancel = chromedp.NewContext(ctx)
	defer cancel()
	follow := func(steps ...chromedp.Action[chromedp.Void]) {
		_, err := chromedp.RunResponse(ctx, steps...)
		require.NoError(t, err)
	}
	follow(chromedp.Navigate(server.URL))
	follow(chromedp.Click(chromedp.CSS("#stuck a")))
	follow(chromedp.Click(chromedp.CSS(".letters a")))
	evidence, err := chromedp.Run(ctx, chromedp.Text(chromedp.CSS("pre.error")))
	require.NoError(t, err)
	fix(evidence)
	follow(chromedp.SendKeys(chromedp.CSS("#replay input"), "depot added"), chromedp.Click(chromedp.CSS("#replay button")))
}

package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"net/http"
	"net/http/cookiejar"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/pgtest"
)

const asProgram = "PARCELFLOW_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		main()
	}
	pgtest.Main(m)
}

var (
	runPrefix = regexp.MustCompile(`parcelflow_[a-z2-7]{8}_`)
	baseURL   = regexp.MustCompile(`http://127\.0\.0\.1:\d+`)
)

// program runs the demo as a process, and calls act when it prints cue.
func program(t *testing.T, env []string, cue string, act func(p *os.Process, output string), args ...string) (output string, code int) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0], args...)
	cmd.Env = append(append(os.Environ(), asProgram+"=1"), env...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		output += lines.Text() + "\n"
		if act != nil && strings.Contains(lines.Text(), cue) {
			act(cmd.Process, output)
		}
	}
	_ = cmd.Wait() // The exit code is returned.
	return output + stderr.String(), cmd.ProcessState.ExitCode()
}

func assertDatabasesDropped(t *testing.T, output string) {
	t.Helper()
	prefix := runPrefix.FindString(output)
	require.NotEmpty(t, prefix, output)
	assert.Empty(t, pgtest.Column[string](t, pgtest.Pool(t), `SELECT datname::text FROM pg_database WHERE starts_with(datname, $1::text)`, prefix))
}

func TestDemoPassesAndDropsItsDatabases(t *testing.T) {
	t.Parallel()
	output, code := program(t, nil, "", nil, "-postgres", pgtest.DSN())
	require.Zero(t, code, output)
	assert.Regexp(t, `(?s)calls hanging +5\n.*tn-b/ord-\d+ [^\n]* sent 1\n[^\n]*tn-a/ord-\d+ [^\n]* sent 0\n[^\n]*calls hanging +5\n`, output)
	assert.Contains(t, output, "Each of the 11 orders started one fulfillment and sent one confirmation.")
	assertDatabasesDropped(t, output)
}

func TestDemoFailsWhenStoredStateIsWrong(t *testing.T) {
	t.Parallel()
	output, code := program(t, nil, "3. A gap", func(_ *os.Process, output string) {
		pool := pgtest.Connect(t, pgtest.WithDatabase(pgtest.DSN(), runPrefix.FindString(output)+"notification"))
		defer pool.Close()
		pgtest.Exec(t, pool, `INSERT INTO notifications (tenant, order_id, template, trace_id) VALUES ('tn-b', 'ord-1', 'confirmation', '')`)
	}, "-postgres", pgtest.DSN())
	assert.Equal(t, exitFailed, code, output)
	assert.Contains(t, output, "stored state is wrong: confirmations")
	assertDatabasesDropped(t, output)
}

func TestServeOffersFailuresThatCanBeMended(t *testing.T) {
	t.Parallel()
	output, code := program(t, nil, "Press Ctrl-C", func(p *os.Process, output string) {
		defer func() { assert.NoError(t, p.Signal(os.Interrupt)) }()
		jar, err := cookiejar.New(nil)
		require.NoError(t, err)
		browser := &http.Client{Jar: jar}
		defer browser.CloseIdleConnections()
		get := func(path string) string {
			request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, baseURL.FindString(output)+path, nil)
			require.NoError(t, err)
			request.Header.Set("Authorization", "Bearer alice")
			response, err := browser.Do(request)
			require.NoError(t, err)
			defer response.Body.Close()
			body, err := io.ReadAll(response.Body)
			require.NoError(t, err)
			return string(body)
		}
		assert.Contains(t, get("/ops/"), "Place an order", "without a login, the console leads to the front page")
		assert.Contains(t, get("/fake-login/olga"), "3 dead letters")
		assert.Contains(t, get("/fake-login/alice"), "2 dead letters")
		for _, id := range []string{"ord-703", "%00"} {
			assert.Contains(t, get("/progress/"+id), "no such order")
		}

		pool := pgtest.Connect(t, pgtest.WithDatabase(pgtest.DSN(), runPrefix.FindString(output)+"fulfillment"))
		defer pool.Close()
		registry, err := deadletter.NewRegistry(pool, access)
		require.NoError(t, err)
		letter := func(cause deadletter.Cause) deadletter.Letter {
			page, err := registry.List(t.Context(), "alice", deadletter.Filter{Tenant: "tn-a", Cause: cause}, deadletter.Page{})
			require.NoError(t, err)
			require.Len(t, page.Letters, 1)
			return page.Letters[0]
		}
		_, err = registry.Replay(t.Context(), deadletter.Decision{Actor: "alice"}, letter(deadletter.PermanentFailure).ID)
		require.NoError(t, err)
		_, err = registry.Repair(t.Context(), deadletter.Decision{Actor: "alice"}, letter(deadletter.UnsupportedVersion).ID, deadletter.Repair{Version: 1})
		require.NoError(t, err)
		pgtest.Eventually(t, func() bool {
			return strings.Contains(get("/progress/ord-701"), `"job":"cancelled"`) && strings.Contains(get("/progress/ord-702"), `"job":"started"`)
		})
	}, "-serve", "-postgres", pgtest.DSN())
	assert.Zero(t, code, output)
	assertDatabasesDropped(t, output)
}

func TestAFailedServiceEndsTheScriptAndSaysWhy(t *testing.T) {
	t.Parallel()
	s := &stage{postgres: pgtest.DSN(), patience: pgtest.Patience, out: io.Discard}
	require.NoError(t, s.open(t.Context()))
	assert.NoError(t, s.perform(t.Context(), func(ctx context.Context, s *script) {
		s.broker.prefix = "not a topic "
		s.start(ctx)
		await(ctx, s, "what never comes", true, func() bool { return false })
	}))
	assert.ErrorContains(t, s.close(), "the services stopped: inbox: subscribe")
}

func TestCtrlCLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		cue  string
		args []string
		code int
	}{
		"demo":  {"2. A duplicate", nil, exitInterrupted},
		"serve": {"Press Ctrl-C", []string{"-serve"}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			temp := t.TempDir()
			var folder string
			output, code := program(t, []string{"TMPDIR=" + temp}, c.cue, func(p *os.Process, _ string) {
				defer func() { assert.NoError(t, p.Signal(os.Interrupt)) }()
				folder = serverFolder(t, p)
				assert.DirExists(t, folder)
			}, c.args...)
			require.Equal(t, c.code, code, output)
			left, err := os.ReadDir(temp)
			require.NoError(t, err)
			assert.Empty(t, left)
			assert.NoDirExists(t, folder)
			assert.NotContains(t, processes(t), folder)
		})
	}
}

// processes lists each process's ID, its parent's ID and its arguments.
func processes(t *testing.T) string {
	t.Helper()
	list, err := exec.CommandContext(t.Context(), "ps", "-Aww", "-o", "pid=,ppid=,args=").Output()
	require.NoError(t, err)
	return string(list)
}

// serverFolder finds the folder of the PostgreSQL that p's child, the supervisor, runs. For root it is not in TMPDIR.
func serverFolder(t *testing.T, p *os.Process) string {
	t.Helper()
	list := processes(t)
	find := func(pattern string) string {
		match := regexp.MustCompile(`(?m)^ *` + pattern).FindStringSubmatch(list)
		require.NotNil(t, match, "no process matches %s", pattern)
		return match[1]
	}
	supervisor := find(`(\d+) +` + strconv.Itoa(p.Pid) + ` `)
	return filepath.Dir(find(`\d+ +` + supervisor + ` .* -D (\S+)`))
}

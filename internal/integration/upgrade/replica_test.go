package upgrade_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/pgtest"
)

// replica is a running process of the program in ./service.
type replica struct {
	t        *testing.T
	cmd      *exec.Cmd
	commands io.WriteCloser
	answers  *bufio.Scanner

	mu  sync.Mutex
	log bytes.Buffer
}

// start runs a replica on the site's route, and gives it the commands.
func (s *site) start(b build, commands ...string) *replica {
	s.t.Helper()
	args := append([]string{
		"-build", b.name, "-topic", s.topic, "-nats", s.broker, "-outside", s.consumerDB,
		"-producer", s.as("producer", s.producerDB), "-relay", s.as("relay", s.producerDB), "-consumer", s.as("consumer", s.consumerDB),
	}, s.flags...)
	r := &replica{t: s.t, cmd: exec.Command(b.service(), args...)} // it ends with its input, and so with this process
	r.cmd.Stderr = r
	var err error
	r.commands, err = r.cmd.StdinPipe()
	require.NoError(s.t, err)
	answers, err := r.cmd.StdoutPipe()
	require.NoError(s.t, err)
	r.answers = bufio.NewScanner(answers)
	require.NoError(s.t, r.cmd.Start())
	s.t.Cleanup(func() {
		r.kill()
		require.NotContains(s.t, r.logged(), "permission denied", "a replica of the build %q", b.name)
	})
	s.t.Cleanup(func() {
		if log := r.logged(); s.t.Failed() && log != "" {
			s.t.Logf("a replica of the build %q ended its log with:\n%s", b.name, log[max(0, len(log)-2000):])
		}
	})
	r.do(commands...)
	return r
}

// Write takes the replica's log.
func (r *replica) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(p)
}

func (r *replica) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.String()
}

// bounded kills the replica unless the returned function is called in time.
func (r *replica) bounded() func() bool {
	return time.AfterFunc(pgtest.Patience, func() { _ = r.cmd.Process.Kill() }).Stop
}

func (r *replica) ask(command string) string {
	r.t.Helper()
	defer r.bounded()()
	_, err := fmt.Fprintln(r.commands, command)
	require.NoError(r.t, err)
	require.True(r.t, r.answers.Scan(), "no answer to %q", command)
	return r.answers.Text()
}

func (r *replica) do(commands ...string) {
	r.t.Helper()
	for _, command := range commands {
		require.Equal(r.t, "ok", r.ask(command), command)
	}
}

// append stores each event twice: once for the transactional handler, and once for the external one.
func (r *replica) append(names ...string) {
	r.t.Helper()
	r.do("append " + strings.Join(ofBothKinds(names...), " "))
}

// ofBothKinds turns "a1" into the event IDs "book-a1" and "mail-a1".
func ofBothKinds(names ...string) (ids []string) {
	for _, kind := range []string{"book-", "mail-"} {
		for _, name := range names {
			ids = append(ids, kind+name)
		}
	}
	return ids
}

func (r *replica) stop() {
	r.t.Helper()
	defer r.bounded()()
	require.NoError(r.t, r.commands.Close())
	require.NoError(r.t, r.cmd.Wait())
}

// kill does nothing to a replica that has stopped.
func (r *replica) kill() {
	_ = r.cmd.Process.Kill()
	_ = r.cmd.Wait()
}

// Package upgrade_test upgrades a service from the released Waybill to today's, and rolls it back. It builds the
// program in ./service and the command line against each, and runs them as processes, on roles that have only the
// grants that the release documented. The release comes from git's history.
package upgrade_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/internal/pgtest"
)

const (
	release    = "818b4f2c4297a2504306feb116635dbd9ed5215e"
	repository = "../../.."
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// build is the service and the command line, on one version of Waybill.
type build struct {
	name string
	// source holds that version's files, and programs the two binaries.
	source, programs string
}

func (b build) service() string     { return filepath.Join(b.programs, "service") }
func (b build) commandLine() string { return filepath.Join(b.programs, "waybill") }

// compile returns both builds. They last until the test ends.
func compile(t *testing.T) (released, today build) {
	t.Helper()
	released = build{name: "released", source: t.TempDir(), programs: t.TempDir()}
	today = build{name: "today", source: repository, programs: t.TempDir()}
	archive := filepath.Join(t.TempDir(), "release.tar")
	require.NoError(t, run(t.Context(), repository, "git", "archive", "--output", archive, release),
		"this test needs the released commit from git's history: in a shallow clone, run `git fetch --unshallow`")
	require.NoError(t, run(t.Context(), released.source, "tar", "-xf", archive))

	program, err := filepath.Abs("service/main.go")
	require.NoError(t, err)
	var builds errgroup.Group
	for _, b := range []build{released, today} {
		builds.Go(func() error {
			// A file that is named on the command line gets its imports from the module of the working directory.
			if err := run(t.Context(), b.source, "go", "build", "-ldflags=-w", "-o", b.service(), program); err != nil {
				return err
			}
			return run(t.Context(), b.source, "go", "build", "-ldflags=-w", "-buildvcs=false", "-o", b.commandLine(), "./cmd/waybill")
		})
	}
	require.NoError(t, builds.Wait())
	return released, today
}

func run(ctx context.Context, dir, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, output)
	}
	return nil
}

func (b build) read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(b.source, path))
	require.NoError(t, err)
	return string(text)
}

// together runs subtests a few at a time. They mostly wait, and t.Parallel would run only one for each processor.
type together struct {
	sync.WaitGroup
	slots chan struct{}
}

func (g *together) run(t *testing.T, name string, test func(*testing.T)) {
	g.slots <- struct{}{}
	g.Go(func() {
		defer func() { <-g.slots }()
		t.Run(name, test)
	})
}

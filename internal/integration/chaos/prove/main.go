// Prove shows that the chaos checker can fail. It plants a known fault in a scratch copy of the library, runs the
// harness built on that copy, and requires the violation that the fault must cause:
//
//	go run -C internal/integration ./chaos/prove                   all six, in about five minutes
//	go run -C internal/integration ./chaos/prove -plant holes      those whose names contain this
//
// Arguments after "--" go to the harness.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

const library = "github.com/parcelflow/waybill/"

func main() {
	only := flag.String("plant", "", "run only the plants whose names contain this")
	flag.Parse()
	chosen := slices.DeleteFunc(plants, func(p plant) bool { return !strings.Contains(p.name, *only) })
	var err error
	if len(chosen) == 0 {
		err = fmt.Errorf("no plant's name contains %q", *only)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	for _, p := range chosen {
		err = errors.Join(err, p.prove(ctx, flag.Args()))
	}
	stop()
	if err != nil {
		fmt.Println("FAIL:", err)
		os.Exit(1)
	}
}

func (p plant) prove(ctx context.Context, args []string) error {
	dir, err := os.MkdirTemp("", "waybill-plant-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	// The harness keeps a failed run's logs, and here they should go. Its servers' account must get in too.
	if err := os.Chmod(dir, 0o755); err != nil {
		return err
	}
	harness := filepath.Join(dir, "chaos")
	if err := p.build(ctx, dir, "-o", harness, library+"internal/integration/chaos"); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, harness, slices.Concat([]string{"-seed=1", "-duration=15s", "-settle=10s", "-rate=1500", "-faults=" + p.faults}, p.flags, args)...)
	cmd.Env = append(os.Environ(), "TMPDIR="+dir)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	output, err := cmd.CombinedOutput()
	if err == nil || !strings.Contains(string(output), "VIOLATION "+string(p.caughtAs)+":") {
		return fmt.Errorf("%s was not caught as %q:\n%s", p.name, p.caughtAs, output)
	}
	fmt.Printf("caught %s\n", p.name)
	for line := range strings.Lines(string(output)) {
		if found, ok := strings.CutPrefix(line, "VIOLATION"); ok {
			fmt.Print("  ", found)
		}
	}
	return nil
}

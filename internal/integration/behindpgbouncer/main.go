// Behindpgbouncer runs a command with WAYBILL_TEST_POSTGRES naming a PgBouncer, in transaction mode, in front of a new
// PostgreSQL server. From the root of a clone:
//
//	go run -C internal/integration ./behindpgbouncer go test -C ../.. -count=1 ./outbox/...
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "behindpgbouncer:", err)
		os.Exit(1)
	}
}

func run(command []string) (err error) {
	if len(command) == 0 {
		return errors.New("give the command to run")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	cluster, err := servers.StartCluster(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cluster.Close()) }()
	bouncer, err := servers.StartPgBouncer(ctx, cluster.DSN())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, bouncer.Close()) }()

	fmt.Fprintln(os.Stderr, bouncer, "at", bouncer.DSN())
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	cmd.Env = append(os.Environ(), pgtest.DSNVariable+"="+bouncer.DSN())
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

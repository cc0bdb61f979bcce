package servers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/parcelflow/waybill/internal/devserver"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// FreePort returns a loopback port that nothing listens on. It lies below the range that the system hands to outgoing
// connections, so that none of them takes it while its server is stopped.
func FreePort() (uint16, error) {
	const lowest, count = 10000, 20000
	var err error
	for range 100 {
		port := uint16(lowest + rand.IntN(count))
		var listener net.Listener
		if listener, err = new(net.ListenConfig).Listen(context.Background(), "tcp", loopbackAddr(port)); err == nil {
			return port, listener.Close()
		}
	}
	return 0, fmt.Errorf("find a free port: %w", err)
}

func loopbackAddr(port uint16) string { return net.JoinHostPort("127.0.0.1", strconv.Itoa(int(port))) }

// serverDir makes a temporary folder that belongs to the account that servers run as.
func serverDir(name string) (string, error) {
	dir, err := os.MkdirTemp("", "waybill-"+name+"-")
	if err != nil {
		return "", err
	}
	uid, gid := devserver.Account()
	return dir, os.Chown(dir, uid, gid)
}

// serverCommand runs a program in dir, in a process group of its own, and not as root.
func serverCommand(ctx context.Context, dir, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if uid, gid := devserver.Account(); uid != os.Geteuid() {
		cmd.SysProcAttr.Credential = &syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}
	}
	return cmd
}

// tether becomes the program in its arguments, and kills its own process group when standard input closes. That also
// happens when the test binary dies without cleaning up.
const tether = `exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@"`

// startDaemon runs a program in dir until stop, and returns once ready does.
func startDaemon(ctx context.Context, dir string, ready func(context.Context) error, command ...string) (stop func(), err error) {
	log, err := os.Create(filepath.Join(dir, "output.log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := serverCommand(context.WithoutCancel(ctx), dir, "/bin/sh", append([]string{"-c", tether, "sh"}, command...)...)
	cmd.Stdout, cmd.Stderr = log, log
	lifeline, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	alive, exited := context.WithCancelCause(ctx)
	reaped := make(chan struct{})
	go func() {
		defer close(reaped)
		exited(errors.Join(errors.New("it exited"), cmd.Wait()))
	}()
	stop = func() {
		_ = lifeline.Close()
		<-reaped
	}
	if err := retryUntilNil(alive, ready); err != nil {
		stop()
		output, _ := os.ReadFile(log.Name())
		return nil, fmt.Errorf("start %s: %w\n%s", command[0], err, output)
	}
	return stop, nil
}

func retryUntilNil(ctx context.Context, try func(context.Context) error) error {
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		ctx, cancel := context.WithTimeout(ctx, pgtest.Patience)
		defer cancel()
		return struct{}{}, try(ctx)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(50*time.Millisecond)), backoff.WithMaxElapsedTime(pgtest.Patience))
	return err
}

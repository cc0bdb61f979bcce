package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

// process keeps one role running, as a supervisor would.
type process struct {
	role
	route *route
	// poolFull hears when the process has filled its pool.
	poolFull chan struct{}
	done     chan struct{}

	mu sync.Mutex
	// running is nil until the process is ready for signals.
	running            *os.Process
	signalled, retired bool
}

func (w *world) supervise(p *process) {
	defer close(p.done)
	for {
		err := w.runOnce(p)
		p.mu.Lock()
		signalled, retired := p.signalled, p.retired
		p.running, p.signalled = nil, false
		p.mu.Unlock()

		exit, _ := errors.AsType[*exec.ExitError](err)
		switch {
		case exit != nil && exit.ExitCode() == poisonExitCode:
			w.tally.add("consumers: exit in a handler")
		case !signalled || err != nil && (exit == nil || exit.Exited()):
			w.fail(fmt.Errorf("%s ended by itself (see its log): %w", p.Name, err))
			return
		}
		if retired {
			return
		}
		p.Seed++
	}
}

func (w *world) runOnce(p *process) error {
	log, err := os.OpenFile(filepath.Join(w.dir, p.Name+".log"), os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	spec, err := json.Marshal(p.role)
	if err != nil {
		return err
	}
	cmd := exec.Command(w.executable)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+string(spec)), log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // an interrupt is for the harness alone
	if _, err := cmd.StdinPipe(); err != nil {            // the process ends when it closes
		return err
	}
	notes, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	w.journal.Printf("%s started", p.Name)
	for lines := bufio.NewScanner(notes); lines.Scan(); {
		switch line := lines.Text(); line {
		case noteReady:
			p.mu.Lock()
			p.running = cmd.Process
			retired := p.retired
			p.mu.Unlock()
			if retired {
				p.signal(syscall.SIGKILL)
			}
		case notePublishing:
			offer(w.publishing, p)
		case notePoolFull:
			offer(p.poolFull, struct{}{})
		default:
			w.tally.add(line)
		}
	}
	return cmd.Wait()
}

// offer hands a value to whoever is waiting just now.
func offer[T any](to chan<- T, value T) {
	select {
	case to <- value:
	default:
	}
}

// signal reports whether the process was there to get it.
func (p *process) signal(signal syscall.Signal) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.running == nil {
		return false
	}
	p.signalled = p.signalled || signal == syscall.SIGKILL || signal == syscall.SIGTERM
	return p.running.Signal(signal) == nil
}

// retire ends processes for good. One that outstays the signal is killed, and is an error.
func retire(processes []*process, signal syscall.Signal) (err error) {
	for _, p := range processes {
		p.mu.Lock()
		p.retired = true
		p.mu.Unlock()
		p.signal(signal)
	}
	const patience = 30 * time.Second
	deadline := time.Now().Add(patience)
	for _, p := range processes {
		select {
		case <-p.done:
		case <-time.After(max(time.Until(deadline), time.Second)):
			p.signal(syscall.SIGQUIT) // for the stacks in its log
			time.Sleep(time.Second)
			p.signal(syscall.SIGKILL)
			<-p.done
			err = errors.Join(err, fmt.Errorf("%s did not stop within %s", p.Name, patience))
		}
	}
	return err
}

package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/parcelflow/waybill/internal/integration/chaos/check"
)

// plant is a fault for a scratch copy of the library. It renames one method, and puts a broken one in its place.
type plant struct {
	name string
	// The checker must report this. Running out of time does not count.
	caughtAs check.Kind
	// faults are those that bring it out. The whole mix would leave a short run little time in which events flow.
	faults string
	// flags override the harness's usual ones.
	flags []string
	// The method is the only one of its name and receiver in the package. Its new name ends in "Sound".
	pkg, receiver, method string
	source                string
}

var plants = []plant{
	{
		name: "holes-retired-on-a-timeout", caughtAs: check.SkippedInLog, faults: "delay",
		pkg: "outbox", receiver: "reader", method: "watchHolders",
		source: `import ("context"; "time")
			func (r *reader) watchHolders(context.Context) error {
				r.checkedAt, r.settled, r.watched = time.Now(), r.watched, r.unread.frontier()
				return nil
			}`,
	},
	{
		name: "checkpoint-before-publish", caughtAs: check.SkippedInLog, faults: "relay|broker cut",
		pkg: "outbox", receiver: "term", method: "deliver",
		source: `import ("cmp"; "context")
			func (t *term) deliver(ctx context.Context, read reading) error {
				if err := cmp.Or(t.ledger.note(ctx, progress{pending: read.rest}), t.ledger.save(ctx, progress{})); err != nil {
					return err
				}
				return t.deliverSound(ctx, read)
			}`,
	},
	{
		name: "acknowledgement-before-commit", caughtAs: check.SkippedByConsumer, faults: "SIGKILL of a consumer",
		flags: []string{"-rate=400"}, // the consumers must keep up, since what they have set aside is safe
		pkg:   "inbox", receiver: "Consumer", method: "Deliver",
		source: `import ("context"; "slices"; "time"; "github.com/parcelflow/waybill/bus")
			var batchInWork = make(chan struct{}, 1)
			func (c *Consumer) Deliver(ctx context.Context, messages []bus.Message) error {
				batchInWork <- struct{}{}
				go func(messages []bus.Message) {
					time.Sleep(300 * time.Millisecond) // until the broker has the acknowledgement
					_ = c.DeliverSound(context.WithoutCancel(ctx), messages)
					<-batchInWork
				}(slices.Clone(messages))
				return nil
			}`,
	},
	{
		name: "receipt-outside-the-transaction", caughtAs: check.SkippedByConsumer, faults: "terminated|COMMIT|database cut",
		pkg: "inbox/internal/store", receiver: "Store", method: "QueueClaim",
		source: `import ("github.com/jackc/pgx/v5"; "github.com/parcelflow/waybill/inbox/internal/work")
			func (s *Store) QueueClaim(batch *pgx.Batch, e *work.Event, claimed *bool) {
				s.QueueClaimSound(batch, e, claimed)
				for _, sql := range []string{"COMMIT", "BEGIN"} {
					batch.Queue(sql)
				}
			}`,
	},
	{
		name: "backlog-row-deleted-when-loaded", caughtAs: check.SkippedByConsumer, faults: "load|SIGKILL of a consumer",
		pkg: "inbox/internal/store", receiver: "Store", method: "Exchange",
		source: `import ("context"; "github.com/parcelflow/waybill/inbox/internal/schedule")
			func (s *Store) Exchange(ctx context.Context, x *schedule.Exchange, finished []Place) Fetched {
				fetched := s.ExchangeSound(ctx, x, finished)
				var loaded []Place
				for _, l := range fetched.Events {
					loaded = append(loaded, l.Place)
				}
				s.ExchangeSound(ctx, &schedule.Exchange{}, loaded)
				return fetched
			}`,
	},
	{
		name: "acknowledgement-before-the-standby", caughtAs: check.SkippedByConsumer, faults: "failover to a stalled standby",
		flags: []string{"-duration=60s"}, // only what is on its way at a failover can be lost, so it takes several
		pkg:   "inbox/internal/store", receiver: "Store", method: "Confirm",
		source: `import "context"
			func (s *Store) Confirm(context.Context, Server) error { return nil }`,
	},
}

// build runs go build with the plant laid over the library. Its files go in dir; the repository is not touched.
func (p plant) build(ctx context.Context, dir string, args ...string) error {
	listed, err := exec.CommandContext(ctx, "go", "list", "-f", "{{.Dir}}", library+p.pkg).Output()
	if err != nil {
		return fmt.Errorf("find package %s: %w", p.pkg, err)
	}
	files, err := p.apply(strings.TrimSpace(string(listed)))
	if err != nil {
		return err
	}
	replace := map[string]string{}
	for path, text := range files {
		replace[path] = filepath.Join(dir, filepath.Base(path))
		if err := os.WriteFile(replace[path], []byte(text), 0o600); err != nil {
			return err
		}
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": replace})
	if err != nil {
		return err
	}
	overlayPath := filepath.Join(dir, "overlay.json")
	if err := os.WriteFile(overlayPath, overlay, 0o600); err != nil {
		return err
	}
	if output, err := exec.CommandContext(ctx, "go", append([]string{"build", "-overlay", overlayPath}, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("the plant %s no longer compiles: %w\n%s", p.name, err, output)
	}
	return nil
}

// apply returns the text of the files that differ, by their paths in the package's folder.
func (p plant) apply(folder string) (map[string]string, error) {
	paths, err := filepath.Glob(filepath.Join(folder, "*.go"))
	if err != nil {
		return nil, err
	}
	anchor := "*" + p.receiver + ") " + p.method
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		if before, after, found := strings.Cut(string(text), anchor+"("); found && !strings.HasSuffix(path, "_test.go") {
			return map[string]string{
				path:                                before + anchor + "Sound(" + after,
				filepath.Join(folder, "planted.go"): "package " + filepath.Base(p.pkg) + "\n" + p.source + "\n",
			}, nil
		}
	}
	return nil, fmt.Errorf("the plant %s no longer fits: package %s has no method %s.%s", p.name, p.pkg, p.receiver, p.method)
}

package inbox

import (
	"cmp"

	"github.com/parcelflow/waybill/inbox/internal/decide"
	"github.com/parcelflow/waybill/inbox/internal/engine"
	"github.com/parcelflow/waybill/inbox/internal/run"
	"github.com/parcelflow/waybill/inbox/internal/schedule"
	"github.com/parcelflow/waybill/inbox/internal/store"
	"github.com/parcelflow/waybill/inbox/internal/work"
)

const (
	// defaultCalls is how many outside calls one handler makes at once.
	defaultCalls = 64
	// Past either limit on one tenant's backlog, the rest stays with the broker.
	backlogRows, backlogBytes = 500_000, 1 << 30
)

// assemble ends registration, and joins the engine's parts.
func (c *Consumer) assemble() error {
	if err := c.routes.freeze(); err != nil {
		return err
	}
	config := &c.config
	c.decoder = decoder{config: config, routes: &c.routes}
	lanes := c.assignLanes()
	c.store = store.New(store.Config{
		Pool: c.pool, Schema: c.schema, Consumer: config.Name, Topics: c.routes.topics, Isolation: config.Isolation,
		LongestTimeout: c.routes.longestTimeout, StartAtFirstSeen: config.StartAtFirstSeen, Reader: c.decoder,
		LaneKinds: c.kindsByLane(len(lanes)),
	})
	middleware := make([]work.Middleware, len(config.Middleware))
	for i, m := range config.Middleware {
		middleware[i] = m
	}
	runner := run.New(run.Config{
		Pool: c.pool, Store: c.store, Observer: c.observer,
		Rules: &decide.Rules{
			Consumer: config.Name, NewestWins: config.NewestWins, StartAtFirstSeen: config.StartAtFirstSeen,
			Outages: &decide.Outages{Threshold: config.OutageThreshold},
		},
		Middleware: middleware, Shares: config.MaxBatch > 1, OnQuarantine: config.OnQuarantine,
	})
	plan := schedule.Config{Lanes: lanes, BacklogRows: backlogRows, BacklogBytes: backlogBytes}
	if plan.JobSize, plan.JobTime, plan.MixTenants = run.JobSize, run.JobTime, true; config.MaxBatch > 1 {
		plan.JobSize, plan.JobTime, plan.MixTenants = config.MaxBatch, run.SharedJobTime, config.MixTenants
	}
	c.engine = engine.New(engine.Config{Schedule: plan, Runner: runner, Store: c.store, Observer: c.observer, Grace: config.ShutdownTimeout})
	return nil
}

// assignLanes gives each handler its slots. Transactions share the first lane.
func (c *Consumer) assignLanes() []schedule.Lane {
	workers, share := c.config.Workers, run.PoolShare(c.pool)
	lanes := []schedule.Lane{{Slots: min(workers, share)}}
	if workers == 0 {
		slots := min(max(int(c.pool.Stat().MaxConns())/2, 1), 16)
		lanes[0] = schedule.Lane{Slots: slots, Spare: min(share-slots, 1)}
	}
	transacts := false
	for _, h := range c.routes.handlers {
		switch {
		case h.Kind != work.External:
			transacts = true
		case h.concurrency == 0 && workers != 0:
			lanes[0].Slots = workers // calls need no connection
		default:
			h.Lane, lanes = len(lanes), append(lanes, schedule.Lane{Slots: cmp.Or(h.concurrency, defaultCalls)})
		}
	}
	if transacts && workers > share {
		c.config.Logger.Warn("fewer transactions will run at once than Config.Workers allows, since a quarter of the pool stays with the service: raise pool_max_conns",
			"workers", workers, "transactions", share)
	}
	return lanes
}

func (c *Consumer) kindsByLane(lanes int) [][]string {
	kinds := make([][]string, lanes)
	for k, route := range c.routes.byKind {
		if h := route.Handler; h != nil && h.Lane > 0 {
			kinds[h.Lane] = append(kinds[h.Lane], store.KindKey(k.topic, k.eventType, k.version))
		}
	}
	return kinds
}

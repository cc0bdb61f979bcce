package recipes

import (
	"context"
	"errors"
	"log/slog"
	"net/http"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/outbox"
)

// Serve runs a relay and a consumer with no broker until ctx ends, and adds their probes to mux.
func Serve(ctx context.Context, pool *pgxpool.Pool, consumer *inbox.Consumer, mux *http.ServeMux, logger *slog.Logger) error {
	broker := inbox.NewDirect(consumer) // the one line to change when a broker arrives
	relay, err := outbox.NewRelay(pool, broker, outbox.RelayConfig{Logger: logger})
	if err != nil {
		return err
	}

	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
		answer(w, errors.Join(relay.Ready(r.Context()), consumer.Ready(r.Context())))
	})
	mux.HandleFunc("GET /livez", func(w http.ResponseWriter, r *http.Request) {
		answer(w, errors.Join(relay.Healthy(), consumer.Healthy()))
	})

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return relay.Run(ctx) })
	group.Go(func() error { return consumer.Run(ctx, broker) })
	return group.Wait()
}

func answer(w http.ResponseWriter, err error) {
	if err != nil {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}

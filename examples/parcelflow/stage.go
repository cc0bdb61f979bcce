package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/examples/parcelflow/app"
	"github.com/parcelflow/waybill/examples/parcelflow/notification"
	"github.com/parcelflow/waybill/internal/devserver"
)

// stage is all that a script needs: servers, databases and services.
type stage struct {
	options
	out io.Writer

	// prefix starts the name of every database, topic and group, so that a run touches nothing that was there.
	prefix   string
	app      *app.App
	broker   *demoBroker
	provider notification.FakeProvider
	mux      *http.ServeMux
	url      string

	// abort ends the script.
	abort        context.CancelFunc
	stopServices func() error
	cleanups     []func(context.Context) error
}

func (s *stage) open(ctx context.Context) error {
	s.prefix = "parcelflow_" + strings.ToLower(rand.Text()[:8]) + "_"
	s.say("ParcelFlow: Order, Fulfillment and Notification, each with its own database\n")
	db, err := s.createDatabases(ctx)
	if err != nil {
		return fmt.Errorf("PostgreSQL: %w", err)
	}
	if err := s.createTopics(ctx); err != nil {
		return fmt.Errorf("set up Kafka: %w", err)
	}
	if s.app, err = app.Open(ctx, db, &s.provider); err != nil {
		return err
	}
	s.field("Fakes", "inventory, payment, the e-mail provider and the login")
	return s.listen(ctx)
}

func (s *stage) onClose(cleanup func(context.Context) error) {
	s.cleanups = append(s.cleanups, cleanup)
}

// close undoes open. It has a context of its own, since it must also work after Ctrl-C.
func (s *stage) close() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	err := s.stop()
	for _, cleanup := range slices.Backward(s.cleanups) {
		err = errors.Join(err, cleanup(ctx))
	}
	return err
}

func (s *stage) createDatabases(ctx context.Context) (db app.Databases, err error) {
	dsn, origin := s.postgres, "your own server"
	if dsn == "" {
		server, err := devserver.StartPostgres(ctx, devserver.PostgresConfig{})
		if err != nil {
			return db, err
		}
		s.onClose(func(context.Context) error { return server.Close() })
		dsn, origin = server.DSN(), "a real, throwaway "+server.String()
	}
	admin, err := pgxpool.New(ctx, dsn)
	if err != nil {
		return db, err
	}
	s.onClose(func(context.Context) error { admin.Close(); return nil })
	reach, cancel := context.WithTimeout(ctx, s.patience)
	defer cancel()
	if err := admin.Ping(reach); err != nil {
		return db, err
	}

	for service, pool := range map[string]**pgxpool.Pool{"order": &db.Order, "fulfillment": &db.Fulfillment, "notification": &db.Notification} {
		name := s.prefix + service
		// Not interrupted, or it would be unknown whether there is a database to drop.
		if _, err := admin.Exec(context.WithoutCancel(ctx), "CREATE DATABASE "+name); err != nil {
			return db, fmt.Errorf("create %s (the role needs CREATEDB): %w", name, err)
		}
		if s.postgres != "" {
			s.onClose(func(ctx context.Context) error {
				_, err := admin.Exec(ctx, "DROP DATABASE "+name+" WITH (FORCE)")
				return err
			})
		}
		config := admin.Config()
		config.ConnConfig.Database, config.MaxConns = name, 8
		if *pool, err = pgxpool.NewWithConfig(context.WithoutCancel(ctx), config); err != nil {
			return db, err
		}
		s.onClose(func(context.Context) error { (*pool).Close(); return nil })
	}
	s.field("PostgreSQL", "%s", origin)
	s.field("Databases", "%s{order,fulfillment,notification}", s.prefix)
	return db, nil
}

func (s *stage) listen(ctx context.Context) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", fmt.Sprint("127.0.0.1:", s.port))
	if err != nil {
		return fmt.Errorf("choose another -port: %w", err)
	}
	s.url = "http://" + listener.Addr().String()
	s.mux = http.NewServeMux()
	s.mux.Handle("/v1/", s.app.Order.Handler(app.FakeLogin))
	server := &http.Server{Handler: loopbackOnly(s.mux), ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // It ends with Close.
	s.onClose(func(context.Context) error { return server.Close() })
	s.field("Order API", "%s/v1/orders", s.url)
	return nil
}

// loopbackOnly keeps out a web page whose own name was made to resolve to this machine.
func loopbackOnly(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if host, _, _ := strings.Cut(r.Host, ":"); host != "127.0.0.1" && !strings.EqualFold(host, "localhost") {
			http.Error(w, "the demo answers only to 127.0.0.1 and localhost", http.StatusForbidden)
			return
		}
		next.ServeHTTP(w, r)
	})
}

// start runs the relays and the consumers until stop. If they fail, the script ends.
func (s *stage) start(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan error, 1)
	go func() {
		err := s.app.Run(ctx, s.broker, s.broker)
		if ctx.Err() == nil {
			s.abort()
			err = fmt.Errorf("the services stopped: %w", err)
		}
		done <- err
	}()
	s.stopServices = func() error { cancel(); return <-done }
}

func (s *stage) stop() error {
	stop := s.stopServices
	if s.stopServices = nil; stop == nil {
		return nil
	}
	return stop()
}

func (s *stage) say(format string, args ...any) { fmt.Fprintf(s.out, format+"\n", args...) }

func (s *stage) field(name, format string, args ...any) {
	s.say("   %-18s %s", name, fmt.Sprintf(format, args...))
}

// Run runs builds of the quickstart, each on a new database, and checks what they stored.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/devserver"
)

func main() {
	for _, program := range os.Args[1:] {
		if err := run(context.Background(), program); err != nil {
			log.Fatal(program, ": ", err)
		}
	}
}

func run(ctx context.Context, program string) (err error) {
	server, err := devserver.StartPostgres(ctx, devserver.PostgresConfig{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.Close()) }()
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), "DATABASE_URL="+server.DSN()), os.Stdout, os.Stderr
	if err := cmd.Run(); err != nil {
		return err
	}
	conn, err := pgx.Connect(ctx, server.DSN())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	var parcels int
	if err := conn.QueryRow(ctx, `SELECT count(*) FROM parcels`).Scan(&parcels); err != nil || parcels == 1 {
		return err
	}
	return fmt.Errorf("shipped %d parcels, not 1", parcels)
}

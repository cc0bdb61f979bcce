package migrations_test

import (
	"database/sql"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/golang-migrate/migrate/v4"
	migratepg "github.com/golang-migrate/migrate/v4/database/postgres"
	_ "github.com/golang-migrate/migrate/v4/source/file"
	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/integration/servers"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
	"github.com/parcelflow/waybill/waybilltest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func export(dir, schema string) error {
	if _, err := outbox.WriteMigrations(dir, schema); err != nil {
		return err
	}
	_, err := inbox.WriteMigrations(dir, schema)
	return err
}

func dump(t *testing.T, dsn string) string {
	tool, err := servers.PostgresTool("pg_dump")
	require.NoError(t, err)
	text, err := exec.CommandContext(t.Context(), tool, "--schema-only", "--exclude-schema=public", dsn).Output()
	require.NoError(t, err)
	require.Contains(t, string(text), "claim_events")
	return regexp.MustCompile(`(?m)^\\(un)?restrict .*$`).ReplaceAllString(string(text), "")
}

var tools = map[string]func(*testing.T, *sql.DB, string){
	"goose": func(t *testing.T, db *sql.DB, dir string) {
		provider, err := goose.NewProvider(goose.DialectPostgres, db, os.DirFS(dir))
		require.NoError(t, err)
		_, err = provider.Up(t.Context())
		require.NoError(t, err)
	},
	"golang-migrate": func(t *testing.T, db *sql.DB, dir string) {
		driver, err := migratepg.WithInstance(db, &migratepg.Config{})
		require.NoError(t, err)
		m, err := migrate.NewWithDatabaseInstance("file://"+dir, "postgres", driver)
		require.NoError(t, err)
		require.NoError(t, m.Up())
		require.NoError(t, errors.Join(m.Close()))
	},
}

func TestOtherToolsBuildTheSameSchema(t *testing.T) {
	t.Parallel()
	for _, schema := range []string{"waybill", `Their "odd"; it's é`} {
		dir, dsn := t.TempDir(), pgtest.Database(t)
		require.NoError(t, export(dir, schema))
		migrateAll := func(t *testing.T, dsn string) {
			pool := pgtest.Connect(t, dsn)
			require.NoError(t, errors.Join(outbox.Migrate(t.Context(), pool, schema), inbox.Migrate(t.Context(), pool, schema)))
		}
		migrateAll(t, dsn)
		want := dump(t, dsn)
		for name, apply := range tools {
			t.Run(name+" "+schema, func(t *testing.T) {
				dsn := pgtest.Database(t)
				db, err := sql.Open("pgx", dsn)
				require.NoError(t, err)
				defer db.Close()
				apply(t, db, dir)
				assert.Equal(t, want, dump(t, dsn))
				migrateAll(t, dsn) // it would fail on the first table if it took anything for missing
			})
		}
	}
}

func TestOtherToolsUpgradeAndAdoptTheHalvesInEitherOrder(t *testing.T) {
	t.Parallel()
	fresh := pgtest.Database(t)
	pool := pgtest.Connect(t, fresh)
	require.NoError(t, errors.Join(outbox.Migrate(t.Context(), pool, ""), inbox.Migrate(t.Context(), pool, "")))
	want := dump(t, fresh)
	halves := []struct {
		released string
		files    func(string) (map[string]string, error)
		write    func(string, string) ([]string, error)
	}{
		{"0002_waybill_outbox.up.sql", outbox.Migrations, outbox.WriteMigrations},
		{"0003_waybill_inbox.up.sql", inbox.Migrations, inbox.WriteMigrations},
	}
	for name, apply := range tools {
		for i, first := range halves {
			t.Run(name+" "+first.released, func(t *testing.T) {
				dir, dsn := t.TempDir(), pgtest.Database(t)
				up := func() {
					db, err := sql.Open("pgx", dsn)
					require.NoError(t, err)
					defer db.Close()
					apply(t, db, dir)
				}
				files, err := first.files("")
				require.NoError(t, err)
				for _, file := range []string{"0001_waybill_deadletter.up.sql", first.released} {
					require.NoError(t, os.WriteFile(filepath.Join(dir, "7"+file), []byte(files[file]), 0o644))
				}
				up()
				for _, write := range []func(string, string) ([]string, error){first.write, halves[1-i].write} {
					_, err := write(dir, "")
					require.NoError(t, err)
					up()
					again, err := write(dir, "")
					require.NoError(t, err)
					assert.Empty(t, again)
				}
				assert.Equal(t, want, dump(t, dsn))
			})
		}
	}
}

func TestTwoOutboxesShareADatabase(t *testing.T) {
	t.Parallel()
	pool, batch := pgtest.Connect(t, pgtest.Database(t)), &pgx.Batch{}
	schemas, named := []string{"orders", "Orders"}, envelope.Define[string]("names", "Named", 1)
	for _, schema := range schemas {
		require.NoError(t, outbox.Migrate(t.Context(), pool, schema))
		writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop", Schema: schema})
		require.NoError(t, err)
		require.NoError(t, writer.Queue(t.Context(), batch, named.New(envelope.Key{Tenant: "a", Aggregate: "x"}, schema)))
	}
	require.NoError(t, pool.SendBatch(t.Context(), batch).Close())
	for _, schema := range schemas {
		messages := waybilltest.Drain(t, pool, schema)
		require.Len(t, messages, 1)
		assert.Equal(t, `"`+schema+`"`, string(messages[0].Body))
	}
}

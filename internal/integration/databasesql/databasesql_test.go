package databasesql_test

import (
	"context"
	"database/sql"
	"errors"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jmoiron/sqlx"
	_ "github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"gorm.io/driver/postgres"
	"gorm.io/gorm"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/inbox"
	"github.com/parcelflow/waybill/internal/pgtest"
	"github.com/parcelflow/waybill/outbox"
	"github.com/parcelflow/waybill/waybilltest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type Order struct {
	ID   int64
	Item string
}

type Parcel Order

var (
	orderPlaced = envelope.Define[Order]("orders", "OrderPlaced", 1)
	key         = envelope.Key{Tenant: "acme", Aggregate: "order-1"}
	errUndo     = errors.New("undo")
)

func setUp(t *testing.T) (string, *pgxpool.Pool, *outbox.Writer, *inbox.Consumer) {
	t.Parallel()
	dsn := pgtest.Database(t)
	pool := pgtest.Connect(t, dsn)
	require.NoError(t, errors.Join(outbox.Migrate(t.Context(), pool, ""), inbox.Migrate(t.Context(), pool, "")))
	pgtest.Exec(t, pool, `CREATE TABLE orders (id bigserial, item text); CREATE TABLE parcels (id bigserial, item text)`)
	writer, err := outbox.NewWriter(outbox.WriterConfig{Source: "shop"})
	require.NoError(t, err)
	consumer, err := inbox.NewConsumer(pool, inbox.Config{Name: "shipping"})
	require.NoError(t, err)
	return dsn, pool, writer, consumer
}

func TestGORM(t *testing.T) {
	dsn, pool, writer, consumer := setUp(t)
	ctx := t.Context()
	db, err := gorm.Open(postgres.Open(dsn))
	require.NoError(t, err)
	sqlDB, err := db.DB()
	require.NoError(t, err)
	defer sqlDB.Close()

	place := func(order Order) error {
		return db.Transaction(func(tx *gorm.DB) error {
			if err := tx.Create(&order).Error; err != nil {
				return err
			}
			_, err := writer.AppendSQL(ctx, tx.Statement.ConnPool.(*sql.Tx), orderPlaced.New(key, order))
			// A late failure must undo both.
			if order.Item == "cup" {
				return errUndo
			}
			return err
		})
	}
	require.NoError(t, place(Order{Item: "teapot"}))
	require.ErrorIs(t, place(Order{Item: "cup"}), errUndo)
	require.NoError(t, place(Order{Item: "refused"}))

	inbox.HandleSQL(consumer, orderPlaced, func(ctx context.Context, tx *sql.Tx, e envelope.DomainEvent[Order]) error {
		orm := db.WithContext(ctx)
		orm.Statement.ConnPool = tx
		parcel := Parcel{Item: e.Data.Item}
		if err := orm.Create(&parcel).Error; err != nil {
			return err
		}
		// GORM nests with a savepoint, so this undoes only its own row.
		assert.ErrorIs(t, orm.Transaction(func(nested *gorm.DB) error {
			return errors.Join(nested.Create(&Parcel{Item: "nested"}).Error, errUndo)
		}), errUndo)
		var found Parcel
		assert.NoError(t, orm.First(&found, parcel.ID).Error)
		assert.Equal(t, parcel, found)
		if e.Data.Item == "refused" {
			return inbox.Permanent(errUndo)
		}
		return nil
	})
	assert.Len(t, waybilltest.Drain(t, pool, "", consumer), 2)
	assert.Equal(t, []string{"teapot", "refused"}, pgtest.Column[string](t, pool, `SELECT item FROM orders ORDER BY id`))
	assert.Equal(t, []string{"teapot"}, pgtest.Column[string](t, pool, `SELECT item FROM parcels`))
}

func TestSqlx(t *testing.T) {
	for _, driver := range []string{"pgx", "postgres"} {
		t.Run(driver, func(t *testing.T) {
			dsn, pool, writer, consumer := setUp(t)
			db := sqlx.MustOpen(driver, dsn)
			defer db.Close()
			for _, end := range []func(*sqlx.Tx) error{(*sqlx.Tx).Rollback, (*sqlx.Tx).Commit} {
				tx := db.MustBegin()
				_, err := writer.AppendSQL(t.Context(), tx.Tx, orderPlaced.New(key, Order{Item: "teapot"}), orderPlaced.New(key, Order{Item: `"é\`}))
				require.NoError(t, errors.Join(err, end(tx)))
			}
			inbox.HandleSQL(consumer, orderPlaced, func(ctx context.Context, tx *sql.Tx, e envelope.DomainEvent[Order]) error {
				x := &sqlx.Tx{Tx: tx, Mapper: db.Mapper}
				query, args, err := db.BindNamed(`INSERT INTO parcels (item) VALUES (:item) RETURNING *`, e.Data)
				if err != nil {
					return err
				}
				var parcel Parcel
				return x.GetContext(ctx, &parcel, query, args...)
			})
			waybilltest.Drain(t, pool, "", consumer)
			assert.Equal(t, []string{"teapot", `"é\`}, pgtest.Column[string](t, pool, `SELECT item FROM parcels ORDER BY id`))
		})
	}
}

package main

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/parcelflow/waybill/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestEachRunShipsOneParcel(t *testing.T) {
	dsn := pgtest.Database(t)
	t.Setenv("DATABASE_URL", dsn)
	main()
	main()
	pool := pgtest.Connect(t, dsn)
	assert.Equal(t, []string{"teapot", "teapot"}, pgtest.Column[string](t, pool, `SELECT item FROM parcels`))
	assert.Equal(t, []int64{1, 2}, pgtest.Column[int64](t, pool, `SELECT sequence FROM waybill.receipts ORDER BY 1`))
}

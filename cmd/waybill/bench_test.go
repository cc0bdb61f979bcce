package main

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/internal/lettertest"
	"github.com/parcelflow/waybill/internal/pgtest"
)

// BenchmarkStatus times the whole command, connecting included, with ten million pending events.
func BenchmarkStatus(b *testing.B) {
	s := lettertest.New(b)
	_, err := s.Pool.Exec(b.Context(), `ALTER TABLE `+s.Schema+`.events SET UNLOGGED;
		INSERT INTO `+s.Schema+`.events OVERRIDING SYSTEM VALUE
		SELECT n, n, now(), now(), '00000000-0000-0000-0000-000000000000', 1, false, false, lpad(n::text, 8, '0'),
			'T', 's', 't', 'tn-a', 'a', '', '', '', '', '', '', '', '' FROM generate_series(1, 10000000) AS n`)
	require.NoError(b, err)
	for b.Loop() {
		require.Equal(b, exitAttention, run(b.Context(), []string{"status", "-d", pgtest.DSN(), "--schema", s.Schema}, nil, io.Discard, io.Discard))
	}
}

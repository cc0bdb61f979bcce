package deadletter

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/retry"
)

// await asks until the answer is yes or the deadline has passed, and at least once.
func await(ctx context.Context, deadline time.Time, ask func() (bool, error)) (bool, error) {
	for try := 1; ; try++ {
		if yes, err := ask(); yes || err != nil || !time.Now().Before(deadline) {
			return yes, err
		}
		if !retry.Sleep(ctx, min(retry.Delay(try, 10*time.Millisecond, 250*time.Millisecond), time.Until(deadline))) {
			return false, ctx.Err()
		}
	}
}

// outwait waits for the end of the transactions that now hold certain locks, and
// names one that is still open at the deadline. It asks for no lock itself, so it
// holds up nobody. The condition is on pg_locks l and pg_stat_activity a.
func (s store) outwait(ctx context.Context, deadline time.Time, locks string) (stillOpen string, err error) {
	type holder struct{ Transaction, Name string }
	var open []holder
	args := pgx.NamedArgs{}
	ended, err := await(ctx, deadline, func() (_ bool, err error) {
		open, err = query(ctx, s, pgx.RowToStructByPos[holder], `
			SELECT l.virtualtransaction, CASE WHEN l.pid IS NULL THEN format('prepared transaction %L', p.gid)
				ELSE format('process %s (role %L, application %L)', l.pid, a.usename, a.application_name) END
			FROM pg_locks l
			LEFT JOIN pg_stat_activity a ON a.pid = l.pid
			LEFT JOIN (pg_locks x JOIN pg_prepared_xacts p ON p.transaction = x.transactionid AND x.pid IS NULL)
				ON x.virtualtransaction = l.virtualtransaction
			WHERE `+locks+`
				AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
				AND (@earlier::text[] IS NULL OR l.virtualtransaction = ANY (@earlier::text[]))`, args)
		earlier := make([]string, len(open))
		for i, h := range open {
			earlier[i] = h.Transaction
		}
		args["earlier"] = earlier
		return len(open) == 0, err
	})
	if err != nil || ended {
		return "", err
	}
	return open[0].Name, nil
}

package deadletter

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/envelope"
	"github.com/parcelflow/waybill/internal/parked"
	"github.com/parcelflow/waybill/internal/pg"
)

// match returns the channels in which any database has had events in scope.
func match(ctx context.Context, sites []*site, scope Filter) (found []channel, err error) {
	for _, s := range sites {
		if err := s.aim(ctx, scope); err != nil {
			return nil, s.named(err)
		}
		if err := s.refuseOtherSpelling(ctx, scope); err != nil {
			return nil, s.named(err)
		}
		if s.produced, err = s.matchOutbox(ctx); err != nil {
			return nil, s.named(err)
		}
		found = append(found, s.produced...)
	}
	// A whole tenant cannot be ambiguous, so one match is enough for it.
	for _, s := range sites {
		if len(found) == 0 || scope.Aggregate != "" {
			more, err := s.matchDelivered(ctx)
			if err != nil {
				return nil, s.named(err)
			}
			found = append(found, more...)
		}
	}
	for _, s := range sites {
		if len(found) == 0 {
			if found, err = s.matchReceipts(ctx, scope); err != nil {
				return nil, s.named(err)
			}
		}
	}
	return distinct(found), nil
}

func distinct(channels []channel) []channel {
	slices.SortFunc(channels, func(a, b channel) int { return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Source, b.Source)) })
	channels = slices.Compact(channels)
	// What is known of a malformed letter makes no stream of its own if it fits another.
	return slices.DeleteFunc(slices.Clone(channels), func(c channel) bool {
		return slices.ContainsFunc(channels, func(other channel) bool { return other != c && c.admits(other) })
	})
}

// admits reports whether other agrees with all that c names.
func (c channel) admits(other channel) bool {
	return (c.Source == "" || c.Source == other.Source) && (c.Topic == "" || c.Topic == other.Topic)
}

// aim sets the values that say what the erasure is about.
func (s *site) aim(ctx context.Context, scope Filter) error {
	s.args = pgx.NamedArgs{"tenant": scope.Tenant, "aggregate": scope.Aggregate, "source": scope.Source, "topic": scope.Topic}
	if !s.hasOutbox || scope.Aggregate == "" {
		return nil
	}
	type keys struct {
		First, Last string
		Few         bool
	}
	found, err := query(ctx, s.store, pgx.RowToStructByPos[keys], `
		SELECT low::text, high::text, NOT EXISTS (SELECT FROM waybill.events WHERE stream BETWEEN low AND high OFFSET @rows::int4)
		FROM waybill.streams_of(@tenant::text, @aggregate::text)`, s.with(pgx.NamedArgs{"rows": pieceRows}))
	if err == nil {
		s.args["first_stream"], s.args["last_stream"], s.fewEvents = found[0].First, found[0].Last, found[0].Few
	}
	return err
}

func (s *site) channelsIn(ctx context.Context, tables ...table) (found []channel, err error) {
	for _, t := range tables {
		err = s.walk(ctx, t, func(p piece) error {
			more, err := query(ctx, s.store, pgx.RowToStructByPos[channel], `SELECT DISTINCT source, topic FROM `+t.name+` t WHERE `+p.where, p.args)
			found = distinct(append(found, more...))
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	return found, nil
}

// A stream's counter outlasts its events, and unsequenced events have none.
func (s *site) matchOutbox(ctx context.Context) ([]channel, error) {
	if !s.hasOutbox {
		return nil, nil
	}
	return s.channelsIn(ctx, streamsTable, eventsTable)
}

// matchDelivered looks at letters, earlier erasures, and what consumers have received.
func (s *site) matchDelivered(ctx context.Context) ([]channel, error) {
	found, err := query(ctx, s.store, pgx.RowToStructByPos[channel], `
		SELECT source, topic FROM waybill.parked p WHERE `+lettersInScope+`
		UNION SELECT source, topic FROM waybill.tombstones t WHERE `+inScope, s.args)
	if err != nil || !s.hasInbox {
		return found, err
	}
	more, err := s.channelsIn(ctx, backlogTable, positionsTable)
	return append(found, more...), err
}

// matchReceipts finds unsequenced events that were applied. Only their receipts
// are left, which know the stream by its hash alone.
func (s *site) matchReceipts(ctx context.Context, scope Filter) (found []channel, err error) {
	if len(s.consumers) == 0 {
		return nil, nil
	}
	type receipt struct {
		Consumer, Source string
		Line             [16]byte
	}
	err = s.stretches(ctx, receiptsTable, func(p piece) error {
		receipts, err := query(ctx, s.store, pgx.RowToStructByPos[receipt], `
			SELECT DISTINCT consumer, source, line FROM waybill.receipts t
			WHERE `+p.where+` AND tenant_id = @tenant::text AND @source::text IN ('', source)`, p.args)
		for _, r := range receipts {
			for _, c := range s.consumers {
				for _, topic := range c.Topics {
					stream := envelope.Stream{Source: r.Source, Topic: topic, Tenant: scope.Tenant, Aggregate: scope.Aggregate}
					if c.Name == r.Consumer && cmp.Or(scope.Topic, topic) == topic && (scope.Aggregate == "" || parked.Line(c.Name, stream) == r.Line) {
						found = append(found, channel{r.Source, topic})
					}
				}
			}
		}
		found = distinct(found)
		return err
	})
	return found, err
}

// refuseOtherSpelling guards a database that is not in UTF-8. There, a name
// outside ASCII is stored in one of two ways, by the writer's client_encoding,
// and a connection with the other setting would silently miss it.
func (s *site) refuseOtherSpelling(ctx context.Context, scope Filter) error {
	type spelling struct {
		Encoding string
		Names    [][]byte
	}
	const untranslatable = "22P05"
	fields := []string{"tenant", "aggregate", "source", "topic"}
	sent := [][]byte{[]byte(scope.Tenant), []byte(scope.Aggregate), []byte(scope.Source), []byte(scope.Topic)}
	others, err := query(ctx, s.store, pgx.RowToStructByPos[spelling], `
		SELECT other, names
		FROM current_setting('server_encoding') AS server,
			LATERAL (SELECT CASE pg_client_encoding() WHEN 'UTF8' THEN server ELSE 'UTF8' END AS other) AS encodings,
			LATERAL (SELECT array_agg(convert(name, other, pg_client_encoding()) ORDER BY n) AS names
				FROM unnest(@sent::bytea[]) WITH ORDINALITY AS sent (name, n)) AS converted
		WHERE names <> @sent::bytea[]`, pgx.NamedArgs{"sent": sent})
	if pg.Code(err) == untranslatable { // then it cannot have been stored that way
		return nil
	}
	if err != nil || len(others) == 0 {
		return err
	}
	other := *s
	other.args = s.with(nil)
	for i, field := range fields {
		other.args[field] = string(others[0].Names[i])
	}
	found, err := other.matchOutbox(ctx)
	if err == nil && len(found) == 0 {
		found, err = other.matchDelivered(ctx)
	}
	if err != nil || len(found) == 0 {
		return err
	}
	return fmt.Errorf("nothing was erased: the database is not in UTF8, and these events were written with client_encoding=%s: connect with that setting", others[0].Encoding)
}

package deadletter

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/parcelflow/waybill/internal/audit"
)

const (
	defaultPageSize = 50
	maxPageSize     = 1000
)

// Page asks for one part of a listing. The zero value asks for the first.
type Page struct {
	// After is the Next of the page before.
	After string
	// Limit is the most entries to return, up to 1,000. The default is 50.
	Limit int
}

func (p Page) size() (int, error) {
	if p.Limit < 0 || p.Limit > maxPageSize {
		return 0, audit.Invalid("the limit is %d; it must be from 1 to %d", p.Limit, maxPageSize)
	}
	return cmp.Or(p.Limit, defaultPageSize), nil
}

func (p Page) badCursor() error { return audit.Invalid("%.80q is not the Next of a page", p.After) }

// cut drops the one entry that was read only to learn whether more follow.
func cut[T any](entries []T, size int, cursor func(T) string) (page []T, next string) {
	if len(entries) <= size {
		return entries, ""
	}
	return entries[:size], cursor(entries[size-1])
}

// Listing is one page of letters.
type Listing struct {
	Letters []Letter `json:"letters"`
	// Next is the [Page.After] of the next page, or empty on the last.
	Next string `json:"next,omitzero"`
}

// List returns the letters that match filter, newest first. Letters that come
// and go between two pages shift no other letter.
func (r *Registry) List(ctx context.Context, actor string, filter Filter, page Page) (Listing, error) {
	if err := r.gate.Allow(ctx, actor, ActionRead, filter.Tenant); err != nil {
		return Listing{}, err
	}
	args, err := filter.args()
	if err != nil {
		return Listing{}, err
	}
	size, err := page.size()
	if err != nil {
		return Listing{}, err
	}
	args["limit"] = size + 1
	if page.After != "" {
		timeText, idText, _ := strings.Cut(page.After, "_")
		at, err := time.Parse(time.RFC3339Nano, timeText)
		id, ok := canonicalID(idText)
		if err != nil || !ok {
			return Listing{}, page.badCursor()
		}
		args["after_at"], args["after_id"] = at, id
	}
	// The index by time has every other filter. Right after a burst of failures the
	// statistics say that few rows match, and the planner would sort them all.
	var hints []string
	if args["tenant"] == "" && args["aggregate"] == "" && args["event_id"] == "" {
		hints = append(hints, `SELECT set_config('enable_sort', 'off', true)`)
	}
	letters, err := query(ctx, r.store, scanLetter, `
		SELECT `+letterColumns+`
		FROM waybill.parked p
		WHERE `+matchesFilter+`
			AND (@after_id::uuid IS NULL OR (p.parked_at, p.id) < (@after_at::timestamptz, @after_id::uuid))
		ORDER BY p.parked_at DESC, p.id DESC
		LIMIT @limit::int4`, args, hints...)
	letters, next := cut(letters, size, func(l Letter) string { return l.ParkedAt.Format(time.RFC3339Nano) + "_" + l.ID })
	return Listing{Letters: letters, Next: next}, err
}

package deadletter

import (
	"context"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/pg"
)

// ActionOutcome is the action of the audit entry in which an owner says what
// came of a decision. Nobody needs authority for it.
const ActionOutcome Action = "outcome"

// Outcomes of a decision. An owner's entry says instead what became of the
// event, such as "applied" or "published", or else the letter's new [State].
const (
	// OutcomeDenied was refused for want of authority.
	OutcomeDenied = audit.Denied // "denied"
	// OutcomeConflict was refused with a [ConflictError].
	OutcomeConflict = "conflict"
	// OutcomeRefused is an erasure that stopped before it changed anything.
	OutcomeRefused = "refused"
	// OutcomeRequested was accepted, and a later entry says how it ended.
	OutcomeRequested = audit.Requested // "requested"
	// OutcomeDone was carried out.
	OutcomeDone = audit.Done // "done"
)

// AuditEntry is a decision, a refusal, or what came of a decision.
type AuditEntry struct {
	At time.Time `json:"at"`
	// Actor is who decided, or the owner that carried the decision out. Of
	// somebody else's denied attempt, the actor, role, subject and reason are
	// shown only to operators of all tenants: it may come from another tenant.
	Actor        string `json:"actor"`
	DatabaseRole string `json:"databaseRole"`
	Action       Action `json:"action"`
	Tenant       string `json:"tenantId"`
	Subject      string `json:"subject"`
	Reason       string `json:"reason,omitzero"`
	Outcome      string `json:"outcome"`
	LetterID     string `json:"letterId,omitzero"`
	// ReplayID is shared by a decision and its outcomes.
	ReplayID       string `json:"replayId,omitzero"`
	Digest         string `json:"digest,omitzero"`
	RepairedDigest string `json:"repairedDigest,omitzero"`

	serial int64
}

const auditColumns = `id, at, actor, database_role, action, tenant_id, subject, reason, outcome,
	coalesce(letter_id::text, ''), coalesce(replay_id::text, ''),
	coalesce(encode(digest, 'hex'), ''), coalesce(encode(repaired_digest, 'hex'), '')`

func scanAuditEntry(row pgx.CollectableRow) (e AuditEntry, err error) {
	err = row.Scan(&e.serial, pg.UTC(&e.At), &e.Actor, &e.DatabaseRole, &e.Action, &e.Tenant, &e.Subject, &e.Reason, &e.Outcome,
		&e.LetterID, &e.ReplayID, &e.Digest, &e.RepairedDigest)
	return e, err
}

func (r *Registry) withholdStrangers(ctx context.Context, reader string, entries []AuditEntry) {
	if r.Allowed(ctx, reader, ActionRead, AllTenants) {
		return
	}
	for i := range entries {
		if e := &entries[i]; e.Outcome == OutcomeDenied && e.Actor != reader {
			e.Actor, e.DatabaseRole, e.Subject, e.Reason = "(withheld)", "", "", ""
		}
	}
}

// Trail is one page of the audit trail.
type Trail struct {
	Entries []AuditEntry `json:"entries"`
	// Next is the [Page.After] of the next page, or empty on the last.
	Next string `json:"next,omitzero"`
}

// Trail returns a tenant's audit trail, newest first. It outlives the letters.
// For an empty tenant or [AllTenants] it returns the whole trail.
func (r *Registry) Trail(ctx context.Context, actor, tenant string, page Page) (Trail, error) {
	if err := r.gate.Allow(ctx, actor, ActionRead, tenant); err != nil {
		return Trail{}, err
	}
	args, err := Filter{Tenant: tenant}.args()
	if err != nil {
		return Trail{}, err
	}
	size, err := page.size()
	if err != nil {
		return Trail{}, err
	}
	args["limit"] = size + 1
	if page.After != "" {
		if args["after"], err = strconv.ParseInt(page.After, 10, 64); err != nil {
			return Trail{}, page.badCursor()
		}
	}
	entries, err := query(ctx, r.store, scanAuditEntry, `
		SELECT `+auditColumns+`
		FROM waybill.audit
		WHERE (@tenant::text = '' OR tenant_id = @tenant::text) AND (@after::int8 IS NULL OR id < @after::int8)
		ORDER BY id DESC
		LIMIT @limit::int4`, args)
	r.withholdStrangers(ctx, actor, entries)
	entries, next := cut(entries, size, func(e AuditEntry) string { return strconv.FormatInt(e.serial, 10) })
	return Trail{Entries: entries, Next: next}, err
}

package deadletter

import (
	"context"

	"github.com/parcelflow/waybill/internal/audit"
	"github.com/parcelflow/waybill/internal/letter"
)

// AllTenants is "*", the tenant of what concerns every tenant, or no known one.
// No real tenant can have this name.
const AllTenants = audit.AllTenants

// ErrDenied means that the actor may not do this. For a single letter it also
// stands for one that does not exist, so that a refusal reveals nothing.
var ErrDenied = audit.ErrDenied

// ErrInvalid marks a request that cannot be right, here or in the Admin of
// packages outbox and inbox. The error that wraps it says why. Nothing was changed.
var ErrInvalid = audit.ErrInvalid

// Action is something that an operator needs authority for. It is a string.
type Action = letter.Action

// The actions, as authorizers see them and the audit trail records them.
const (
	ActionRead      Action = audit.ActionRead    // "read"
	ActionReplay    Action = letter.ActionReplay // "replay"
	ActionRepair    Action = letter.ActionRepair // "repair"
	ActionWaive     Action = letter.ActionWaive  // "waive"
	ActionErase     Action = "erase"
	ActionPause     Action = "pause"
	ActionResume    Action = "resume"
	ActionMove      Action = "move"
	ActionDrop      Action = "drop"
	ActionRepublish Action = "republish"
	ActionPrune     Action = "prune"
)

// Authorizer reports whether actor may take action for tenant, which may be
// [AllTenants]. It must answer false when it cannot tell.
type Authorizer func(ctx context.Context, actor string, action Action, tenant string) bool

// Config is for everything that operators act through: the [Registry] here,
// and the Admin of packages outbox and inbox.
type Config struct {
	// Schema holds Waybill's tables. The default is "waybill".
	Schema string
	// Authorizer decides every read and every action. The default denies all.
	Authorizer Authorizer
	// MaxEventBytes limits a repair, and should be what the consumers accept.
	// The default is 1,000,000.
	MaxEventBytes int
}

// Decision says who takes an action and why, for the audit trail.
type Decision struct {
	// Actor is the authenticated person or system. It is required.
	Actor string
	// Reason is kept for ever, so it should hold no personal data. It is
	// required for whatever gives up or removes something.
	Reason string
}

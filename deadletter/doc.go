// Package deadletter is the operator's side of parked events: find one, read
// its evidence, and replay, repair or waive it, under authority and on record.
//
//	registry, err := deadletter.NewRegistry(pool, deadletter.Config{Authorizer: authorize})
//	listing, err := registry.List(ctx, "alice", deadletter.Filter{
//		Tenant: "tn-a",
//		States: []deadletter.State{deadletter.Quarantined},
//	}, deadletter.Page{})
//	ticket, err := registry.Replay(ctx, deadletter.Decision{Actor: "alice"}, listing.Letters[0].ID)
//	outcome, err := registry.Await(ctx, "alice", ticket)
//
// # Letters
//
// An event that a relay cannot publish, or a consumer cannot apply, is parked
// as a [Letter] in that owner's database. It is [Waiting] behind another,
// [Retrying] on a timer, or [Quarantined]: a dead letter. Only its own stream
// is held up. Its [Cause] says why, and has advice on what to do.
// [Registry.Summary] counts letters, [Registry.List] finds them, and
// [Registry.Evidence] has all that is known of one.
//
// # Decisions
//
// [Registry.Replay], [Registry.Repair] and [Registry.Waive] record a request.
// The owner carries it out through its normal path, and records the outcome in
// the transaction of the effect. So the registry needs no handlers and no
// broker, a replay cannot break a stream's order, and nothing happens while no
// owner runs. Of two responders who act at once, one gets a [ConflictError].
// [Registry.ReplayAll] and [Registry.WaiveAll] act on a whole [Filter].
//
// # Authority
//
// Every call names an actor, and the [Authorizer] decides for that actor, the
// action and the tenant. Without one, everything is denied. A letter whose
// tenant is unknown needs authority over [AllTenants]. A refusal is
// [ErrDenied] whether or not the letter exists. Decisions, refused ones too,
// are in [Registry.Trail], with no payloads and no error text.
//
// # Erasure
//
// [EraseAcross] removes a tenant's or an aggregate's payloads from the outboxes
// and the inboxes of several databases, and [Registry.Erase] from one. Neither
// drops an event that has not taken effect, unless told to.
//
// # Metrics
//
// [Observe] reports the number and age of open letters to OpenTelemetry.
package deadletter

package outbox

import "time"

// SetCallTimeout shortens the deadline of a relay's database calls.
func SetCallTimeout(r *Relay, timeout time.Duration) { r.db.timeout = timeout }

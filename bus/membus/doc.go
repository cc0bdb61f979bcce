// Package membus is a broker in memory, for tests, demos and benchmarks.
//
// A [Bus] is both a [bus.Publisher] and a [bus.Subscriber], and keeps the same
// contract as the adapters for real brokers, except that nothing outlives the
// process:
//
//	broker := membus.New()
//	results := broker.Publish(ctx, messages)
//	err := broker.Subscribe(ctx, bus.Subscription{Group: "billing", Topics: []string{"orders"}}, handle)
//
// A topic exists from its first use and keeps every message. Subscribers in
// one group share the keys between them, and each gets one batch at a time.
//
// # Looking inside
//
// [Bus.Messages] returns what a topic holds, and [Bus.Lag] how much of it a
// group has yet to acknowledge.
//
// # Faults
//
// [Bus.SetFaults] makes the bus misbehave as real brokers do: go down, refuse
// or half-accept a message, deliver twice or out of order. [Bus.Rewind] sends
// a group back to the start.
package membus

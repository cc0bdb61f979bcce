// Package waybilltest helps to test code that appends or handles events. The
// helpers run the real engine on your test database, which you migrate first.
// They need no broker and never sleep.
//
// # A producer
//
// Run it, and then ask for what it appended:
//
//	event := waybilltest.RequireAppended(t, pool, outbox.DefaultSchema, OrderPlaced, key)
//
// # A consumer
//
// Make events with [Event], and [Deliver] them in any order, any number of times:
//
//	first := waybilltest.Event(t, 1, OrderPlaced.New(key, order))
//	results := waybilltest.Deliver(t, consumer, first, first) // inbox.Applied, inbox.Duplicate
//
// # Both together
//
// [Drain] carries what the producer committed to the consumers:
//
//	waybilltest.Drain(t, pool, outbox.DefaultSchema, consumer)
//
// # Failures
//
// An invalid event or a database error stops the test. A handler's error does
// not, since a test may expect it: the event is parked, and the test's log says why.
package waybilltest

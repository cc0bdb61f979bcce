// Package waybilltest helps to test code that appends or handles events. The
// helpers run the real engine on your test database. They need no broker, never
// sleep, and fail the test on any error.
//
// To test a producer, run it and then ask for what it appended:
//
//	event := waybilltest.RequireAppended(t, pool, outbox.DefaultSchema, OrderPlaced, key)
//
// To test a consumer, make events with [Event] and [Deliver] them in any order,
// any number of times. To test both together, call [Drain].
package waybilltest

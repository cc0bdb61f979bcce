// Package bus is the port between Waybill and a broker.
//
// The relay needs a [Publisher] and a consumer needs a [Subscriber]. Each has
// one method, moves bytes, and knows nothing of events or SQL:
//
//	results := publisher.Publish(ctx, messages)
//	err := subscriber.Subscribe(ctx, bus.Subscription{Group: "billing", Topics: topics}, handle)
//
// Package membus is an in-memory bus for tests, the packages under adapters
// reach real brokers, and package bustest checks an adapter of your own.
//
// # Failures
//
// What the relay does with a message depends on the class of [Result.Err]:
//
//   - [ErrBrokerDown]: it backs off, and tries everything again.
//   - [ErrRejected]: it quarantines the event, and only that stream waits.
//   - [ErrNotAttempted]: it sends the event again once nothing is in its way.
//   - any other: it retries that stream later, and the others go on.
//
// Delivery is at least once. The inbox is what makes the effect happen once.
package bus

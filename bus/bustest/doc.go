// Package bustest checks that an adapter keeps the promises of package bus.
//
// One call runs every check against your broker:
//
//	func TestAdapter(t *testing.T) {
//		bustest.Run(t, func(t *testing.T) bustest.Broker {
//			adapter := connect(t)
//			return bustest.Broker{
//				Publisher:       adapter,
//				Subscriber:      adapter,
//				CreateTopic:     createTopic,
//				Interrupt:       stopBroker,
//				WrongLogin:      connectWithWrongPassword,
//				MaxMessageBytes: 1 << 20,
//			}
//		})
//	}
//
// # Checks
//
// Each is a subtest, so go test -run 'TestAdapter/Redelivery' runs one, and a
// failure quotes the promise that broke: Reconnect, Connect, Publish, Consume,
// Verbatim, OrderPerKey, FailureInBatch, Redelivery, GracefulShutdown,
// CompetingSubscribers, IndependentGroups, OversizedMessage, MissingTopic,
// Authentication and Load.
//
// Duplicates are allowed, as the port allows them, so order is judged by the
// first copy of each message that a handler accepts.
//
// # What a broker may lack
//
// [Broker.Unordered] and [Broker.NoLogin] make OrderPerKey and Authentication
// skip with "not supported". Nothing else can be switched off.
//
// # What the kit cannot see
//
// It cannot cut the broker's power. Whether an accepted message survives that
// depends on the broker's settings for replication and for flushing to disk.
package bustest

// Package envelope says what an event is: its fields, its limits, and its form
// on the wire.
//
// Define each event once, in a package that producer and consumer share:
//
//	var OrderAccepted = envelope.Define[OrderAcceptedV1]("orders", "OrderAccepted", 1)
//
// A producer appends a [Draft] of it, and a handler gets a [DomainEvent]:
//
//	draft := OrderAccepted.New(envelope.Key{Tenant: "tn-a", Aggregate: "ord-701"}, data)
//
// # Streams
//
// Source, topic, tenant and aggregate name a [Stream]. Its events are numbered
// from 1 with no gaps, and each consumer applies them in that order. A draft
// may be unsequenced instead, or close its stream.
//
// # Data
//
// Data is JSON unless [Definition.WithCodec] says otherwise. Once encoded it is
// an [Event], whose bytes are stored and carried unchanged, so [Event.Digest]
// tells a true copy from an altered one. [Definition.WithValidation] adds a
// check that runs on append and on consume.
//
// Export the fields that an event carries. A struct with none exported is
// refused on append, since JSON would keep nothing of it. So are nil as the
// whole data, and a string that is not UTF-8. Define an event that has no data
// with struct{}.
//
// # Limits
//
// [Event.Validate] runs on append and on consume. An identifier has at most
// [MaxIdentifierBytes] of UTF-8 and no control characters, and a whole event at
// most [DefaultMaxBytes] unless configured. An event measures the same at both
// ends, so a consumer with the producer's limit takes all that was appended.
// Times are UTC, in whole microseconds. Every error is a [*FieldError].
//
// # Wire formats
//
// A [Codec] turns an event into a message and back:
//
//   - [CloudEvents], the default, in binary or structured mode.
//   - [Watermill], for topics that Watermill services write or read.
//   - [Debezium], for an outbox that change data capture reads in place of a relay.
//
// They read names in any letter case, any ISO 8601 time with an offset, any
// spelling of a number, and unknown fields. They never guess: an attribute that
// is given twice with different values, or a time with no offset, is an error
// that names it, and the consumer quarantines the message.
//
// # Chains
//
// An event appended in a handler's context records the handled event as its
// cause, and carries on its correlation and trace. [WithCause] makes such a
// context anywhere else.
package envelope

package kafka

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"

	kafkago "github.com/segmentio/kafka-go"
)

// kafka-go's Error.Temporary calls some outages permanent and some bad records
// temporary, so the classes are listed here.

// blamesRecords reports whether the broker will never take the batch as it is.
func blamesRecords(err error) bool {
	return hasCode(err, kafkago.MessageSizeTooLarge, kafkago.RecordListTooLarge, kafkago.InvalidRecord)
}

// misrouted reports whether fresh metadata may lead to a broker that works.
func misrouted(err error) bool {
	return unanswered(err) && !timedOut(err) ||
		hasCode(err, kafkago.NotLeaderForPartition, kafkago.LeaderNotAvailable, kafkago.UnknownTopicOrPartition,
			kafkago.FencedLeaderEpoch, kafkago.KafkaStorageError)
}

// unanswered reports whether err is about the connection, not a broker's verdict.
func unanswered(err error) bool {
	_, answered := errors.AsType[kafkago.Error](err)
	return err != nil && (!answered || refused(err) && !unauthorized(err))
}

func timedOut(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || hasCode(err, kafkago.RequestTimedOut)
}

// refused reports whether only a change of settings or permissions can help.
func refused(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	op, _ := errors.AsType[*net.OpError](err)
	alert := op != nil && op.Op == "remote error" // how crypto/tls reports the peer's refusal
	return untrusted || notTLS || alert || unauthorized(err) ||
		hasCode(err, kafkago.SASLAuthenticationFailed, kafkago.UnsupportedSASLMechanism, kafkago.IllegalSASLState,
			kafkago.InvalidSessionTimeout, kafkago.InvalidGroupId, kafkago.InconsistentGroupProtocol)
}

func unauthorized(err error) bool {
	return hasCode(err, kafkago.TopicAuthorizationFailed, kafkago.GroupAuthorizationFailed, kafkago.ClusterAuthorizationFailed)
}

func hasCode(err error, codes ...kafkago.Error) bool {
	return slices.ContainsFunc(codes, func(code kafkago.Error) bool { return errors.Is(err, code) })
}

// codeError turns a response's error code into an error, and zero into nil.
func codeError(code int16) error {
	if code == 0 {
		return nil
	}
	return kafkago.Error(code)
}

// missingTopicError stands in for kafka-go's error, whose text names neither the topic nor the cure.
type missingTopicError string

func (topic missingTopicError) Error() string {
	return fmt.Sprintf("topic %q does not exist: create it, or correct the name in the event's definition", string(topic))
}

func (missingTopicError) Unwrap() error { return kafkago.UnknownTopicOrPartition }

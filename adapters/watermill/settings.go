package watermill

import (
	"errors"
	"fmt"
	"reflect"
	"strconv"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
)

// ErrUnsafe means that a Pub/Sub is set up so that it can lose a message and
// report success, or stop for good. The error's text says which settings to change.
var ErrUnsafe = errors.New("these settings can lose or strand messages")

// The Pub/Subs keep their settings private, and importing them would put their
// clients in every user's build. So they are recognised, and read, by reflection.
const (
	goChannelPackage = "github.com/ThreeDotsLabs/watermill/pubsub/gochannel"
	kafkaPackage     = "github.com/ThreeDotsLabs/watermill-kafka/"
	amqpPackage      = "github.com/ThreeDotsLabs/watermill-amqp/"
)

// hazard is a value that a field of a Pub/Sub's config must not have.
type hazard struct {
	pkg, field, value, cure string
}

var publisherHazards = []hazard{
	{goChannelPackage, "Persistent", "false", "set Persistent, or a message with no subscriber is dropped"},
	{kafkaPackage, "OverwriteSaramaConfig.Producer.RequiredAcks", "0", "set Producer.RequiredAcks to sarama.WaitForAll"},
	{kafkaPackage, "OverwriteSaramaConfig.Producer.RequiredAcks", "1", "set Producer.RequiredAcks to sarama.WaitForAll"},
	{amqpPackage, "Publish.ConfirmDelivery", "false", "set Publish.ConfirmDelivery"},
	{amqpPackage, "Publish.Transactional", "true", "unset Publish.Transactional, which can hide a failed publish"},
	{amqpPackage, "Marshaler.NotPersistentDeliveryMode", "true", "unset the marshaler's NotPersistentDeliveryMode"},
}

var subscriberHazards = []hazard{
	{goChannelPackage, "Persistent", "false", "set Persistent, or an unacknowledged message is dropped at shutdown"},
	{kafkaPackage, "OverwriteSaramaConfig.Consumer.Offsets.Initial", "-1", "set Consumer.Offsets.Initial to sarama.OffsetOldest"},
	{amqpPackage, "Consume.NoRequeueOnNack", "true", "unset Consume.NoRequeueOnNack"},
	{amqpPackage, "Queue.Durable", "false", "set Queue.Durable"},
	{amqpPackage, "Queue.AutoDelete", "true", "unset Queue.AutoDelete"},
	{amqpPackage, "Queue.Exclusive", "true", "unset Queue.Exclusive"},
}

func checkPublisher(publisher message.Publisher, config PublisherConfig) error {
	pubSub := reflect.ValueOf(publisher)
	cures := curesFor(pubSub, publisherHazards)
	if isFrom(pubSub, amqpPackage) {
		// An exchange with no type is the default one, which is always durable.
		if field(pubSub, "config.Exchange.Type") != "" && field(pubSub, "config.Exchange.Durable") == "false" {
			cures = append(cures, "set Exchange.Durable")
		}
		// The pool drops each channel that it fails to reopen, and once empty it blocks every call.
		if size := field(pubSub, "config.Publish.ChannelPoolSize"); size != "" && size != "0" {
			cures = append(cures, "unset Publish.ChannelPoolSize, or one lost connection can stop publishing for good")
		}
		if !config.QueuesAreBound {
			cures = append(cures, "bind every consumer's queue before publishing, then set PublisherConfig.QueuesAreBound")
		}
	}
	return refusal(pubSub, cures)
}

// frameSizeOf returns the frame size that a watermill-amqp publisher agreed on
// with its broker, and zero for any other.
func frameSizeOf(publisher message.Publisher) int {
	pubSub := reflect.ValueOf(publisher)
	if !isFrom(pubSub, amqpPackage) {
		return 0
	}
	size, _ := strconv.Atoi(field(pubSub, "amqpConnection.Config.FrameSize"))
	return size
}

func checkSubscriber(subscriber message.Subscriber) error {
	pubSub := reflect.ValueOf(subscriber)
	cures := curesFor(pubSub, subscriberHazards)
	if isFrom(pubSub, amqpPackage) && strings.Contains(field(pubSub, "config.Queue.Arguments"), "x-queue-type:quorum") &&
		isFrom(indirect(pubSub).FieldByName("config").FieldByName("Marshaler"), amqpPackage) {
		cures = append(cures, "use a marshaler that takes numbers in headers, or a redelivery from a quorum queue never arrives")
	}
	return refusal(pubSub, cures)
}

func curesFor(pubSub reflect.Value, hazards []hazard) (cures []string) {
	for _, h := range hazards {
		if isFrom(pubSub, h.pkg) && field(pubSub, "config."+h.field) == h.value {
			cures = append(cures, h.cure)
		}
	}
	return cures
}

func refusal(pubSub reflect.Value, cures []string) error {
	if len(cures) == 0 {
		return nil
	}
	return fmt.Errorf("%s: %w: %s", pubSub.Type(), ErrUnsafe, strings.Join(cures, "; "))
}

func isFrom(v reflect.Value, pkg string) bool {
	v = indirect(v)
	return v.IsValid() && strings.HasPrefix(v.Type().PkgPath(), pkg)
}

// field prints the value at a dotted path, or returns "" if there is none.
func field(v reflect.Value, path string) string {
	for name := range strings.SplitSeq(path, ".") {
		if v = indirect(v); v.Kind() != reflect.Struct {
			return ""
		}
		if v = v.FieldByName(name); !v.IsValid() {
			return ""
		}
	}
	return fmt.Sprint(v)
}

func indirect(v reflect.Value) reflect.Value {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	return v
}

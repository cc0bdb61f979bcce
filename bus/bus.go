package bus

import (
	"context"
	"errors"
	"strings"
	"time"
)

// Message is what a broker carries.
type Message struct {
	// ID is for brokers that drop repeats. It is the same on a retry, and new
	// for a marker and, unless the codec keeps it, for a republish. A subscriber
	// may leave it empty.
	ID    string
	Topic string
	// Key names the messages that must stay in order within a topic.
	Key string
	// Headers has one entry for each name. See [JoinHeader] for a name that comes twice.
	Headers map[string]string
	Body    []byte
	// Origin is where a subscriber found the message, in the form of
	// [Result.BrokerMessageID], if it knows. Publishers ignore it.
	Origin string
}

// HeaderSeparator stands between the values of a header that came twice. It is
// a control character, so no codec can take the whole for a tenant or an ID.
const HeaderSeparator = "\x1f"

// JoinHeader is for a subscriber whose broker lets a header's name repeat. It
// returns what to keep of the earlier value, if any, and the next one. Of
// values that differ it keeps the first two, since to pick one is to guess.
func JoinHeader(earlier, next string) string {
	switch {
	case earlier == "":
		return next
	case next == "" || next == earlier || strings.Contains(earlier, HeaderSeparator):
		return earlier
	}
	return earlier + HeaderSeparator + next
}

// Result is a publisher's answer for one message.
type Result struct {
	// BrokerMessageID is the broker's name for the stored message, if it has one.
	BrokerMessageID string
	// Err is nil if the broker stored the message durably. Otherwise it wraps
	// [ErrRejected], [ErrBrokerDown] or [ErrNotAttempted], or is any other
	// error for a message that should be tried later. A message that failed
	// for want of an answer may have been stored all the same.
	Err error
}

var (
	// ErrRejected means that this message can never pass, for example because
	// it is too large. The relay quarantines it.
	ErrRejected = errors.New("message rejected")
	// ErrBrokerDown means that no message can pass now, whatever its topic. A
	// refused login counts. The relay backs off and parks nothing.
	ErrBrokerDown = errors.New("broker is down")
	// ErrNotAttempted means that the message was held back because an earlier
	// one failed. It says nothing about the message itself.
	ErrNotAttempted = errors.New("message not attempted")
)

// Publisher sends messages to a broker. It is safe for concurrent use.
type Publisher interface {
	// Publish returns one result per message, in the same order, soon after
	// ctx ends at the latest. Once a message fails, no later message with its
	// topic and key is reported as accepted. Publish does not change messages.
	Publish(ctx context.Context, messages []Message) []Result
}

// Patient is a [Publisher] with a timeout that its user can set.
type Patient interface {
	// Patience is how long a call to Publish must be allowed for that timeout to
	// take effect, or 0. A relay's default timeout is never shorter.
	Patience() time.Duration
}

// Subscription says what to receive.
type Subscription struct {
	// Group is the durable name of the reader. Subscribers in one group share
	// the messages, and every group gets all of them. A new group starts at
	// the oldest message that the broker has.
	Group  string
	Topics []string
}

// Subscriber receives messages from a broker.
type Subscriber interface {
	// Subscribe calls handle with batches of whatever has arrived, in order
	// per key where the broker keeps order, and concurrently only for
	// different keys. A batch is acknowledged only after handle returns nil,
	// even if ctx has ended meanwhile. Otherwise it is delivered again.
	//
	// Subscribe rides out outages and waits for missing topics. It returns
	// nil once ctx has ended and all calls to handle have returned, and an
	// error only for what waiting cannot mend, such as a refused login.
	Subscribe(ctx context.Context, sub Subscription, handle func(context.Context, []Message) error) error
}

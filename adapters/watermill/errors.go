package watermill

import (
	"errors"
	"io"
	"net"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Prefixes of the codes that [hasCode] finds.
var (
	outageCodes = []string{
		"sql 08",    // connection exception
		"sql 53300", // too many connections
		"sql 57P",   // shutting down or starting up
		"amqp 320",  // connection forced
		"amqp 501",  // frame error, which is how the client reports a broken socket
	}
	loginCodes = []string{
		"sql 28",   // invalid authorization
		"amqp 403", // access refused
		"kafka 58", // SASL authentication failed
	}
	forbiddenCodes = []string{
		"amqp channel 403", // access to one exchange or queue refused
	}
)

func isOutage(err error) bool {
	_, network := errors.AsType[*net.OpError](err)
	_, lookup := errors.AsType[*net.DNSError](err)
	return network || lookup || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || hasCode(err, outageCodes)
}

func isRefusedLogin(err error) bool { return hasCode(err, loginCodes) }

// isForbidden is about one topic, where a refused login is about all.
func isForbidden(err error) bool { return hasCode(err, forbiddenCodes) }

// isDisconnected asks a publisher that knows, as watermill-amqp's does. Its
// errors in an outage are plain text.
func isDisconnected(publisher message.Publisher) bool {
	connection, ok := publisher.(interface{ IsConnected() bool })
	return ok && !connection.IsConnected()
}

// hasCode says whether err, or an error that it wraps, has one of the codes.
func hasCode(err error, prefixes []string) bool {
	found := code(err)
	if slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(found, prefix) }) {
		return true
	}
	switch err := err.(type) { //nolint:errorlint // This is the walk that errors.As does.
	case interface{ WrappedErrors() []error }: // go-multierror, whose Unwrap hides all but a lone error
		return hasCode(errors.Join(err.WrappedErrors()...), prefixes)
	case interface{ Unwrap() error }:
		return hasCode(err.Unwrap(), prefixes)
	case interface{ Unwrap() []error }:
		return slices.ContainsFunc(err.Unwrap(), func(err error) bool { return hasCode(err, prefixes) })
	}
	return false
}

// code returns the server's error code, without importing the server's client.
func code(err error) string {
	v := reflect.ValueOf(err)
	if sql, ok := err.(interface{ SQLState() string }); ok {
		return "sql " + sql.SQLState()
	}
	switch {
	case isFrom(v, "github.com/rabbitmq/amqp091-go"):
		if field(v, "Recover") == "true" { // The server closed a channel, and kept the connection.
			return "amqp channel " + field(v, "Code")
		}
		return "amqp " + field(v, "Code")
	case isFrom(v, "github.com/IBM/sarama"):
		if v.Kind() == reflect.Struct { // sarama.Wrap keeps the code out of the chain.
			v = indirect(v.FieldByName("sentinel"))
		}
		if v.CanInt() {
			return "kafka " + strconv.FormatInt(v.Int(), 10)
		}
	}
	return ""
}

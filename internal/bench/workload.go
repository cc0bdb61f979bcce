package main

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/parcelflow/waybill/envelope"
)

const source, contentType = "order-service", "application/json"

// order is an event's data. N numbers the events of a workload.
type order struct {
	N    int    `json:"n"`
	Note string `json:"note"`
}

var orderAccepted = definedOn("orders")

func definedOn(topic string) envelope.Definition[order] {
	return envelope.Define[order](topic, "OrderAccepted", 1)
}

// workload describes a series of events. Streams take turns in it, and so do tenants.
type workload struct {
	topic, tenantPrefix      string
	events, streams, tenants int
	// payload is the size of the data as JSON.
	payload int
	// first is added to the numbers of the events and streams, so that several workloads can share a topic.
	first int
}

// orders is the usual workload: 10 tenants, 256 bytes, and five events to a stream.
func orders(events int) workload {
	streams := (events/5/writers + 1) * writers // each stream has one writer
	return workload{topic: orderAccepted.Topic(), tenantPrefix: "tn-", events: events, streams: streams, tenants: 10, payload: 256}
}

func (w workload) withStreams(streams int) workload {
	w.streams = streams
	return w
}

func (w workload) withTopic(topic string) workload {
	w.topic = topic
	return w
}

func (w workload) String() string {
	return fmt.Sprintf("%d events of %d bytes, %d streams, %d tenants", w.events, w.payload, w.streams, min(w.tenants, w.streams))
}

// event is one event of a workload, in no library's form yet.
type event struct {
	envelope.Key
	topic    string
	sequence int64
	data     order
}

func (w workload) event(n int) event {
	stream := n % w.streams
	e := event{topic: w.topic, sequence: int64(n/w.streams + 1)}
	e.Tenant, e.Aggregate = w.tenantPrefix+strconv.Itoa(stream%w.tenants), "ord-"+strconv.Itoa(w.first+stream)
	n += w.first
	length := w.payload - len(`{"n":,"note":""}`) - len(strconv.Itoa(n))
	e.data = order{N: n, Note: noise[scatter(n, len(noise)-length):][:length]}
	return e
}

// noise is text that does not compress, so that large payloads are large on disk too.
var noise = func() string {
	random := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random) // it never fails
	return base64.RawURLEncoding.EncodeToString(random)
}()

// scatter gives each n a number below limit that looks random and is the same in every run.
func scatter(n, limit int) int {
	return int(rand.NewPCG(uint64(n), uint64(n)).Uint64() % uint64(limit))
}

// numberOf reads N from the front of an encoded order. It is cheap, so that sinks add little to what is timed.
func numberOf(body []byte) int {
	digits, _, _ := bytes.Cut(bytes.TrimPrefix(body, []byte(`{"n":`)), []byte(","))
	n, err := strconv.Atoi(string(digits))
	if err != nil {
		return -1
	}
	return n
}

func (e event) draft() envelope.Draft { return definedOn(e.topic).New(e.Key, e.data) }

// metadata is what the peers store beside an event's ID and data: the attributes that Waybill stores.
func (e event) metadata() map[string]string {
	return map[string]string{
		"type": orderAccepted.Type(), "version": strconv.Itoa(orderAccepted.Version()), "source": source,
		"content-type": contentType, "tenant": e.Tenant, "aggregate": e.Aggregate,
		"sequence": strconv.FormatInt(e.sequence, 10), "time": time.Now().UTC().Format(time.RFC3339Nano),
	}
}

package main

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/bus"
	"github.com/parcelflow/waybill/internal/lettertest"
)

func TestEraseTakesOnlyWhatWasMeant(t *testing.T) {
	s := lettertest.New(t)
	waybill := shell(t, s.Schema)
	s.Append("tn-a", "42", lettertest.Order{})
	customer := s.Event("tn-a", "42", 1, lettertest.Order{})
	customer.Topic = "customers"
	s.Deliver(customer)

	assert.Contains(t, waybill(3, "erase -t tn-a --aggregate 24 -y -r x"), "nothing to erase")
	assert.Regexp(t, `"customers".*"orders".*--all-streams`, waybill(2, "erase -t tn-a --aggregate 42 -y -r x"))
	const order = "erase -t tn-a --aggregate 42 --topic orders -y -r x "
	assert.Regexp(t, `(?s)is not yet published.*Would erase.* 1 event and 0 letters.*once all have taken effect`, waybill(0, order+"--dry-run"))
	id := regexp.MustCompile(`--id (\S+),`).FindStringSubmatch(waybill(3, order+"--wait 50ms"))
	require.NotNil(t, id)
	require.Zero(t, s.Count("events WHERE erased")+s.Count("audit WHERE outcome = 'done'"))

	s.RunRelay()
	s.RunConsumer()
	later := s.Append("tn-a", "42", lettertest.Order{})
	assert.Contains(t, waybill(0, order+"--wait 1m --id "+id[1]), "This is erasure "+id[1])
	assert.Equal(t, 1, s.Count("events WHERE erased"))
	assert.Equal(t, 1, s.Count("events WHERE NOT erased AND event_id = '"+later+"'"))
	assert.Equal(t, 1, s.Count("parked WHERE topic = 'customers' AND body IS NOT NULL"))
}

func TestEraseNamesWhatItLeaves(t *testing.T) {
	s := lettertest.New(t)
	s.Deliver(s.Event("tn-a", "42", 1, lettertest.Order{}))
	s.DeliverMessages(bus.Message{Topic: "orders", Body: []byte("junk")})
	waybill := shell(t, s.Schema)
	assert.Contains(t, waybill(0, "erase -t tn-a -y -r x"), "leaves 1 malformed letter")
	assert.Contains(t, waybill(0, "dead-letters list --cause malformed"), s.LetterID("")[:8])
}

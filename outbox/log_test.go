package outbox_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestMetadataIsStoredWithoutHTMLEscapes(t *testing.T) {
	f, draft := setUp(t), note("a", "a1")
	draft.Metadata = map[string]string{"html": "<a&b>", "control": "\x1f"}
	f.append(draft)
	assert.Equal(t, []string{`{"control":"\u001f","html":"<a&b>"}`}, f.texts(`SELECT metadata FROM waybill.events`))
	f.drain()
	assert.Equal(t, draft.Metadata, f.events("orders")[0].Metadata)
}

func TestRowGarbledByHandHoldsUpOnlyItsStream(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"), note("a", "a2"), note("b", "b1"), note("c", "c1"))
	f.exec(`UPDATE waybill.events SET event_type = 'one' || chr(31) || 'two' WHERE event_id = 'a1'`)
	f.exec(`UPDATE waybill.events SET metadata = '{"count": 1}' WHERE event_id = 'b1'`)
	f.drain()
	f.replay("a1")
	f.replay("b1")
	f.drain()
	assert.Equal(t, "c1", f.published())
	assert.Equal(t, []string{"a1 quarantined PUBLISH_REJECTED", "a2 waiting BEHIND", "b1 quarantined PUBLISH_REJECTED"}, f.letters())

	f.waive("a1")
	f.drain()
	assert.Equal(t, "c1 a1! a2", f.published())
}

package outbox_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/outbox"
)

func TestMetadataIsStoredWithoutHTMLEscapes(t *testing.T) {
	f, draft := setUp(t), note("a", "a1")
	draft.Metadata = map[string]string{"html": "<a&b>", "control": "\x1f"}
	f.append(draft)
	assert.Equal(t, []string{`{"control":"\u001f","html":"<a&b>"}`}, f.texts(`SELECT metadata FROM waybill.events`))
	f.drain()
	assert.Equal(t, draft.Metadata, f.events("orders")[0].Metadata)
}

func TestASeparatorPutIntoATextByHandPublishesNothingUnderAWrongName(t *testing.T) {
	f := setUp(t)
	f.append(note("a", "a1"))
	f.exec(`UPDATE waybill.events SET event_type = 'one' || chr(31) || 'two'`)
	require.ErrorContains(t, f.relay(outbox.RelayConfig{}).Drain(t.Context()), "control character")
}

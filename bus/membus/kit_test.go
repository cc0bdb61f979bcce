package membus_test

import (
	"testing"

	"github.com/parcelflow/waybill/bus/bustest"
	"github.com/parcelflow/waybill/bus/membus"
)

func TestKit(t *testing.T) {
	t.Parallel()
	for name, faults := range map[string]membus.Faults{
		"healthy":  {MaxMessageBytes: 1 << 16},
		"shuffled": {MaxMessageBytes: 1 << 16, Shuffle: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			bustest.Run(t, func(*testing.T) bustest.Broker {
				b := membus.New()
				b.SetFaults(faults)
				return bustest.Broker{
					Publisher:  b,
					Subscriber: b,
					Interrupt: func() func() {
						b.SetFaults(membus.Faults{Down: true})
						return func() { b.SetFaults(faults) }
					},
					MaxMessageBytes: faults.MaxMessageBytes,
					Unordered:       faults.Shuffle,
					NoLogin:         true,
				}
			})
		})
	}
}

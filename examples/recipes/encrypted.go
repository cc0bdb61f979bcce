package recipes

import (
	"crypto/aes"
	"crypto/cipher"

	"github.com/parcelflow/waybill/envelope"
)

// Encrypted is a data codec that seals JSON with AES-GCM, under a key for each tenant.
type Encrypted[T any] struct {
	Key func(tenant string) ([]byte, error)
}

// ContentType implements [envelope.DataCodec].
func (Encrypted[T]) ContentType() string { return "application/octet-stream" }

// Marshal binds the ciphertext to the event's ID, so that it opens in no other event.
func (c Encrypted[T]) Marshal(h envelope.Header, data T) ([]byte, error) {
	aead, err := c.aead(h.TenantID)
	if err != nil {
		return nil, err
	}
	plain, err := envelope.JSON[T]{}.Marshal(h, data)
	if err != nil {
		return nil, err
	}
	return aead.Seal(nil, nil, plain, []byte(h.EventID)), nil
}

// Unmarshal implements [envelope.DataCodec].
func (c Encrypted[T]) Unmarshal(h envelope.Header, sealed []byte) (data T, err error) {
	aead, err := c.aead(h.TenantID)
	if err != nil {
		return data, err
	}
	plain, err := aead.Open(nil, nil, sealed, []byte(h.EventID))
	if err != nil {
		return data, err
	}
	return envelope.JSON[T]{}.Unmarshal(h, plain)
}

func (c Encrypted[T]) aead(tenant string) (cipher.AEAD, error) {
	key, err := c.Key(tenant)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

// Package ident derives the fixed-size keys that stand for wide text keys in
// indexes and messages. What it returns is stored, so it must never change.
package ident

import (
	"crypto/sha256"
	"encoding/binary"
	"uuid"
)

// Of returns the first 128 bits of SHA-256 over the parts.
func Of(parts ...string) uuid.UUID {
	sum := sha256.Sum256(Append(make([]byte, 0, 256), parts...))
	return uuid.UUID(sum[:16])
}

// Append adds each part behind its length, so that no two lists look alike.
func Append(to []byte, parts ...string) []byte {
	for _, part := range parts {
		to = binary.AppendUvarint(to, uint64(len(part)))
		to = append(to, part...)
	}
	return to
}

package order

import (
	"crypto/sha256"
	"errors"
	"fmt"
)

var errSoldOut = errors.New("this item is sold out")

// reserveFakeInventory stands in for a warehouse, which has everything but the SKU "sold-out".
func reserveFakeInventory(tenant, key string, request Request) (string, error) {
	if request.SKU == "sold-out" {
		return "", errSoldOut
	}
	return fakeID("fake-reservation", tenant, key), nil
}

// authorizeFakePayment stands in for a payment provider, which always agrees.
func authorizeFakePayment(tenant, key string) string { return fakeID("fake-payment", tenant, key) }

// fakeID is the same for a repeated call, as a real provider's answer would be.
func fakeID(kind, tenant, key string) string {
	return fmt.Sprintf("%s-%.6x", kind, sha256.Sum256([]byte(tenant+"\x00"+key)))
}

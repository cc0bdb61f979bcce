package envelope

import (
	"math/big"
	"regexp"
	"strconv"
)

// maxNumberBytes, and the short exponent of a decimal, keep a short message from costing much work.
const maxNumberBytes = 128

var (
	decimal = regexp.MustCompile(`^[+-]?\d+(\.\d*)?([eE][+-]?0*\d\d?)?$`)
	// mayBeThousands matches text such as "12.000", which is twelve thousand in much of the world.
	mayBeThousands = regexp.MustCompile(`^[+-]?[1-9]\d{0,2}\.000$`)
)

// wholeNumber returns the plain digits of a number such as 1250.00 or 1.25e3. It never rounds.
func wholeNumber(text string) (digits string, ok bool) {
	if len(text) > maxNumberBytes || !decimal.MatchString(text) {
		return "", false
	}
	exact, ok := new(big.Rat).SetString(text)
	if !ok || !exact.IsInt() {
		return "", false
	}
	return exact.Num().String(), true
}

// parseWhole reads an attribute that is a whole number, in any spelling that leaves no doubt.
func parseWhole[T int | int64](text string) (T, bool) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil && !mayBeThousands.MatchString(text) {
		digits, _ := wholeNumber(text)
		n, err = strconv.ParseInt(digits, 10, 64)
	}
	return T(n), err == nil && int64(T(n)) == n
}

package envelope

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
)

// JSON is the default [DataCodec]. It ignores unknown fields and a byte-order
// mark. Where T has a number it also takes "7", 7.00 and 0.7e1, and where T has
// a [time.Time], any ISO 8601 time with an offset.
type JSON[T any] struct{}

// ContentType returns "application/json".
func (JSON[T]) ContentType() string { return jsonContentType }

// Marshal encodes data with [json.Marshal]. It refuses what would not arrive as
// it is: a nil pointer, slice or map as the whole data, a string that is not
// UTF-8, and a struct with only unexported fields, which would be written as {}.
func (JSON[T]) Marshal(_ Header, data T) ([]byte, error) {
	if err := checkEncodable(reflect.TypeFor[T]()); err != nil {
		return nil, err
	}
	encoded, err := json.Marshal(&data) // a pointer, so that methods such as big.Int's are found
	switch {
	case err != nil:
		return nil, err
	case isAbsent(encoded) && !needsNoData[T]():
		return nil, errors.New("would be null, which is no data: pass an empty value and not nil, or define the event with struct{}")
	case hasReplacement(encoded) && hasBadText(reflect.ValueOf(&data), map[address]bool{}):
		return nil, errors.New("has a string that is not UTF-8: mend it with strings.ToValidUTF8, or carry it as []byte")
	}
	return encoded, checkUnicode(encoded) // a type that encodes itself can write anything
}

// Unmarshal decodes data with [json.Unmarshal]. It refuses text that is not
// UTF-8. Data that is missing or null fits only a struct with no fields.
func (JSON[T]) Unmarshal(_ Header, encoded []byte) (T, error) {
	var data T
	encoded = bytes.Trim(bytes.TrimPrefix(encoded, byteOrderMark), jsonSpace)
	if isAbsent(encoded) {
		if needsNoData[T]() {
			return data, nil
		}
		return data, errors.New("is missing or null: if the event has no data, define it with struct{}")
	}
	if err := checkUnicode(encoded); err != nil {
		return data, err
	}
	err := json.Unmarshal(encoded, &data)
	if err != nil && json.Valid(encoded) {
		data = *new(T)
		err = json.Unmarshal(respell(nil, encoded, reflect.TypeFor[T](), 0), &data)
	}
	return data, err
}

func isAbsent(encoded []byte) bool { return len(encoded) == 0 || string(encoded) == "null" }

func needsNoData[T any]() bool {
	t := reflect.TypeFor[T]()
	return t.Kind() == reflect.Struct && t.NumField() == 0
}

// hasReplacement looks for U+FFFD, which package json writes for a byte that is not UTF-8.
func hasReplacement(encoded []byte) bool {
	return bytes.Contains(encoded, []byte(`\ufffd`)) || bytes.Contains(encoded, []byte("\ufffd"))
}

package envelope

import (
	"bytes"
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
)

// maxUnquoteDepth keeps the work linear, since each level scans its content again.
const maxUnquoteDepth = 16

// unquoteNumbers blanks, in place, the quotes of each number in valid JSON that
// is a string where into has a number. Other languages send 64-bit numbers so.
func unquoteNumbers(text []byte, into reflect.Type, depth int) {
	if into == nil || depth > maxUnquoteDepth || decodesItself(into) {
		return
	}
	last := len(text) - 1
	switch kind := into.Kind(); {
	case kind == reflect.Pointer:
		unquoteNumbers(text, into.Elem(), depth+1)
	case text[0] == '"' && kind >= reflect.Int && kind <= reflect.Float64:
		if number := text[1:last]; json.Valid(number) && bytes.IndexAny(number, "-0123456789") == 0 {
			text[0], text[last] = ' ', ' '
		}
	case text[0] == '[' && (kind == reflect.Slice || kind == reflect.Array):
		text[last] = ',' // so that the last element ends as the others do
		for value, end, rest := cutValue(text[1:]); end != 0; value, end, rest = cutValue(rest) {
			unquoteNumbers(value, into.Elem(), depth+1)
		}
		text[last] = ']'
	case kind == reflect.Map:
		eachMember(text, func(_, value []byte) { unquoteNumbers(value, into.Elem(), depth+1) })
	case kind == reflect.Struct:
		fields := reflect.VisibleFields(into)
		eachMember(text, func(name, value []byte) {
			member, _ := jsonText(name)
			unquoteNumbers(value, memberType(fields, member), depth+1)
		})
	}
}

func decodesItself(t reflect.Type) bool {
	t = reflect.PointerTo(t)
	return t.Implements(reflect.TypeFor[json.Unmarshaler]()) || t.Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

// memberType returns the type of the field that a member is for, or nil if
// there is none or it asks for a string.
func memberType(fields []reflect.StructField, member string) (found reflect.Type) {
	for _, field := range fields {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" {
			name = field.Name
		}
		if !field.IsExported() || !strings.EqualFold(name, member) {
			continue
		}
		if slices.Contains(strings.Split(options, ","), "string") {
			return nil
		}
		if found == nil || name == member {
			found = field.Type
		}
	}
	return found
}

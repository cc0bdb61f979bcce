package envelope

import (
	"bytes"
	"encoding"
	"encoding/json"
	"reflect"
	"slices"
	"strings"
)

// maxTidyDepth keeps the work linear, since each level scans its content again.
const maxTidyDepth = 16

// tidyNumbers turns "7" and 7.0 into 7, in place, wherever valid JSON meets a
// number in the type into. Other languages write numbers so.
func tidyNumbers(text []byte, into reflect.Type, depth int) {
	if into == nil || depth > maxTidyDepth || decodesItself(into) {
		return
	}
	last := len(text) - 1
	switch kind := into.Kind(); {
	case kind == reflect.Pointer:
		tidyNumbers(text, into.Elem(), depth+1)
	case kind >= reflect.Int && kind <= reflect.Float64:
		tidyNumber(text)
	case text[0] == '[' && (kind == reflect.Slice || kind == reflect.Array):
		text[last] = ',' // so that the last element ends as the others do
		for value, end, rest := cutValue(text[1:]); end != 0; value, end, rest = cutValue(rest) {
			tidyNumbers(value, into.Elem(), depth+1)
		}
		text[last] = ']'
	case kind == reflect.Map:
		eachMember(text, func(_, value []byte) { tidyNumbers(value, into.Elem(), depth+1) })
	case kind == reflect.Struct:
		fields := reflect.VisibleFields(into)
		eachMember(text, func(name, value []byte) {
			member, _ := jsonText(name)
			tidyNumbers(value, memberType(fields, member), depth+1)
		})
	}
}

func tidyNumber(text []byte) {
	number := text
	if text[0] == '"' {
		number = text[1 : len(text)-1]
	}
	if bytes.IndexAny(number, "-0123456789") == 0 && json.Valid(number) {
		for i := copy(text, bytes.TrimSuffix(number, []byte(".0"))); i < len(text); i++ {
			text[i] = ' '
		}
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

package envelope

import (
	"bytes"
	"encoding"
	"encoding/json"
	"math/big"
	"reflect"
	"slices"
	"strings"
	"time"
)

// maxRespellDepth keeps the work linear, since each level scans its content again.
const maxRespellDepth = 16

// respell appends valid JSON to out. Wherever the type into has a number or a
// time, it turns another language's spelling into the one that package json takes.
func respell(out, text []byte, into reflect.Type, depth int) []byte {
	if into == nil || depth > maxRespellDepth {
		return append(out, text...)
	}
	switch kind := into.Kind(); {
	case kind == reflect.Pointer:
		return respell(out, text, into.Elem(), depth+1)
	case into == reflect.TypeFor[time.Time]():
		content, _ := jsonText(text)
		if t, ok := parseTime(content); ok {
			return appendQuoted(out, t.Format(time.RFC3339Nano))
		}
	case isNumeric(into):
		if number, ok := respellNumber(text, into); ok {
			return append(out, number...)
		}
	case decodesItself(into):
	case text[0] == '[' && (kind == reflect.Slice || kind == reflect.Array):
		out = append(out, '[')
		for value, end, rest := cutValue(text[1:]); end != 0; value, end, rest = cutValue(rest) {
			out = append(respell(out, value, into.Elem(), depth+1), ',')
		}
		return append(bytes.TrimSuffix(out, []byte(",")), ']')
	case text[0] == '{' && (kind == reflect.Map || kind == reflect.Struct):
		return respellObject(out, text, into, depth+1)
	}
	return append(out, text...)
}

func respellObject(out, text []byte, into reflect.Type, depth int) []byte {
	typeOf := memberTypes(into)
	out = append(out, '{')
	eachMember(text, func(name, value []byte) {
		out = append(append(out, name...), ':')
		member, _ := jsonText(name)
		if t, quoted := typeOf(member); !quoted || !isNumeric(t) {
			out = respell(out, value, t, depth)
		} else if number, ok := respellNumber(value, t); ok {
			out = appendQuoted(out, number)
		} else {
			out = append(out, value...)
		}
		out = append(out, ',')
	})
	return append(bytes.TrimSuffix(out, []byte(",")), '}')
}

// respellNumber takes a JSON number, or one inside a string.
func respellNumber(text []byte, into reflect.Type) (string, bool) {
	number, _ := jsonText(text)
	switch {
	case strings.IndexAny(number, "-0123456789") != 0 || !json.Valid([]byte(number)):
		return "", false
	case into.Kind() == reflect.Float32 || into.Kind() == reflect.Float64:
		return number, true
	case text[0] == '"' && mayBeThousands.MatchString(number):
		return "", false
	}
	return wholeNumber(number)
}

func isNumeric(t reflect.Type) bool {
	return t == reflect.TypeFor[big.Int]() || t.Kind() >= reflect.Int && t.Kind() <= reflect.Float64 && !decodesItself(t)
}

func decodesItself(t reflect.Type) bool {
	t = reflect.PointerTo(t)
	return t.Implements(reflect.TypeFor[json.Unmarshaler]()) || t.Implements(reflect.TypeFor[encoding.TextUnmarshaler]())
}

// memberTypes returns a function that tells which type a member of a map or a
// struct is for, if any, and whether its field has the option "string".
func memberTypes(object reflect.Type) func(member string) (t reflect.Type, quoted bool) {
	if object.Kind() == reflect.Map {
		return func(string) (reflect.Type, bool) { return object.Elem(), false }
	}
	fields := reflect.VisibleFields(object)
	return func(member string) (t reflect.Type, quoted bool) {
		for _, field := range fields {
			name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
			if name == "" {
				name = field.Name
			}
			if field.IsExported() && strings.EqualFold(name, member) && (t == nil || name == member) {
				t, quoted = field.Type, slices.Contains(strings.Split(options, ","), "string")
			}
		}
		if quoted && t.Kind() == reflect.Pointer {
			t = t.Elem()
		}
		return t, quoted
	}
}

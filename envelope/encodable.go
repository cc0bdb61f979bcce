package envelope

import (
	"encoding"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"unicode/utf8"
)

// encodable holds the answer of checkEncodable for each type, as an error or nil.
var encodable sync.Map

// checkEncodable refuses a type that holds a struct which encoding/json writes
// as {} whatever is in it. The event would commit with its content lost.
func checkEncodable(t reflect.Type) error {
	answer, known := encodable.Load(t)
	if !known {
		if lost := findOpaque(t, true, map[visit]bool{}); lost != nil {
			answer = fmt.Errorf("%s would be written as {}: export its fields, or give it a MarshalJSON method with a value receiver", lost)
		}
		encodable.Store(t, answer)
	}
	err, _ := answer.(error)
	return err
}

type visit struct {
	reflect.Type
	addressable bool
}

// findOpaque returns a struct type within t that has content and shows none.
// encoding/json calls a pointer's methods only on an addressable value.
func findOpaque(t reflect.Type, addressable bool, seen map[visit]bool) reflect.Type {
	if seen[visit{t, addressable}] || encodesItself(t) || addressable && encodesItself(reflect.PointerTo(t)) {
		return nil
	}
	seen[visit{t, addressable}] = true
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice:
		return findOpaque(t.Elem(), true, seen)
	case reflect.Array:
		return findOpaque(t.Elem(), addressable, seen)
	case reflect.Map:
		return findOpaque(t.Elem(), false, seen)
	case reflect.Struct:
		fields := slices.DeleteFunc(reflect.VisibleFields(t), isEmbeddedStruct)
		if t.Size() > 0 && !slices.ContainsFunc(fields, reflect.StructField.IsExported) {
			return t
		}
		for _, field := range fields {
			if written, byPointer := route(t, field.Index); written && field.IsExported() {
				if lost := findOpaque(field.Type, addressable || byPointer, seen); lost != nil {
					return lost
				}
			}
		}
	}
	return nil
}

// route says of the way to a field, through embedded structs, whether no tag
// bars it and whether it follows a pointer.
func route(t reflect.Type, index []int) (written, byPointer bool) {
	for depth := range index {
		step := t.FieldByIndex(index[:depth+1])
		if step.Tag.Get("json") == "-" {
			return false, false
		}
		byPointer = byPointer || step.Type.Kind() == reflect.Pointer
	}
	return true, byPointer
}

func isEmbeddedStruct(field reflect.StructField) bool {
	t := field.Type
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return field.Anonymous && t.Kind() == reflect.Struct && field.Tag.Get("json") == ""
}

func encodesItself(t reflect.Type) bool {
	return t.Implements(reflect.TypeFor[json.Marshaler]()) || t.Implements(reflect.TypeFor[encoding.TextMarshaler]())
}

type address struct {
	at uintptr
	of reflect.Type
}

// hasBadText reports whether encoding/json would meet a string in v that is not UTF-8.
func hasBadText(v reflect.Value, seen map[address]bool) bool {
	if !v.IsValid() || encodesItself(v.Type()) || v.CanAddr() && encodesItself(reflect.PointerTo(v.Type())) {
		return false
	}
	if v.CanAddr() { // a field that encoding/json leaves out, for its name, may lead in a circle
		place := address{v.UnsafeAddr(), v.Type()}
		if seen[place] {
			return false
		}
		seen[place] = true
	}
	switch v.Kind() {
	case reflect.String:
		return !utf8.ValidString(v.String())
	case reflect.Pointer, reflect.Interface:
		return hasBadText(v.Elem(), seen)
	case reflect.Slice, reflect.Array, reflect.Map:
		for key, element := range v.Seq2() {
			if hasBadText(key, seen) || hasBadText(element, seen) {
				return true
			}
		}
	case reflect.Struct:
		for _, field := range slices.DeleteFunc(reflect.VisibleFields(v.Type()), isEmbeddedStruct) {
			if written, _ := route(v.Type(), field.Index); written && field.IsExported() {
				if value, err := v.FieldByIndexErr(field.Index); err == nil && hasBadText(value, seen) {
					return true
				}
			}
		}
	}
	return false
}

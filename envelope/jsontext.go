package envelope

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Package json hides repeated members and turns bad text into U+FFFD, either
// of which could merge two tenants. This file reads and writes the one level
// of JSON in which attributes travel.

const jsonSpace = " \t\r\n"

var errNotUTF8 = errors.New("is not UTF-8, as JSON must be: is it in Latin-1 or UTF-16?")

// eachMember visits an object's members as they are spelled, up to the first
// syntax error, and reports whether there was none. It copies nothing.
func eachMember(text []byte, visit func(name, value []byte)) bool {
	text, ok := bytes.CutPrefix(bytes.Trim(text, jsonSpace), []byte("{"))
	if !ok {
		return false
	}
	if string(bytes.TrimLeft(text, jsonSpace)) == "}" {
		return true
	}
	for {
		name, colon, rest := cutValue(text)
		if colon != ':' || name[0] != '"' {
			return false
		}
		value, end, rest := cutValue(rest)
		if end != ',' && end != '}' {
			return false
		}
		visit(name, value)
		if text = rest; end == '}' {
			return len(rest) == 0
		}
	}
}

// cutValue cuts text at the colon, comma, brace or bracket that follows its first value.
// The end is 0 if there is no such value.
func cutValue(text []byte) (value []byte, end byte, rest []byte) {
	depth, quoted := 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			quoted = !quoted
		case quoted:
			if c == '\\' {
				i++
			}
		case depth == 0 && (c == ':' || c == ',' || c == '}' || c == ']'):
			if value = bytes.Trim(text[:i], jsonSpace); !json.Valid(value) {
				return nil, 0, nil
			}
			return slices.Clip(value), c, text[i+1:]
		case c == '{' || c == '[':
			depth++
		case c == '}' || c == ']':
			depth--
		}
	}
	return nil, 0, nil
}

// jsonText returns a string's content, nothing for null, and any other valid
// value as it is spelled, so that 7 and "7" read alike. It fails on bad UTF-8
// and on half of a surrogate pair.
func jsonText(value []byte) (text string, ok bool) {
	switch {
	case checkUnicode(value) != nil:
		return "", false
	case string(value) == "null":
		return "", true
	case value[0] != '"':
		return string(value), true
	case bytes.IndexByte(value, '\\') < 0:
		return string(value[1 : len(value)-1]), true
	}
	err := json.Unmarshal(value, &text)
	return text, err == nil
}

// checkUnicode refuses JSON in which package json would replace something with U+FFFD.
func checkUnicode(text []byte) error {
	if !utf8.Valid(text) {
		return errNotUTF8
	}
	for {
		at := bytes.IndexByte(text, '\\')
		if at < 0 {
			return nil
		}
		text = text[at:]
		length := len(`\n`)
		if first := surrogate(text); first != 0 {
			if utf16.DecodeRune(first, surrogate(text[escapeLength:])) == utf8.RuneError {
				return fmt.Errorf("%s is half of a surrogate pair: the sender cut a character in two", text[:escapeLength])
			}
			length = 2 * escapeLength
		}
		text = text[min(length, len(text)):]
	}
}

const escapeLength = len(`\ud83d`)

// surrogate returns the half of a pair whose escape text starts with, or 0.
func surrogate(text []byte) rune {
	if len(text) < escapeLength || !bytes.HasPrefix(text, []byte(`\u`)) || unicode.ToLower(rune(text[2])) != 'd' {
		return 0
	}
	code, err := strconv.ParseUint(string(text[2:escapeLength]), 16, 16)
	if err != nil || !utf16.IsSurrogate(rune(code)) {
		return 0
	}
	return rune(code)
}

// appendMember adds `"name":"value",`.
func appendMember(to []byte, name, value string) []byte {
	return append(appendQuoted(append(appendQuoted(to, name), ':'), value), ',')
}

// appendQuoted escapes every control character, since an attribute may hold
// none, and nothing that it need not.
func appendQuoted(to []byte, text string) []byte {
	to = append(to, '"')
	for _, r := range text {
		switch {
		case r == '"' || r == '\\':
			to = append(to, '\\', byte(r))
		case unicode.IsControl(r):
			to = append(to, fmt.Sprintf(`\u%04x`, r)...)
		default:
			to = utf8.AppendRune(to, r)
		}
	}
	return append(to, '"')
}

// quotedSize is how much appendQuoted adds for valid UTF-8.
func quotedSize(text string) int {
	size := len(text) + len(`""`)
	for _, r := range text {
		switch {
		case r == '"' || r == '\\':
			size++
		case unicode.IsControl(r):
			size += len(`\u0000`) - utf8.RuneLen(r)
		}
	}
	return size
}

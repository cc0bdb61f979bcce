package envelope

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Package json hides repeated members and turns bad text into U+FFFD, either
// of which could merge two tenants. This file reads and writes the one level
// of JSON in which attributes travel.

const jsonSpace = " \t\r\n"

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

// cutValue cuts text at the colon, comma or brace that follows its first value.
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
		case depth == 0 && (c == ':' || c == ',' || c == '}'):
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
	case !utf8.Valid(value):
		return "", false
	case string(value) == "null":
		return "", true
	case value[0] != '"':
		return string(value), true
	case bytes.IndexByte(value, '\\') < 0:
		return string(value[1 : len(value)-1]), true
	}
	return unescape(value)
}

func unescape(quoted []byte) (string, bool) {
	var text string
	err := json.Unmarshal(quoted, &text)
	replaced := strings.Count(text, "\uFFFD")
	if replaced > 0 {
		spelled := strings.ReplaceAll(strings.ToLower(string(quoted)), `\\`, " ")
		replaced -= strings.Count(spelled, "\uFFFD") + strings.Count(spelled, `\ufffd`)
	}
	return text, err == nil && replaced == 0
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

package envelope

import (
	"maps"
	"slices"
	"strings"
	"unicode/utf8"
)

// formatMetadata returns a JSON object with sorted keys, or nothing.
func formatMetadata(metadata map[string]string) string {
	if len(metadata) == 0 {
		return ""
	}
	keys := slices.AppendSeq(make([]string, 0, 16), maps.Keys(metadata))
	slices.Sort(keys)
	text := append(make([]byte, 0, 256), '{')
	for _, key := range keys {
		text = appendMember(text, key, metadata[key])
	}
	text[len(text)-1] = '}'
	return string(text)
}

// metadataSize is the length of what formatMetadata returns. Escapes count,
// since they count for the broker.
func metadataSize(metadata map[string]string) int {
	size := min(len(metadata), 1)
	for key, value := range metadata {
		size += quotedSize(key) + quotedSize(value) + len(":,")
	}
	return size
}

func parseMetadata(text string) (metadata map[string]string, ok bool) {
	if text == "null" {
		return nil, true
	}
	ok = true
	whole := eachMember([]byte(text), func(name, value []byte) {
		key, keyOK := jsonText(name)
		text, textOK := jsonText(value)
		earlier, seen := metadata[key]
		ok = ok && keyOK && textOK && (!seen || earlier == text)
		if metadata == nil {
			metadata = map[string]string{}
		}
		metadata[key] = text
	})
	return metadata, ok && whole
}

func checkMetadata(key, value string) error {
	if err := CheckIdentifier("metadata key", key); err != nil {
		return err
	}
	if !utf8.ValidString(value) || strings.ContainsRune(value, 0) {
		return invalid("metadata."+key, "must be UTF-8 with no NUL")
	}
	return nil
}

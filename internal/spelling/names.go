package spelling

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/parcelflow/waybill/deadletter"
)

// Fold drops the case and the separators that people vary.
func Fold(text string) string {
	return strings.NewReplacer("_", "", "-", "", " ", "").Replace(strings.ToLower(text))
}

// Cause takes a cause in any case, with any separators.
func Cause(text string) (deadletter.Cause, error) {
	for _, cause := range deadletter.Causes() {
		if Fold(string(cause)) == Fold(text) {
			return cause, nil
		}
	}
	return "", fmt.Errorf("the causes are %v", deadletter.Causes())
}

// States takes states, "dead", "open" and "all", with commas between them.
func States(text string) (states []deadletter.State, err error) {
	groups := map[string][]deadletter.State{"all": deadletter.States(), "open": deadletter.OpenStates(), "dead": {deadletter.Quarantined}}
	for _, state := range deadletter.States() {
		groups[string(state)] = []deadletter.State{state}
	}
	for name := range strings.SplitSeq(text, ",") {
		group, known := groups[Fold(name)]
		if !known {
			return nil, fmt.Errorf("the states are %v, open and all", deadletter.States())
		}
		states = append(states, group...)
	}
	return states, nil
}

// A name may hold a colon, as in cloudEvents:type, and a value may hold
// anything. So a colon with no space after it is the last resort.
var headerForms = []*regexp.Regexp{
	regexp.MustCompile(`^([^\s=/;]+?)\s*(?:=|:\s|:$)\s*(.*)$`),
	regexp.MustCompile(`^([^\s=/;:]+):(.*)$`),
}

// Headers takes one "name: value" or "name=value" in each line that is not blank.
func Headers(lines []string) (map[string]string, error) {
	headers := map[string]string{}
	for _, line := range lines {
		if line = strings.TrimSpace(line); line == "" {
			continue
		}
		parts := headerForms[0].FindStringSubmatch(line)
		if parts == nil {
			parts = headerForms[1].FindStringSubmatch(line)
		}
		if parts == nil {
			return nil, fmt.Errorf("write the header %.64q as name: value, or name=value", line)
		}
		headers[parts[1]] = parts[2]
	}
	return headers, nil
}

package parked_test

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var write = regexp.MustCompile(`(?i)\b(INSERT\s+INTO|MERGE\s+INTO|UPDATE|DELETE\s+FROM|TRUNCATE)\s+(ONLY\s+|TABLE\s+)?` +
	// The table by its name, or through one of this package's FROM clauses.
	"(\\S*\\.parked\\b|`\\s*\\+\\s*parked\\.)")

func TestNoOtherPackageWritesToTheTable(t *testing.T) {
	repo := os.DirFS("../..")
	var ownWrites int
	require.NoError(t, fs.WalkDir(repo, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		source, err := fs.ReadFile(repo, name)
		writes := write.FindAllString(string(source), -1)
		if path.Dir(name) == "internal/parked" {
			ownWrites += len(writes)
		} else {
			assert.Empty(t, writes, "%s: make this a named step in internal/parked", name)
		}
		return err
	}))
	assert.Positive(t, ownWrites, "the pattern no longer recognises a write")
}

// Package doccheck_test keeps the manual, and what it says of imports, true.
package doccheck_test

import (
	"io/fs"
	"os"
	"os/exec"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/internal/grants"
)

var (
	repo    = os.DirFS("../..")
	goBlock = regexp.MustCompile("(?ms)^ *```go\n(.*?)^ *```")
	fenced  = regexp.MustCompile("(?ms)^ *```.*?^ *```")
	code    = regexp.MustCompile("`[^`\n]*`")
	link    = regexp.MustCompile(`\]\(([^)\s]+)[^)]*\)`)
	heading = regexp.MustCompile(`(?m)^#+ +(.*)$`)
	notSlug = regexp.MustCompile(`[^\pL\pN _-]`)
	// causeRow is a table row with a code, what happened and what to do.
	causeRow = regexp.MustCompile("(?m)^\\| `([A-Z_]+)` \\| [^|]+ \\| [^|]+ \\|$")
)

func read(t *testing.T, name string) string {
	text, err := fs.ReadFile(repo, name)
	require.NoError(t, err)
	return strings.ReplaceAll(string(text), "\r\n", "\n")
}

func pages(t *testing.T) []string {
	top, _ := fs.Glob(repo, "*.md")
	docs, _ := fs.Glob(repo, "docs/*.md")
	require.NotEmpty(t, docs)
	return append(top, docs...)
}

// flatten drops indentation and blank lines. Each line ends up between two line ends.
func flatten(text string) string {
	lines := []string{""}
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line != "" {
			lines = append(lines, line)
		}
	}
	return strings.Join(append(lines, ""), "\n")
}

func isExcerpt(block, source string) bool {
	for piece := range strings.SplitSeq(block, "\n// ...\n") {
		_, rest, found := strings.Cut(source, flatten(piece))
		if !found {
			return false
		}
		source = "\n" + rest
	}
	return true
}

func TestIsExcerpt(t *testing.T) {
	source := flatten("a\n\tb\n\nc\nd")
	for block, want := range map[string]bool{
		"b\nc": true, "a\n// ...\nd": true, "// ...\nb\n// ...": true, "a\nc": false, "d\n// ...\na": false, "e": false,
	} {
		assert.Equal(t, want, isExcerpt(flatten(block), source), block)
	}
}

func TestGoBlocksAreExcerpts(t *testing.T) {
	t.Parallel()
	var sources []string
	require.NoError(t, fs.WalkDir(repo, ".", func(name string, entry fs.DirEntry, err error) error {
		if name == ".git" && entry.IsDir() {
			return fs.SkipDir
		}
		if path.Ext(name) == ".go" {
			sources = append(sources, flatten(read(t, name)))
		}
		return err
	}))
	for _, page := range pages(t) {
		for _, match := range goBlock.FindAllStringSubmatch(read(t, page), -1) {
			block := flatten(match[1])
			if !slices.ContainsFunc(sources, func(source string) bool { return isExcerpt(block, source) }) {
				t.Errorf("%s: no .go file has this block:\n%s", page, match[1])
			}
		}
	}
}

func TestLinksResolve(t *testing.T) {
	t.Parallel()
	prose := func(page string) string { return fenced.ReplaceAllString(read(t, page), "") }
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(code.ReplaceAllString(prose(page), ""), -1) {
			if strings.Contains(match[1], ":") {
				continue
			}
			target := page
			file, anchor, _ := strings.Cut(match[1], "#")
			if file != "" {
				target = path.Join(path.Dir(page), file)
			}
			if _, err := fs.Stat(repo, target); err != nil {
				t.Errorf("%s: %s does not exist", page, match[1])
			} else if anchor != "" && path.Ext(target) == ".md" && !hasAnchor(prose(target), anchor) {
				t.Errorf("%s: no heading matches %s", page, match[1])
			}
		}
	}
}

func hasAnchor(text, anchor string) bool {
	return slices.ContainsFunc(heading.FindAllStringSubmatch(text, -1), func(match []string) bool {
		return strings.ReplaceAll(notSlug.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-") == anchor
	})
}

func TestDocumentedGrantsAreTheTestedOnes(t *testing.T) {
	t.Parallel()
	for _, role := range grants.Roles {
		sql := strings.ReplaceAll(role.SQL("waybill", role.Name), `"`, "")
		assert.Contains(t, read(t, "docs/database.md"), "```sql\n"+sql+"```")
	}
}

func TestDocumentedCausesAreTheRealOnes(t *testing.T) {
	t.Parallel()
	var documented []deadletter.Cause
	for _, row := range causeRow.FindAllStringSubmatch(read(t, "docs/dead-letters.md"), -1) {
		documented = append(documented, deadletter.Cause(row[1]))
	}
	assert.ElementsMatch(t, deadletter.Causes(), documented)
}

func TestREADMEListsEveryPage(t *testing.T) {
	t.Parallel()
	_, manual, _ := strings.Cut(read(t, "README.md"), "## The manual")
	for _, page := range pages(t) {
		if page != "README.md" && !strings.Contains(manual, "]("+page+")") {
			t.Errorf("the README's list of pages lacks %s", page)
		}
	}
}

func TestOutboxAndInboxImportNoBrokerAndNoTestTool(t *testing.T) {
	t.Parallel()
	allowed := regexp.MustCompile(`^(github\.com/(parcelflow/waybill|jackc|google/uuid|go-logr|cespare/xxhash)|go\.opentelemetry\.io|golang\.org/x)(/|$)`)
	denied := regexp.MustCompile(`^testing|waybill/.*test$|/adapters/|/devserver|/membus|/otel/sdk`)
	list, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", "{{.ImportPath}} {{.Standard}}", "../../outbox", "../../inbox").Output()
	require.NoError(t, err)
	require.Contains(t, string(list), "github.com/jackc/pgx/v5 false")
	for line := range strings.Lines(string(list)) {
		name, standard, _ := strings.Cut(strings.TrimSpace(line), " ")
		assert.NotRegexp(t, denied, name)
		if standard != "true" {
			assert.Regexp(t, allowed, name)
		}
	}
}

package schema

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// exported is a step as a file for other tools. The comments are their directives.
func (s *Schema) exported(st step) string {
	if _, concurrent := st.index(); concurrent {
		return "-- atlas:txmode none\n\n-- +goose NO TRANSACTION\n-- +goose Up\n" + s.SQL(st.script)
	}
	return "-- +goose Up\n-- +goose StatementBegin\n" + s.SQL(st.script) + "-- +goose StatementEnd\n"
}

// Export returns each migration's SQL by a file name that suits golang-migrate.
func (s *Schema) Export(components ...Component) map[string]string {
	files := map[string]string{}
	for _, component := range components {
		for _, st := range component.steps() {
			files[st.file] = s.exported(st)
		}
	}
	return files
}

// ForEmptyDatabase joins exported files into one script, which can run in a transaction.
func ForEmptyDatabase(files map[string]string) string {
	parts := []string{requireUTF8}
	for _, name := range slices.Sorted(maps.Keys(files)) {
		parts = append(parts, "-- "+name+"\n"+forNewTable(files[name]))
	}
	return strings.Join(parts, "\n")
}

// Write adds to a directory the migrations that it lacks, and returns their
// paths. It numbers them after the files that are there, since goose refuses a
// file below the database's version, and golang-migrate skips it in silence.
func (s *Schema) Write(dir string, components ...Component) (paths []string, err error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	existing, err := readHistory(dir)
	if err != nil {
		return nil, err
	}
	var steps []step
	for _, component := range components {
		steps = append(steps, component.steps()...)
	}
	slices.SortFunc(steps, func(a, b step) int { return strings.Compare(a.file, b.file) })
	for _, st := range steps {
		// By its last line, since the file may have been renamed or annotated.
		if strings.Contains(existing.text, s.SQL(st.lastLine())) {
			continue
		}
		if st.first() {
			st.script = requireUTF8 + "\n" + st.script
		}
		existing.last++
		_, title, _ := strings.Cut(st.file, "_")
		path := filepath.Join(dir, fmt.Sprintf("%0*d_%s", cmp.Or(existing.digits, 4), existing.last, title))
		if err := os.WriteFile(path, []byte(s.exported(st)), 0o644); err != nil {
			return paths, err
		}
		paths = append(paths, path)
	}
	return paths, nil
}

// history is what a directory of migrations holds.
type history struct {
	// text is all of its SQL.
	text string
	// last is the highest number that starts a file's name, written with so many digits.
	last   uint64
	digits int
}

func readHistory(dir string) (h history, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return h, err
	}
	var text strings.Builder
	for _, entry := range entries {
		prefix, _, _ := strings.Cut(entry.Name(), "_")
		if number, err := strconv.ParseUint(prefix, 10, 63); err == nil && number >= h.last {
			h.last, h.digits = number, len(prefix)
		}
		if filepath.Ext(entry.Name()) == ".sql" {
			content, err := os.ReadFile(filepath.Join(dir, entry.Name()))
			if err != nil {
				return h, err
			}
			text.Write(content)
		}
	}
	h.text = text.String()
	return h, nil
}

package schema

import (
	"io/fs"
	"path"
	"regexp"
	"strings"
)

// Component is a set of tables with a history of its own. Its files are
// migrations/*.sql; the nth in name order brings it to version n, and says so
// in its last line, so that other tools can apply it too.
//
// A file that builds an index concurrently holds only that statement, since it
// cannot run in a transaction. The next file records both versions.
type Component struct {
	Name  string
	Files fs.FS
	// NeverEmpty names the tables whose row a migration inserts.
	NeverEmpty []string
}

// step is one migration file.
type step struct {
	file   string
	script string
}

func (c Component) steps() []step {
	names, _ := fs.Glob(c.Files, "migrations/*.sql") // the pattern is well formed
	steps := make([]step, len(names))
	for i, name := range names {
		script, _ := fs.ReadFile(c.Files, name) // embedded files always read
		steps[i] = step{file: path.Base(name), script: string(script)}
	}
	return steps
}

// lastLine is found in no other step. It names the schema once it is rewritten.
func (st step) lastLine() string {
	script := strings.TrimSpace(st.script)
	return script[strings.LastIndex(script, "\n")+1:]
}

var (
	concurrentIndex = regexp.MustCompile(`^CREATE (?:UNIQUE )?INDEX CONCURRENTLY ON waybill\.(\w+) \((.*)\);`)
	newObject       = regexp.MustCompile(`(?m)^CREATE (?:TABLE|FUNCTION) waybill\.(\w+)`)
)

// index returns the name of the index that the step builds concurrently, if it
// does. PostgreSQL chooses that name, and adds a number to it on a second try.
func (st step) index() (name string, ok bool) {
	parts := concurrentIndex.FindStringSubmatch(st.lastLine())
	if parts == nil {
		return "", false
	}
	name = parts[1]
	for key := range strings.SplitSeq(parts[2], ",") {
		name += "_" + strings.Fields(key)[0]
	}
	return name + "_idx", true
}

// forNewTable builds a script's index in the transaction, which holds up nobody while the table is new.
func forNewTable(script string) string {
	return strings.ReplaceAll(script, "INDEX CONCURRENTLY", "INDEX")
}

// objects returns the tables and functions that the step adds.
func (st step) objects() (names []string) {
	for _, match := range newObject.FindAllStringSubmatch(st.script, -1) {
		names = append(names, match[1])
	}
	return names
}

// requireUTF8 goes before the first step. Another encoding cannot store every
// event, and would store some under other bytes than their keys were made from.
const requireUTF8 = `DO $waybill$ BEGIN
  IF current_setting('server_encoding') <> 'UTF8' THEN
    RAISE 'the database has the encoding %, and Waybill needs UTF8: create one with ENCODING ''UTF8''', current_setting('server_encoding');
  ELSIF pg_client_encoding() <> 'UTF8' THEN
    RAISE 'the connection has the client_encoding %, and Waybill needs UTF8', pg_client_encoding();
  END IF;
END $waybill$;
`

// first reports whether the step is the one that starts a schema.
func (st step) first() bool { return strings.HasPrefix(st.file, "0001_") }

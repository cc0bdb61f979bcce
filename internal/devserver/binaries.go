package devserver

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"

	embeddedpostgres "github.com/fergusstrange/embedded-postgres/v2"
)

const (
	binVariable = "WAYBILL_POSTGRES_BIN"
	oldestMajor = 14
)

// PostgresBin returns the folder of the installed server's binaries: WAYBILL_POSTGRES_BIN if it is set, else that of
// postgres on PATH, else the newest in the places that packages use. It is empty if there is none.
func PostgresBin() string {
	if bin := os.Getenv(binVariable); bin != "" {
		return bin
	}
	if path, err := exec.LookPath("postgres"); err == nil {
		if path, err = filepath.EvalSymlinks(path); err == nil {
			return filepath.Dir(path)
		}
	}
	for _, pattern := range []string{
		"/usr/lib/postgresql/[1-9][0-9]/bin/postgres", // Debian, Ubuntu
		"/usr/pgsql-[1-9][0-9]/bin/postgres",          // Red Hat
		"/opt/homebrew/opt/postgresql@*/bin/postgres",
	} {
		if paths, _ := filepath.Glob(pattern); len(paths) > 0 {
			return filepath.Dir(slices.Max(paths))
		}
	}
	return ""
}

var majorOf = regexp.MustCompile(`\d+`).FindString

func installedMajor(ctx context.Context, bin string) (string, error) {
	version, err := exec.CommandContext(ctx, filepath.Join(bin, "postgres"), "--version").Output()
	if err != nil {
		return "", fmt.Errorf("set %s to a folder that holds postgres and initdb: %w", binVariable, err)
	}
	major := majorOf(string(version))
	if n, _ := strconv.Atoi(major); n < oldestMajor {
		return "", fmt.Errorf("%s holds %s; set %s to the binaries of PostgreSQL %d or newer",
			bin, bytes.TrimSpace(version), binVariable, oldestMajor)
	}
	return major, nil
}

// installed provides the binaries in bin. For root, embedded-postgres copies the whole installation at every start,
// and that may be all of /usr. So root gives it a folder of one-line launchers to copy.
func installed(bin string) embeddedpostgres.ProviderFunc {
	return func(ctx context.Context, request embeddedpostgres.BinaryRequest) (*embeddedpostgres.Installation, error) {
		bin, err := filepath.Abs(bin)
		if err != nil {
			return nil, err
		}
		if os.Geteuid() != 0 {
			return embeddedpostgres.LocalProvider(filepath.Dir(bin)).Acquire(ctx, request)
		}
		dir, err := os.MkdirTemp("", "waybill-launchers-")
		if err != nil {
			return nil, err
		}
		remove := func() error { return os.RemoveAll(dir) }
		if err := writeLaunchers(filepath.Join(dir, "bin"), bin); err != nil {
			return nil, errors.Join(err, remove())
		}
		return &embeddedpostgres.Installation{Dir: dir, Release: remove}, nil
	}
}

func writeLaunchers(dir, bin string) error {
	err := os.Mkdir(dir, 0o755)
	for _, program := range []string{"postgres", "initdb", "pg_ctl", "psql", "createdb"} {
		quoted := strings.ReplaceAll(filepath.Join(bin, program), `'`, `'\''`)
		script := fmt.Appendf(nil, "#!/bin/sh\nexec '%s' \"$@\"\n", quoted)
		err = cmp.Or(err, os.WriteFile(filepath.Join(dir, program), script, 0o755))
	}
	return err
}

// supervisorPath builds the program that stops the server if this process dies. Left to itself, embedded-postgres
// would download it.
func supervisorPath(ctx context.Context) (string, error) {
	if path := os.Getenv("EP_SUPERVISOR"); path != "" {
		return path, nil
	}
	// An interrupted go command leaves its work folder behind.
	scratch, err := os.MkdirTemp(os.Getenv("GOTMPDIR"), "waybill-build-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	var stderr bytes.Buffer
	build := exec.CommandContext(ctx, "go", "tool", "-n", "embedded-postgres")
	build.Env = append(os.Environ(), "GOTMPDIR="+scratch)
	build.Stderr = &stderr
	// The tool is declared by this file's module, and the caller may be in another.
	if _, file, _, _ := runtime.Caller(0); filepath.IsAbs(file) {
		build.Dir = filepath.Dir(file)
	}
	path, err := build.Output()
	if err != nil {
		return "", fmt.Errorf("build embedded-postgres's supervisor; run from a clone with Go on PATH, "+
			"or set EP_SUPERVISOR to that program: %w\n%s", err, &stderr)
	}
	return string(bytes.TrimSpace(path)), nil
}

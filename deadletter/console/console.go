package console

import (
	"cmp"
	"embed"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/parcelflow/waybill/deadletter"
	"github.com/parcelflow/waybill/envelope"
)

// Config says what the console shows, and to whom.
type Config struct {
	// Databases are shown side by side, in this order. One is required.
	Databases []Database
	// Identify returns who sent a request, as your login established it. An
	// error, or an empty actor, is answered with 401. It is required.
	Identify func(*http.Request) (User, error)
	// Authorizer decides every read and every action. It is required.
	Authorizer deadletter.Authorizer
	// MaxEventBytes limits a repair. The default is 1,000,000.
	MaxEventBytes int
	// Logger gets the errors whose details users are not shown. The default is [slog.Default].
	Logger *slog.Logger
}

// Database is one set of Waybill's tables: an outbox, an inbox, or both.
type Database struct {
	// Name is shown to users and appears in links. It is required, and unique.
	Name string
	Pool *pgxpool.Pool
	// Schema holds the tables. The default is "waybill".
	Schema string
}

// User is who sent a request.
type User struct {
	// Actor is the name that the authorizer and the audit trail get.
	Actor string
	// Tenant is the tenant that pages show until the user picks another. It
	// grants nothing. The default is all tenants.
	Tenant string
}

//go:embed assets templates
var files embed.FS

const contentSecurityPolicy = "default-src 'none'; style-src 'self'; img-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

type console struct {
	databases []*database
	identify  func(*http.Request) (User, error)
	logger    *slog.Logger
	routes    http.Handler
}

// New returns the console. All its links are relative, so it works under any
// prefix that [http.StripPrefix] removes. New does not touch the databases.
func New(config Config) (http.Handler, error) {
	switch {
	case config.Identify == nil:
		return nil, errors.New("the console needs Config.Identify, to know who sent a request")
	case config.Authorizer == nil:
		return nil, errors.New("the console needs Config.Authorizer, to know what each user may see and do")
	case len(config.Databases) == 0:
		return nil, errors.New("the console needs at least one of Config.Databases")
	}
	c := &console{identify: config.Identify, logger: cmp.Or(config.Logger, slog.Default())}
	for _, d := range config.Databases {
		if d.Name == "" || slices.ContainsFunc(c.databases, func(other *database) bool { return other.Name == d.Name }) {
			return nil, fmt.Errorf("each of Config.Databases needs a name of its own, and %q is not one", d.Name)
		}
		db, err := open(d, deadletter.Config{Schema: d.Schema, Authorizer: config.Authorizer, MaxEventBytes: config.MaxEventBytes})
		if err != nil {
			return nil, fmt.Errorf("database %q: %w", d.Name, err)
		}
		c.databases = append(c.databases, db)
	}
	// A repair grows on its way: base64 in JSON, or as both text and file in a form.
	maxRequestBytes := 3*int64(cmp.Or(config.MaxEventBytes, envelope.DefaultMaxBytes)) + 1<<20
	c.routes = http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(c.mux(), maxRequestBytes))
	return c, nil
}

// The pages are all at one depth, so that one relative link suits them all.
func (c *console) mux() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", c.page(overviewPage))
	mux.Handle("GET /letters", c.page(lettersPage))
	mux.Handle("GET /letter", c.page(letterPage))
	mux.Handle("GET /payload", c.page(downloadPayload))
	mux.Handle("GET /audit", c.page(auditPage))
	mux.Handle("POST /decide", c.page(decideForm))
	mux.Handle("POST /confirm", c.page(confirmPage))
	mux.Handle("POST /bulk", c.page(bulkForm))
	mux.HandleFunc("GET /assets/{name}", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "private, max-age=300")
		http.ServeFileFS(w, r, files, "assets/"+r.PathValue("name"))
	})

	mux.Handle("GET /api/overview", api(c, getOverview))
	mux.Handle("GET /api/letters", api(c, getLetters))
	mux.Handle("GET /api/letters/{id}", api(c, getLetter))
	mux.Handle("POST /api/letters/{id}/{action}", api(c, postDecision))
	mux.Handle("POST /api/bulk/{action}", api(c, postBulk))
	mux.Handle("GET /api/audit", api(c, getAudit))
	return mux
}

func (c *console) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", contentSecurityPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")

	if path, _, _ := strings.Cut(r.RequestURI, "?"); r.URL.Path == "" && !strings.HasSuffix(path, "/") {
		// Relative links work only below the prefix.
		redirect(w, "./"+path[strings.LastIndex(path, "/")+1:]+"/")
		return
	}
	if !strings.HasPrefix(r.URL.Path, "/") { // the prefix was stripped with its slash
		r = r.Clone(r.Context())
		r.URL.Path, r.URL.RawPath = "/"+r.URL.Path, ""
	}
	c.routes.ServeHTTP(w, r)
}

// redirect leaves location relative. [http.Redirect] would resolve it against
// the path without its prefix.
func redirect(w http.ResponseWriter, location string) {
	w.Header().Set("Location", location)
	w.WriteHeader(http.StatusSeeOther)
}

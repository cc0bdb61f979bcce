package console

import (
	"bytes"
	"cmp"
	"html/template"
	"net/http"
	"strings"

	"github.com/parcelflow/waybill/deadletter"
)

var templates = template.Must(template.New("").Funcs(template.FuncMap{
	"age": age, "ago": ago, "clock": clock, "count": count, "plural": plural, "visible": visible, "capital": capital,
	"causes": deadletter.Causes, "states": deadletter.States,
}).ParseFS(files, "templates/*.html"))

// page serves HTML, also for an error.
func (c *console) page(serve func(http.ResponseWriter, *request) error) http.HandlerFunc {
	return func(w http.ResponseWriter, httpRequest *http.Request) {
		r, err := c.accept(httpRequest)
		if err == nil {
			err = serve(w, r)
		}
		if err == nil {
			return
		}
		status, message := r.explain(err)
		page := struct {
			frame
			Message string
			Denied  bool
		}{r.frame(http.StatusText(status), ""), message, status == http.StatusForbidden}
		if render(w, status, "error.html", page) != nil {
			http.Error(w, message, status)
		}
	}
}

// render writes nothing unless the whole page is there.
func render[T any](w http.ResponseWriter, status int, name string, data T) error {
	var page bytes.Buffer
	if err := templates.ExecuteTemplate(&page, name, data); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(status)
	_, _ = page.WriteTo(w) // the client has gone
	return nil
}

// frame is what every page has around its content.
type frame struct {
	Title string
	// Tab is the path of the current entry in the navigation.
	Tab string
	r   *request
}

func (r *request) frame(title, tab string) frame { return frame{Title: title, Tab: tab, r: r} }

func (f frame) Actor() string            { return f.r.user.Actor }
func (f frame) Tenant() string           { return f.r.tenant() }
func (f frame) Param(name string) string { return f.r.params.Get(name) }
func (f frame) TenantTarget() string     { return cmp.Or(f.Tab, "./") }

func (f frame) Link(path string, pairs ...string) string   { return f.r.link(path, pairs...) }
func (f frame) Relink(path string, pairs ...string) string { return f.r.relink(path, pairs...) }

func (f frame) Databases() []*database { return f.r.console.databases }

// May reports whether a button for action is worth showing.
func (f frame) May(action deadletter.Action, tenant string) bool {
	return f.r.console.databases[0].registry.Allowed(f.r.Context(), f.r.user.Actor, action, tenant)
}

func capital(text string) string {
	if text == "" {
		return ""
	}
	return strings.ToUpper(text[:1]) + text[1:]
}

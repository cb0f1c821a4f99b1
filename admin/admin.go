// Package admin serves a dashboard and a JSON API for a dueq store. The dueq
// command's --url flag talks to the same API.
//
// The handler works under any prefix, with or without [http.StripPrefix]:
//
//	h, err := admin.New(store, admin.Access{Read: isStaff, Act: isOnCall})
//	mux.Handle("/ops/queues/", h)
package admin

import (
	"embed"
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"path"
	"strings"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

// Access says who may do what. Both rules must be given.
type Access struct {
	// Read may see everything, message bodies included.
	Read func(*http.Request) bool
	// Act may, if it may also Read, enqueue, consume, cancel, redrive, pause and purge.
	Act func(*http.Request) bool
}

// Anyone is the rule for a handler that something in front of it guards, such as [RequireToken].
func Anyone(*http.Request) bool { return true }

// Nobody is the Act rule of a dashboard that is for looking only.
func Nobody(*http.Request) bool { return false }

type handler struct {
	store  *dueq.Store
	access Access
	origin http.CrossOriginProtection
	held   holdings
}

// New returns the dashboard and API for a store.
func New(store *dueq.Store, access Access) (http.Handler, error) {
	if store == nil || access.Read == nil || access.Act == nil {
		return nil, fmt.Errorf("%w: admin.New needs a store, and both Access.Read and Access.Act", dueq.ErrInvalid)
	}
	return &handler{store: store, access: access}, nil
}

//go:embed assets
var assets embed.FS

// No markup from a message could run, load or send anything, even if it reached the page as markup.
const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"

// An endpoint answers with a value for JSON, or writes its own answer and returns nil.
type endpoint struct {
	method string
	serve  func(*request) (any, error)
}

var endpoints = map[string]endpoint{
	"overview": {http.MethodGet, overview}, "queue": {http.MethodGet, describeQueue},
	"messages": {http.MethodGet, listMessages}, "message": {http.MethodGet, showMessage},
	"causes": {http.MethodGet, countCauses}, "export": {http.MethodGet, export}, "backup": {http.MethodGet, backup},

	"enqueue": {http.MethodPost, enqueue}, "cancel": {http.MethodPost, cancel}, "reschedule": {http.MethodPost, reschedule},
	"redrive": {http.MethodPost, redrive}, "purge": {http.MethodPost, purge},
	"pause": {http.MethodPost, pause}, "resume": {http.MethodPost, resume},
	"receive": {http.MethodPost, receive}, "ack": {http.MethodPost, ack}, "requeue": {http.MethodPost, requeue},
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy", contentPolicy)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Referrer-Policy", "no-referrer")
	w.Header().Set("Cross-Origin-Resource-Policy", "same-origin")
	w.Header().Set("Cache-Control", "no-store")
	if !h.access.Read(r) {
		writeError(w, fmt.Errorf("%w: you may not read this store", api.ErrDenied))
		return
	}
	// Only the end of the path counts, so the prefix can be anything.
	dir, name := path.Split(r.URL.Path)
	e, isEndpoint := endpoints[name]
	if !isEndpoint || path.Base(dir) != "api" {
		e = endpoint{http.MethodGet, page}
	}
	if r.Method != e.method && (r.Method != http.MethodHead || e.method != http.MethodGet) {
		w.Header().Set("Allow", e.method)
		writeJSON(w, http.StatusMethodNotAllowed, api.Invalidf("use %s", e.method))
		return
	}
	answer, err := h.serve(e, w, r)
	if err != nil {
		writeError(w, err)
	} else if answer != nil {
		writeJSON(w, http.StatusOK, answer)
	}
}

func (h *handler) serve(e endpoint, w http.ResponseWriter, r *http.Request) (any, error) {
	if err := h.origin.Check(r); err != nil {
		return nil, fmt.Errorf("%w: %w", api.ErrDenied, err)
	}
	if e.method != http.MethodGet && !h.access.Act(r) {
		return nil, fmt.Errorf("%w: you may look at this store, but not act on it", api.ErrDenied)
	}
	params, err := url.ParseQuery(r.URL.RawQuery) // a filter that were dropped would widen an action
	if err != nil {
		return nil, fmt.Errorf("%w: %w", dueq.ErrInvalid, err)
	}
	return e.serve(&request{r, h, w, params})
}

func page(r *request) (any, error) {
	_, name := path.Split(r.URL.Path)
	asked, _, _ := strings.Cut(r.RequestURI, "?")
	content, err := assets.ReadFile(path.Join("assets", name))
	switch {
	case err == nil:
	case asked != "" && !strings.HasSuffix(asked, "/"):
		// The page's links are relative. So is this, since a proxy may have changed the prefix.
		r.w.Header().Set("Location", "./"+path.Base(asked)+"/"+strings.TrimPrefix(r.RequestURI, asked))
		r.w.WriteHeader(http.StatusFound)
		return nil, nil
	default:
		name = "index.html"
		if content, err = assets.ReadFile("assets/" + name); err != nil {
			return nil, err
		}
	}
	r.w.Header().Set("Content-Type", mime.TypeByExtension(path.Ext(name)))
	_, _ = r.w.Write(content) // the client has gone
	return nil, nil
}

func writeJSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // the client has gone
}

func writeError(w http.ResponseWriter, err error) {
	answer, status := api.ErrorOf(err)
	writeJSON(w, status, answer)
}

package admin

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/dueq/dueq"
)

// A request is one call of the API. Names are parameters, not parts of the path, since they can be any bytes.
type request struct {
	*http.Request
	*handler
	w      http.ResponseWriter
	params url.Values
}

func (r *request) queue() (*dueq.Queue, error) { return r.store.Lookup(r.params.Get("queue")) }

// number returns a parameter that is from zero to most, or a default.
func (r *request) number(name string, otherwise, most int) (int, error) {
	if !r.params.Has(name) {
		return otherwise, nil
	}
	n, err := strconv.Atoi(r.params.Get(name))
	if err != nil || n < 0 || n > most {
		return 0, fmt.Errorf("%w: %s is %.40q; it must be from 0 to %d", dueq.ErrInvalid, name, r.params.Get(name), most)
	}
	return n, nil
}

func (r *request) id() (dueq.ID, error) {
	id, err := strconv.ParseUint(strings.TrimSpace(r.params.Get("id")), 10, 64)
	if err != nil || r.params.Has("key") {
		return 0, fmt.Errorf("%w: name the message by either a numeric id or a key", dueq.ErrInvalid)
	}
	return dueq.ID(id), nil
}

// onMessage calls one of two methods of the request's queue, by how the request names the message.
func onMessage[T any](r *request,
	byID func(*dueq.Queue, context.Context, dueq.ID) (T, error),
	byKey func(*dueq.Queue, context.Context, string) (T, error),
) (result T, err error) {
	q, err := r.queue()
	if err != nil {
		return result, err
	}
	if r.params.Has("key") && !r.params.Has("id") {
		return byKey(q, r.Context(), r.params.Get("key"))
	}
	id, err := r.id()
	if err != nil {
		return result, err
	}
	return byID(q, r.Context(), id)
}

func (r *request) listOptions() *dueq.ListOptions {
	word := func(name string) string { return strings.ToLower(strings.TrimSpace(r.params.Get(name))) }
	return &dueq.ListOptions{State: dueq.State(word("state")), Reason: dueq.Reason(word("reason")), After: dueq.Cursor(r.params.Get("after"))}
}

// hasCause reports whether the cause of m's latest death contains the request's.
func (r *request) hasCause(m *dueq.StoredMessage) bool {
	cause := r.params.Get("cause")
	return cause == "" || len(m.Deaths) > 0 && strings.Contains(m.Deaths[0].Cause, cause)
}

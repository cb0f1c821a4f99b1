package api

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/dueq/dueq"
)

// ErrDenied means that the access rules refused a request.
var ErrDenied = errors.New("access denied")

// Error is the answer to a request that failed.
type Error struct {
	Text string `json:"error"`
	Kind string `json:"kind"`
}

var kinds = []struct {
	name   string
	err    error
	status int
}{
	{"denied", ErrDenied, http.StatusForbidden},
	{"invalid", dueq.ErrInvalid, http.StatusBadRequest},
	{"too_large", dueq.ErrTooLarge, http.StatusRequestEntityTooLarge},
	{"queue_full", dueq.ErrQueueFull, http.StatusConflict},
	{"key_taken", dueq.ErrKeyTaken, http.StatusConflict},
	{"stale", dueq.ErrStale, http.StatusConflict},
	{"not_found", dueq.ErrNotFound, http.StatusNotFound},
	{"empty", dueq.ErrEmpty, http.StatusNotFound},
	{"outcome_unknown", dueq.ErrOutcomeUnknown, http.StatusInternalServerError},
	{"disk_full", dueq.ErrDiskFull, http.StatusInsufficientStorage},
	{"corrupt", dueq.ErrCorrupt, http.StatusInternalServerError},
	{"closed", dueq.ErrClosed, http.StatusServiceUnavailable},
}

// ErrorOf returns err as it is sent, and its HTTP status.
func ErrorOf(err error) (*Error, int) {
	for _, k := range kinds {
		if errors.Is(err, k.err) {
			return &Error{err.Error(), k.name}, k.status
		}
	}
	return &Error{err.Error(), "other"}, http.StatusInternalServerError
}

// Error returns the text of the error that was sent.
func (e *Error) Error() string { return e.Text }

// Unwrap returns the sentinel that the error that was sent matched, if any.
func (e *Error) Unwrap() error {
	for _, k := range kinds {
		if k.name == e.Kind {
			return k.err
		}
	}
	return nil
}

// Invalidf returns an error that matches dueq.ErrInvalid, and has only this text.
func Invalidf(format string, args ...any) *Error {
	return &Error{fmt.Sprintf(format, args...), "invalid"}
}

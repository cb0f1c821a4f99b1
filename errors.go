package dueq

import (
	"context"
	"errors"
	"fmt"

	"github.com/dueq/dueq/internal/disk"
)

// Errors to test for with [errors.Is]. The error that is returned adds the cause.
var (
	// ErrClosed means that the store has been closed.
	ErrClosed = errors.New("dueq: store is closed")
	// ErrLocked means that the directory is already open, here or in another process.
	ErrLocked = errors.New("dueq: directory is in use")
	// ErrCorrupt means that confirmed data is damaged. See [CorruptError].
	ErrCorrupt = errors.New("dueq: store is damaged")
	// ErrDiskFull means that there was no room. The store carries on by itself once there is.
	ErrDiskFull = errors.New("dueq: disk is full")
	// ErrQueueFull means that a queue's MaxLength or MaxBytes refused a message.
	ErrQueueFull = errors.New("dueq: queue is full")
	// ErrTooLarge means that a message or batch is beyond a limit and could never be stored.
	ErrTooLarge = errors.New("dueq: too large")
	// ErrInvalid means that an argument, option or header cannot be honoured.
	ErrInvalid = errors.New("dueq: invalid argument")
	// ErrNotFound means that there is no such store, queue, exchange, binding or message.
	ErrNotFound = errors.New("dueq: not found")
	// ErrEmpty means that no message can be delivered now.
	ErrEmpty = errors.New("dueq: no message is due")
	// ErrStale means that a delivery was already settled, ran past its ack deadline or was cancelled.
	ErrStale = errors.New("dueq: delivery is no longer held")
	// ErrKeyTaken means that another message holds the Key.
	ErrKeyTaken = errors.New("dueq: key is taken")
	// ErrUnroutable means that no queue is bound to take a published message.
	ErrUnroutable = errors.New("dueq: no queue matches")
	// ErrVersion means that a newer release of dueq wrote the store.
	ErrVersion = errors.New("dueq: store has a newer format")
	// ErrOutcomeUnknown means that an fsync failed, so the change may or may not be
	// there when the store is next opened. Until then it refuses every write.
	// On a cluster it means that the servers did not answer, and the store goes on.
	ErrOutcomeUnknown = errors.New("dueq: outcome unknown")
)

var errUnsupported = fmt.Errorf("dueq: %w on a cluster", errors.ErrUnsupported)

// A CorruptError says where a store is damaged. It matches [ErrCorrupt].
type CorruptError struct {
	File    string
	Offset  int64
	Problem string
}

// Error names the place and the way out.
func (e *CorruptError) Error() string {
	return fmt.Sprintf("%v: %s (Repair, or the command dueq repair, copies what can be read to a new store)", ErrCorrupt, e.describe())
}

// Unwrap returns [ErrCorrupt].
func (e *CorruptError) Unwrap() error { return ErrCorrupt }

func (e *CorruptError) describe() string {
	return fmt.Sprintf("%s at offset %d: %s", e.File, e.Offset, e.Problem)
}

// errorf returns an error that matches kind and goes on to name the cause.
func errorf(kind error, format string, args ...any) error {
	return fmt.Errorf("%w: %w", kind, fmt.Errorf(format, args...))
}

// diskError dresses an error from the file system for a caller.
func diskError(err error) error {
	switch {
	case err == nil, errors.Is(err, ErrCorrupt), errors.Is(err, ErrVersion), errors.Is(err, ErrClosed), errors.Is(err, ErrDiskFull),
		errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return err
	case disk.IsFull(err):
		return errorf(ErrDiskFull, "%w", err)
	default:
		return fmt.Errorf("dueq: %w", err)
	}
}

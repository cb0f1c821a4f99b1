package dueq

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// A Backoff says how long a message waits after a failed attempt. It is plain
// data, stored with the queue. The zero value is Exponential(time.Second, time.Hour).
type Backoff struct {
	kind  backoffKind
	waits []time.Duration // the steps, or the first wait and the limit
}

type backoffKind uint8

const (
	backoffDefault backoffKind = iota
	backoffSteps
	backoffLinear
	backoffExponential
)

var defaultBackoff = Exponential(time.Second, time.Hour)

// Steps waits exactly these times, in order. The last one repeats.
func Steps(waits ...time.Duration) Backoff { return Backoff{backoffSteps, slices.Clone(waits)} }

// Linear waits exactly step times the number of failures, up to limit.
func Linear(step, limit time.Duration) Backoff {
	return Backoff{backoffLinear, []time.Duration{step, limit}}
}

// Exponential doubles the wait from first up to limit. Each wait is shortened
// at random by up to a quarter, so that messages that failed together spread out.
func Exponential(first, limit time.Duration) Backoff {
	return Backoff{backoffExponential, []time.Duration{first, limit}}
}

// String returns the call that makes b, such as "Linear(10s, 1m0s)".
func (b Backoff) String() string {
	if b.kind == backoffDefault {
		return defaultBackoff.String()
	}
	waits := make([]string, len(b.waits))
	for i, w := range b.waits {
		waits[i] = w.String()
	}
	name := nameOf([]string{backoffSteps: "Steps", backoffLinear: "Linear", backoffExponential: "Exponential"}, int(b.kind))
	return fmt.Sprintf("%s(%s)", name, strings.Join(waits, ", "))
}

func (b Backoff) validate() error {
	switch {
	case b.kind == backoffDefault:
		return nil
	case len(b.waits) == 0 || b.kind > backoffExponential || b.kind != backoffSteps && len(b.waits) != 2:
		return errorf(ErrInvalid, "Backoff %v needs at least one wait", b)
	case slices.Min(b.waits) < 0:
		return errorf(ErrInvalid, "Backoff %v has a negative wait", b)
	}
	return nil
}

// wait returns the wait after the given number of failures, which is at least one.
func (b Backoff) wait(failures int) time.Duration {
	switch b.kind {
	case backoffSteps:
		return b.waits[min(failures, len(b.waits))-1]
	case backoffLinear:
		step, limit := b.waits[0], b.waits[1]
		if step > limit/time.Duration(failures) {
			return limit
		}
		return step * time.Duration(failures)
	case backoffExponential:
		first, wait := b.waits[0], b.waits[1]
		if doublings := failures - 1; first <= wait>>doublings {
			wait = first << doublings
		}
		return wait - rand.N(wait/4+1)
	}
	return defaultBackoff.wait(failures)
}

// RetryAfter returns an error that counts as a failed attempt, but waits this
// long instead of by the queue's Backoff. Return it from a handler or give it
// to Nack, wrapped or not. The cause may be nil.
func RetryAfter(cause error, wait time.Duration) error { return &retryError{cause, wait} }

type retryError struct {
	cause error
	wait  time.Duration
}

func (e *retryError) Error() string {
	if e.cause == nil {
		return fmt.Sprintf("retry after %v", e.wait)
	}
	return e.cause.Error()
}

func (e *retryError) Unwrap() error { return e.cause }

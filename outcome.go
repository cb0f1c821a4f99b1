package dueq

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"
	"unicode/utf8"
)

// An outcome is how a delivery ends.
type outcome struct {
	kind    outcomeKind
	cause   string
	wait    time.Duration
	hasWait bool // for a failure: wait replaces the Backoff
}

type outcomeKind uint8

const (
	ack outcomeKind = iota
	failure
	crash
	requeue
	reject
	unstarted // taken, but no handler saw it
)

var (
	crashOutcome   = outcome{kind: crash, cause: "the process ended while it was in flight"}
	timeoutOutcome = outcome{kind: failure, cause: "the ack deadline passed"}
)

// maxCauseLength bounds Death.Cause.
const maxCauseLength = 1024

// outcomeOf runs the error's own methods, so it must be called without the lock.
func outcomeOf(kind outcomeKind, cause error) outcome {
	o := outcome{kind: kind}
	if cause == nil {
		return o
	}
	o.cause = fmt.Sprint(cause) // survives a nil pointer in the interface
	if end := maxCauseLength; len(o.cause) > end {
		for end > maxCauseLength-utf8.UTFMax && !utf8.RuneStart(o.cause[end]) {
			end--
		}
		o.cause = o.cause[:end]
	}
	if retry, ok := errors.AsType[*retryError](cause); ok {
		o.wait, o.hasWait = retry.wait, true
	}
	return o
}

// A policy is what a queue's config means for its deliveries.
type policy struct {
	*QueueConfig
	dead bool // it is a dead queue's
}

// attemptsLeft returns how many more failures make a dead letter of a message.
func (p policy) attemptsLeft(failures uint32) int64 {
	if p.MaxAttempts == Unlimited || p.MaxAttempts == 0 && p.dead {
		return never
	}
	return int64(cmp.Or(p.MaxAttempts, defaultMaxAttempts)) - int64(failures)
}

func (p policy) ackTimeout() time.Duration {
	if p.AckTimeout == Unlimited {
		return forever
	}
	return cmp.Or(p.AckTimeout, defaultAckTimeout)
}

// A fate is what becomes of a message after a delivery: it waits again, dies, or is gone.
type fate struct {
	waits   bool
	reason  reasonCode
	cause   string
	counted event // if it does not die
}

// decide returns the fate of a message in flight, and makes e what it is afterwards.
func (p policy) decide(e *entry, o outcome, now int64) (fate, error) {
	f := fate{waits: true}
	switch o.kind {
	case ack:
		return fate{counted: eventAcked}, nil
	case reject:
		return fate{reason: reasonRejected, cause: o.cause}, nil
	case requeue:
		if _, err := later(now, o.wait, "a requeue"); err != nil {
			return f, err
		}
		e.flags |= redelivered
	case failure, crash:
		e.failures = min(e.failures, math.MaxInt32-2) + 1
		e.flags = e.flags&^crashed | redelivered
		if o.kind == crash {
			e.flags |= crashed
			o.hasWait = e.failures == 1 // most crashes are nobody's fault
		}
		if !o.hasWait {
			o.wait = p.Backoff.wait(int(e.failures))
		}
		f.counted = eventRetried
	case unstarted:
	}
	switch {
	case e.is(superseded):
		return fate{counted: eventCancelled}, nil
	case f.counted == eventRetried && p.attemptsLeft(e.failures) <= 0:
		return fate{reason: reasonDeliveryLimit, cause: o.cause}, nil
	case e.hasExpired(now):
		return fate{reason: reasonExpired}, nil
	}
	if e.flags &^= inFlight; o.wait > 0 { // or else it keeps its place
		e.due, e.turn, e.era = laterOrLatest(now, o.wait), 0, 0
	}
	return f, nil
}

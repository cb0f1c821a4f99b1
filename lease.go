package dueq

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"
	"unicode/utf8"
)

// A lease is one delivery of a message, from the take to the settling. Leases
// are not stored: a message that the log leaves in flight was held at a crash.
type lease struct {
	queue  *Queue
	entry  entry // as it was taken
	shared *sharedRead

	// Guarded by the store's lock.
	open              bool
	takenAt, deadline time.Duration // elapsed
	orphan            bool          // its consumer went with a crash
	isolated          bool          // a crash left the message on its last attempt

	handler handlerLink
}

type leaseTable struct {
	leases    map[ID]*lease // the open ones
	deadlines timeline

	// A crash does not say which message caused it. So that the others do not die
	// with that one, a message that a crash left on its last attempt runs beside
	// no other that was in a crash.
	suspects  int  // leases of messages whose latest failure was a crash
	isolating bool // one of them is isolated
	heldBack  []*Queue
}

// toggle opens a closed lease or closes an open one.
func (s *Store) toggle(l *lease) {
	id := l.entry.id
	taken := mark{int64(l.takenAt), uint64(id)}
	if l.open = !l.open; l.open {
		s.leases[id] = l
		s.deadlines.insert(l.deadlineMark())
		l.queue.taken.insert(taken)
	} else {
		delete(s.leases, id)
		s.deadlines.remove(l.deadlineMark())
		l.queue.taken.remove(taken)
	}
	if !l.entry.is(crashed) || l.orphan {
		return
	}
	if s.isolating = l.open && l.isolated; l.open {
		s.suspects++
		return
	}
	s.suspects--
	for _, q := range s.heldBack {
		q.wake()
	}
	s.heldBack = nil
}

func (l *lease) deadlineMark() mark { return mark{int64(l.deadline), uint64(l.entry.id)} }

func (tx *txn) toggleLease(l *lease) {
	tx.toggle(l)
	tx.open.undos = append(tx.open.undos, undo{lease: l})
}

// errNotYet means that a message is due, but a commit or some expiries must come first.
var errNotYet = errors.New("not yet")

// take leases the queue's next message. If it returns ErrEmpty or errNotYet,
// the queue is woken when that may have changed. Neither undoes the transaction.
func (tx *txn) take(q *Queue) (*lease, error) {
	if tx.stopped {
		return nil, ErrClosed
	}
	if err := q.gone(); err != nil {
		q.wake() // for the next who waits
		return nil, err
	}
	if q.pausedUntil > tx.now {
		tx.alarmBy(q.bin, q.pausedUntil)
		return nil, ErrEmpty
	}
	for range stepSize {
		if q.bin.ready == 0 {
			return nil, ErrEmpty
		}
		head, _ := q.bin.head()
		e, _ := tx.message(head.id())
		if !tx.hasExpired(&e) {
			return tx.lease(q, &e)
		}
		if err := tx.try(func() error { return tx.expire(e.id) }); err != nil {
			return nil, err
		}
	}
	q.wake()
	return nil, errNotYet
}

func (tx *txn) lease(q *Queue, e *entry) (*lease, error) {
	if e.writtenAt() >= tx.visible {
		tx.wakeWhenVisible(q)
		return nil, errNotYet
	}
	isolated := e.is(crashed) && q.attemptsLeft(e.failures) <= 1
	if e.is(crashed) && (tx.isolating || isolated && tx.suspects > 0) {
		if !slices.Contains(tx.heldBack, q) {
			tx.heldBack = append(tx.heldBack, q)
		}
		return nil, ErrEmpty
	}
	if q.config.MaxAttempts == 1 {
		tx.needs = max(tx.needs, confirmed) // or a power cut could make it run twice
	}
	l := &lease{queue: q, takenAt: tx.elapsed, deadline: forever, isolated: isolated}
	if q.config.AckTimeout != Unlimited {
		l.deadline = saturatingAdd(tx.elapsed, cmp.Or(q.config.AckTimeout, defaultAckTimeout))
	}
	l.entry = *tx.record(&record{kind: recordTake, entry: entry{id: e.id}})
	tx.toggleLease(l)
	q.lateness.observe(time.Duration(tx.now - e.due))
	if q.bin.ready > 0 {
		q.wake() // for the next who waits
	}
	return l, nil
}

func (tx *txn) hasExpired(e *entry) bool { return e.expires != 0 && e.expires <= tx.now }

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

var crashOutcome = outcome{kind: crash, cause: "the process ended while it was in flight"}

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

// holds returns ErrStale unless the lease can still be settled.
func (tx *txn) holds(l *lease) error {
	if !l.open || l.deadline <= tx.elapsed {
		return errorf(ErrStale, "message %d was settled, cancelled or kept past its ack deadline", l.entry.id)
	}
	return nil
}

// finish ends an open lease.
func (tx *txn) finish(l *lease, o outcome) error {
	tx.toggleLease(l)
	e, q := tx.message(l.entry.id)
	e.era = l.entry.era
	switch o.kind {
	case ack:
		tx.ack(q, &e)
		return nil
	case reject:
		return tx.kill(q, e, reasonRejected, o.cause)
	case unstarted:
		return tx.giveBack(q, e, 0, eventNone)
	case requeue:
		if _, err := later(tx.now, o.wait, "a requeue"); err != nil {
			return err
		}
		e.flags |= redelivered
		return tx.giveBack(q, e, o.wait, eventNone)
	default:
		return tx.failAttempt(q, e, o)
	}
}

func (tx *txn) ack(q *Queue, e *entry) {
	if q.config.DedupWindow == 0 || e.key.isZero() {
		tx.drop(e.id, eventAcked)
		return
	}
	tx.put(&entry{
		id:   e.id,
		core: core{due: e.due, bin: e.bin, flags: remembered},
		rare: rare{key: e.key, expires: laterOrLatest(tx.now, q.config.DedupWindow)},
	}, eventAcked)
}

func (tx *txn) failAttempt(q *Queue, e entry, o outcome) error {
	e.failures = min(e.failures, math.MaxInt32-2) + 1
	e.flags = e.flags&^crashed | redelivered
	if q.attemptsLeft(e.failures) <= 0 && !e.is(superseded) {
		return tx.kill(q, e, reasonDeliveryLimit, o.cause)
	}
	if o.kind == crash {
		e.flags |= crashed
		o.hasWait = e.failures == 1 // most crashes are nobody's fault
	}
	if !o.hasWait {
		o.wait = q.config.Backoff.wait(int(e.failures))
	}
	return tx.giveBack(q, e, o.wait, eventRetried)
}

// giveBack makes a message wait again, in its old place if there is no wait. No limit applies.
func (tx *txn) giveBack(q *Queue, e entry, wait time.Duration, counted event) error {
	if e.is(superseded) {
		tx.drop(e.id, eventCancelled)
		return nil
	}
	if tx.hasExpired(&e) {
		return tx.kill(q, e, reasonExpired, "")
	}
	if err := tx.needRoom(); err != nil {
		return err
	}
	if e.flags &^= inFlight; wait > 0 {
		e.due, e.turn, e.era = laterOrLatest(tx.now, wait), 0, 0
	}
	tx.put(&e, counted)
	return nil
}

var errAckDeadline = errors.New("dueq: the ack deadline passed")

func (tx *txn) timeOut(l *lease) error {
	if l.orphan {
		return tx.finish(l, crashOutcome)
	}
	tx.onceWritten(func() {
		tx.logLater(slog.LevelWarn, "dueq: a consumer kept a message past its ack deadline", l.logAttrs()...)
		l.interrupt(errAckDeadline)
	})
	return tx.finish(l, outcome{kind: failure, cause: "the ack deadline passed"})
}

func (l *lease) logAttrs() []slog.Attr {
	return []slog.Attr{slog.String("queue", l.queue.name), slog.Uint64("id", uint64(l.entry.id))}
}

// release ends a lease that a shutdown cuts off. A handler that has just
// returned gets its way; other work costs no attempt.
func (tx *txn) release(l *lease) error {
	if tx.holds(l) != nil {
		return nil
	}
	return tx.finish(l, l.handler.result())
}

func (tx *txn) releaseLeases() error {
	for _, m := range slices.Collect(tx.deadlines.ascend(firstMark)) {
		l, finish := tx.leases[m.id()], tx.release
		if tx.holds(l) != nil {
			finish = tx.timeOut
		}
		if err := finish(l); err != nil {
			return err
		}
		l.handler.end(ErrClosed)
	}
	return nil
}

package dueq

import (
	"cmp"
	"errors"
	"slices"
	"time"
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

	handlerLink
}

func newLease(q *Queue, id ID) *lease {
	return &lease{queue: q, handlerLink: handlerLink{from: &q.queueIdentity, id: id}}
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
	if tx.stopping.reached() {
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
		if err := tx.try(func() error { return tx.expire(e.id) }); errors.Is(err, errTight) && len(q.bin.earlier) == 0 {
			return tx.takePastExpired(q)
		} else if err != nil {
			return nil, err
		}
	}
	q.wake()
	return nil, errNotYet
}

// takePastExpired keeps a queue draining while there is no room to bury its head.
func (tx *txn) takePastExpired(q *Queue) (*lease, error) {
	for range stepSize {
		m, ok := q.bin.timeline.ceiling(q.bin.expiredUpTo)
		if !ok || m.at > tx.now {
			return nil, ErrEmpty
		}
		if e, _ := tx.message(m.id()); !tx.hasExpired(&e) {
			return tx.lease(q, &e)
		}
		q.bin.expiredUpTo = m.next()
	}
	q.wake()
	return nil, errNotYet
}

func (tx *txn) lease(q *Queue, e *entry) (*lease, error) {
	if e.writtenAt() >= tx.visible {
		tx.wakeWhenVisible(q)
		return nil, errNotYet
	}
	isolated := e.is(crashed) && q.policy().attemptsLeft(e.failures) <= 1
	if e.is(crashed) && (tx.isolating || isolated && tx.suspects > 0) {
		if !slices.Contains(tx.heldBack, q) {
			tx.heldBack = append(tx.heldBack, q)
		}
		return nil, ErrEmpty
	}
	if q.config.MaxAttempts == 1 {
		tx.needs = max(tx.needs, confirmed) // or a power cut could make it run twice
	}
	l := newLease(q, e.id)
	l.takenAt, l.deadline, l.isolated = tx.elapsed, saturatingAdd(tx.elapsed, q.policy().ackTimeout()), isolated
	l.entry = *tx.record(&record{kind: recordTake, entry: entry{id: e.id}})
	tx.toggleLease(l)
	q.lateness.observe(time.Duration(tx.now - e.due))
	if q.bin.ready > 0 {
		q.wake() // for the next who waits
	}
	return l, nil
}

func (tx *txn) hasExpired(e *entry) bool { return e.hasExpired(tx.now) }

func (tx *txn) holds(l *lease) bool { return l.open && l.deadline > tx.elapsed }

// finish ends an open lease.
func (tx *txn) finish(l *lease, o outcome) error {
	tx.toggleLease(l)
	e, q := tx.message(l.id)
	e.era = l.entry.era
	f, err := q.policy().decide(&e, o, tx.now)
	switch {
	case err != nil:
	case f.reason != alive:
		err = tx.kill(q, e, f.reason, f.cause)
	case f.waits: // whatever the queue's limits
		tx.put(&e, f.counted)
		err = tx.checkRoom()
	case q.config.DedupWindow == 0 || e.key.isZero():
		tx.drop(e.id, f.counted)
	default:
		tx.put(&entry{
			id:   e.id,
			core: core{due: e.due, bin: e.bin, flags: remembered},
			rare: rare{key: e.key, expires: laterOrLatest(tx.now, q.config.DedupWindow)},
		}, f.counted)
	}
	return err
}

func (tx *txn) timeOut(l *lease) error {
	if l.orphan {
		return tx.finish(l, crashOutcome)
	}
	tx.onceWritten(l.missedDeadline)
	return tx.finish(l, timeoutOutcome)
}

// release ends a lease with its handler's result, or at no cost if there is none yet.
func (tx *txn) release(l *lease) error {
	if !tx.holds(l) {
		return nil
	}
	o, _ := l.result()
	return tx.finish(l, o)
}

func (tx *txn) releaseLeases() error {
	for _, m := range slices.Collect(tx.deadlines.ascend(firstMark)) {
		l, finish := tx.leases[m.id()], tx.release
		if !tx.holds(l) {
			finish = tx.timeOut
		}
		if err := finish(l); err != nil {
			return err
		}
		l.end(ErrClosed)
	}
	return nil
}

func (l *lease) load(d *Delivery) error {
	s, shared := l.queue.store, l.shared
	d.claim, l.shared = l, nil // so that keeping d does not keep its neighbours
	err := s.read(d, l.queue, l.entry, true, shared)
	if err == nil || errors.Is(err, ErrClosed) {
		return err
	}
	if damage, ok := errors.AsType[*CorruptError](err); ok {
		return cmp.Or(s.quarantine(l, damage), ErrStale)
	}
	if errors.Is(err, ErrNotFound) {
		return ErrStale
	}
	// Counting an attempt lets the queue go on past a sector that stays unreadable.
	return errors.Join(err, l.settle(outcomeOf(failure, err)))
}

func (l *lease) handled() {} // the consumer stores many results in one commit

func (l *lease) settle(o outcome) error {
	var left time.Duration
	err := l.whileHeld(confirmed, func(tx *txn) error {
		left = l.deadline - tx.elapsed
		return tx.finish(l, o)
	})
	if err == nil {
		l.keepDeadline(left)
	}
	return err
}

func (l *lease) extend(by time.Duration) error {
	return l.whileHeld(allWritten, func(tx *txn) error {
		if _, err := later(tx.now, by, "an extension"); err != nil {
			return err
		}
		tx.deadlines.remove(l.deadlineMark())
		l.deadline = saturatingAdd(tx.elapsed, by)
		tx.deadlines.insert(l.deadlineMark())
		return nil
	})
}

func (l *lease) whileHeld(needs durability, op operation) error {
	l.queue.store.easeTightness()
	return l.queue.store.transact(needs, func(tx *txn) error {
		if !tx.holds(l) {
			return l.errStale()
		}
		return op(tx)
	})
}

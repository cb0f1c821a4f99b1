package dueq

import (
	"context"
	"slices"
	"time"
)

// Cancelled says what Cancel removed.
type Cancelled struct {
	ID ID
	// InFlight means that a consumer already had the message, and may have acted on it.
	InFlight bool
}

// A finder picks one of a queue's messages, under the lock.
type finder func() (entry, error)

func (q *Queue) byID(id ID) finder { return func() (entry, error) { return q.find(id) } }

func (q *Queue) byKey(key string) finder {
	sum := digestOf(key)
	return func() (entry, error) { return q.findKey(key, sum) }
}

// Cancel removes a waiting or unacked message for good, with no dead letter, and
// ends its handler's context. If the queue has no such message, it returns [ErrNotFound].
func (q *Queue) Cancel(ctx context.Context, id ID) (Cancelled, error) {
	return q.cancel(ctx, q.byID(id))
}

// CancelKey is Cancel for the message that holds a Key.
func (q *Queue) CancelKey(ctx context.Context, key string) (Cancelled, error) {
	return q.cancel(ctx, q.byKey(key))
}

func (q *Queue) cancel(ctx context.Context, find finder) (Cancelled, error) {
	var e entry
	err := q.update(ctx, func(tx *txn) (err error) {
		if e, err = find(); err == nil {
			tx.cancel(e.id)
		}
		return err
	})
	if err != nil {
		return Cancelled{}, err
	}
	return Cancelled{e.id, e.is(inFlight)}, nil
}

func (tx *txn) cancel(id ID) {
	if l := tx.leases[id]; l != nil {
		tx.toggleLease(l)
		tx.onceWritten(func() { l.interrupt(errCancelled) })
	}
	tx.drop(id, eventCancelled)
}

// Reschedule gives a waiting message a new due time, from which its TTL starts
// anew. A time in the past means now. If the queue has no such message waiting,
// it returns [ErrNotFound].
func (q *Queue) Reschedule(ctx context.Context, id ID, at time.Time) error {
	return q.reschedule(ctx, q.byID(id), at)
}

// RescheduleKey is Reschedule for the message that holds a Key.
func (q *Queue) RescheduleKey(ctx context.Context, key string, at time.Time) error {
	return q.reschedule(ctx, q.byKey(key), at)
}

func (q *Queue) reschedule(ctx context.Context, find finder, at time.Time) error {
	due, err := storable(at)
	if err != nil {
		return err
	}
	return q.update(ctx, func(tx *txn) error {
		e, err := find()
		if err != nil {
			return err
		}
		if !e.waiting() || tx.hasExpired(&e) {
			return errNotWaiting(e.id, q.name)
		}
		if e.due, e.turn, e.era = due, 0, tx.era; due <= tx.now {
			e.due, e.turn = tx.now, tx.nextTurn(q)
		}
		if e.expires != 0 {
			env, err := tx.envelopeOf(&e)
			if err != nil {
				return err
			}
			if e.expires, err = env.expiry(e.due); err != nil {
				return err
			}
		}
		tx.put(&e, eventNone)
		return tx.checkRoom()
	})
}

func errNotWaiting(id ID, queue string) error {
	return errorf(ErrNotFound, "message %d is not waiting in queue %q: a consumer has it, or it has expired", id, queue)
}

// Purge removes every waiting message, ready or delayed, and frees their keys
// and those of the dedup window. It makes no dead letters and spares unacked
// messages. It is atomic and quick at any size, and returns how many it removed.
func (q *Queue) Purge(ctx context.Context) (int, error) {
	var purged int
	err := q.update(ctx, func(tx *txn) error {
		old := q.bin
		purged = old.waiting
		tx.change(q, func(s *queueSettings) { s.binNumber = tx.topBin + 1 })
		tx.count(q, eventCancelled, purged)
		for _, m := range slices.Collect(old.unacked.ascend(firstMark)) {
			e, _ := tx.message(m.id())
			e.bin = q.binNumber
			tx.put(&e, eventNone)
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	return purged, nil
}

// sweep takes one step in dropping the messages of purged and deleted queues.
func (tx *txn) sweep() {
	budget := stepSize
	for b := range tx.abandoned {
		for ; budget > 0; budget-- {
			m, ok := b.head()
			if !ok {
				m, ok = b.keys.first()
			}
			if !ok {
				m, ok = b.unacked.first()
			}
			if !ok {
				delete(tx.abandoned, b)
				tx.open.undos = append(tx.open.undos, undo{restore: func() { tx.assign(b, nil) }})
				tx.onceWritten(func() { tx.forget(b) })
				break
			}
			tx.drop(m.id(), eventNone)
		}
	}
}

// Pause stops deliveries until Resume, also across a restart. Messages still
// arrive, fall due and expire, and those in flight can be settled.
func (q *Queue) Pause(ctx context.Context) error {
	return q.pause(ctx, func(int64) (int64, error) { return never, nil })
}

// PauseFor is Pause that ends by itself. It replaces any earlier pause.
func (q *Queue) PauseFor(ctx context.Context, d time.Duration) error {
	if err := checkPeriod("a pause", d); err != nil {
		return err
	}
	return q.pause(ctx, func(now int64) (int64, error) { return later(now, d, "a pause") })
}

// Resume ends a pause, if there is one.
func (q *Queue) Resume(ctx context.Context) error {
	return q.pause(ctx, func(int64) (int64, error) { return 0, nil })
}

func (q *Queue) pause(ctx context.Context, end func(now int64) (int64, error)) error {
	return q.update(ctx, func(tx *txn) error {
		until, err := end(tx.now)
		if err == nil && until != q.pausedUntil {
			tx.change(q, func(s *queueSettings) { s.pausedUntil = until })
		}
		return err
	})
}

package dueq

import (
	"context"
	"errors"
	"time"
)

// A Delivery is a message in a consumer's hands. It is settled once, by Ack,
// Nack, Requeue or Reject. Settling it again, after its ack deadline or after
// the message was cancelled returns [ErrStale] and changes nothing.
//
// Settling ignores the context, so that a cancelled handler can still report
// what it did. The caller may keep and change all of a Delivery's data.
type Delivery struct {
	// Message is as it was sent, except that DeliverAt is when this delivery
	// fell due, and Delay, DelayLevel and Replace are zero.
	Message
	ID    ID
	Queue string
	// Exchange is the one that the message came through, if any.
	Exchange   string
	EnqueuedAt time.Time
	// Attempt is 1 plus the failed attempts in this queue.
	Attempt int
	// Redelivered says that this queue has handed the message out before.
	Redelivered bool
	// Deaths has an entry for each queue and reason of death, newest first.
	Deaths []Death

	lease        *lease
	firstDeath   int    // its distance from the end of Deaths
	lastExchange string // that the message had come through at its latest death
}

// Receive waits until a message is due and returns it. The caller must settle it.
func (q *Queue) Receive(ctx context.Context) (*Delivery, error) {
	return q.receive(ctx, true)
}

// TryReceive is Receive that returns [ErrEmpty] instead of waiting.
func (q *Queue) TryReceive(ctx context.Context) (*Delivery, error) {
	return q.receive(ctx, false)
}

func (q *Queue) receive(ctx context.Context, block bool) (*Delivery, error) {
	s, watching := q.store, false
	defer func() {
		if watching {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.watchers--
		}
	}()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for needs := ownWritten; ; {
		var l *lease
		var none error
		err := s.transact(needs, func(tx *txn) error {
			if l, none = tx.take(q); l == nil && block && !watching {
				watching = true
				tx.watchers++
			}
			return nil
		})
		needs = ownWritten
		switch {
		case err != nil:
			q.wake() // in case this call used up the token
		case l != nil:
			d := new(Delivery)
			if err = s.deliver(l, d); err == nil {
				return d, nil
			} else if errors.Is(err, ErrStale) {
				continue
			}
		case errors.Is(none, errNotYet) && !block:
			needs = confirmed
		case block && (errors.Is(none, errNotYet) || errors.Is(none, ErrEmpty)):
			err = q.awaitSignal(ctx)
		default:
			err = none
		}
		if err != nil {
			return nil, err
		}
	}
}

func (q *Queue) awaitSignal(ctx context.Context) error {
	select {
	case <-q.signal:
	case <-q.store.stopping:
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

// deliver reads a leased message into d. If it cannot, it settles the lease,
// and returns ErrStale where the consumer should just go on to the next.
func (s *Store) deliver(l *lease, d *Delivery) error {
	d.lease = l
	err := s.read(d, l.queue, l.entry, true)
	if err == nil || errors.Is(err, ErrClosed) {
		return err
	}
	if damage, ok := errors.AsType[*CorruptError](err); ok {
		if err := s.quarantine(l, damage); err != nil {
			return err
		}
		return ErrStale
	}
	if errors.Is(err, ErrNotFound) {
		return ErrStale
	}
	// Counting an attempt lets the queue go on past a sector that stays unreadable.
	return errors.Join(err, l.settle(outcomeOf(failure, err)))
}

// Ack says that the message is dealt with, and removes it.
func (d *Delivery) Ack(context.Context) error { return d.lease.settle(outcome{kind: ack}) }

// Nack reports a failed attempt. The message waits by the queue's Backoff, or
// as [RetryAfter] in cause says, or becomes a dead letter if MaxAttempts have
// failed. With no wait it keeps its place. The cause may be nil.
func (d *Delivery) Nack(_ context.Context, cause error) error {
	return d.lease.settle(outcomeOf(failure, cause))
}

// Requeue puts the message back for a time, at no cost of an attempt. With
// no wait it keeps its place.
func (d *Delivery) Requeue(_ context.Context, after time.Duration) error {
	return d.lease.settle(outcome{kind: requeue, wait: after})
}

// Reject makes a dead letter of the message now. The cause may be nil.
func (d *Delivery) Reject(_ context.Context, cause error) error {
	return d.lease.settle(outcomeOf(reject, cause))
}

// Extend sets the ack deadline to now plus by, which must be positive.
func (d *Delivery) Extend(_ context.Context, by time.Duration) error {
	if by <= 0 {
		return errorf(ErrInvalid, "Extend by %v would end the delivery at once", by)
	}
	l := d.lease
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

// FirstDeath returns the entry of Deaths for the message's first death, if it has died.
func (d *Delivery) FirstDeath() (Death, bool) {
	if i := len(d.Deaths) - 1 - d.firstDeath; i >= 0 {
		return d.Deaths[i], true
	}
	return Death{}, false
}

func (l *lease) settle(o outcome) error {
	return l.whileHeld(confirmed, func(tx *txn) error { return tx.finish(l, o) })
}

func (l *lease) whileHeld(needs durability, op operation) error {
	if l == nil {
		return errorf(ErrStale, "it did not come from Receive or Consume")
	}
	l.queue.store.easeTightness()
	return l.queue.store.transact(needs, func(tx *txn) error {
		if err := tx.holds(l); err != nil {
			return err
		}
		return op(tx)
	})
}

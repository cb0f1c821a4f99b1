package dueq

import (
	"context"
	"errors"
	"time"

	"github.com/dueq/dueq/internal/driver"
)

func idSlot(id ID) driver.Slot       { return driver.Slot{ID: uint64(id)} }
func keySlot(key string) driver.Slot { return driver.Slot{Key: driver.Key(digestOf(key))} }

// stateOf asks how far deliveries have got, unless the record cannot have been delivered.
func (q *RemoteQueue) stateOf(ctx context.Context, p *parcel) (State, error) {
	if p.delayed {
		return Delayed, nil
	}
	counts, err := q.records.Counts(ctx)
	return p.state(counts), err
}

func (p *parcel) state(counts driver.Counts) State {
	switch {
	case p.delayed:
		return Delayed
	case p.seq <= counts.HandedOut:
		return Unacked
	}
	return Ready
}

// remove deletes every version of a message, and reports whether there was one. It looks
// again after each, since falling due or a retry may have made another meanwhile.
func (q *RemoteQueue) remove(ctx context.Context, p *parcel) (removed bool, err error) {
	for err == nil {
		if err = q.records.Delete(ctx, p.seq); err == nil || errors.Is(err, driver.ErrAbsent) {
			removed = removed || err == nil
			p, err = q.latestIn(ctx, idSlot(p.id))
		}
	}
	if errors.Is(err, ErrNotFound) {
		err = nil
	}
	return removed, err
}

// Cancel is [Queue.Cancel].
func (q *RemoteQueue) Cancel(ctx context.Context, id ID) (Cancelled, error) {
	return q.cancel(ctx, idSlot(id))
}

// CancelKey is [Queue.CancelKey].
func (q *RemoteQueue) CancelKey(ctx context.Context, key string) (Cancelled, error) {
	return q.cancel(ctx, keySlot(key))
}

// find begins a call that is about one message.
func (q *RemoteQueue) find(ctx context.Context, slot driver.Slot) (context.Context, *parcel, State, error) {
	ctx, err := q.store.begin(ctx)
	if err != nil {
		return nil, nil, "", err
	}
	p, err := q.latestIn(ctx, slot)
	if err != nil {
		return nil, nil, "", err
	}
	state, err := q.stateOf(ctx, p)
	return ctx, p, state, err
}

func (q *RemoteQueue) cancel(ctx context.Context, slot driver.Slot) (Cancelled, error) {
	for {
		calm, p, state, err := q.find(ctx, slot)
		if err != nil {
			return Cancelled{}, err
		}
		if removed, err := q.remove(calm, p); err != nil {
			return Cancelled{}, err
		} else if !removed {
			continue // a consumer has just settled it
		}
		q.broadcast(p.id, removedByCancel)
		// A consumer may have taken it between the look and the removal.
		if later, err := q.stateOf(calm, p); err == nil && state == Ready {
			state = later
		}
		return Cancelled{p.id, state == Unacked}, nil
	}
}

// Reschedule is [Queue.Reschedule].
func (q *RemoteQueue) Reschedule(ctx context.Context, id ID, at time.Time) error {
	return q.reschedule(ctx, idSlot(id), at)
}

// RescheduleKey is [Queue.RescheduleKey].
func (q *RemoteQueue) RescheduleKey(ctx context.Context, key string, at time.Time) error {
	return q.reschedule(ctx, keySlot(key), at)
}

func (q *RemoteQueue) reschedule(ctx context.Context, slot driver.Slot, at time.Time) error {
	due, err := storable(at)
	if err != nil {
		return err
	}
	for {
		calm, p, state, err := q.find(ctx, slot)
		if err != nil {
			return err
		}
		if state == Unacked || p.hasExpired(q.store.now()) {
			return errNotWaiting(p.id, q.name)
		}
		p.due = max(due, q.store.now())
		if p.expires, err = p.envelope.expiry(p.due); err == nil {
			err = q.watchExpiry(calm, p)
		}
		if err != nil {
			return err
		}
		if seq, err := q.records.Swap(calm, q.wrap(p), idSlot(p.id), p.seq); err == nil {
			q.broadcast(p.id, removedByMove)
			q.rewatchExpiry(calm, p)
			return q.records.Trim(calm, idSlot(p.id), seq)
		} else if !errors.Is(err, driver.ErrConflict) {
			return err
		}
		time.Sleep(conflictPause)
	}
}

// Redrive is [Queue.Redrive].
func (q *RemoteQueue) Redrive(ctx context.Context, id ID) error {
	ctx, letter, _, err := q.find(ctx, idSlot(id))
	if err == nil {
		err = letter.envelope.checkRedrive(&letter.entry)
	}
	if err != nil {
		return err
	}
	home, err := q.store.Lookup(letter.envelope.deaths[0].Queue)
	if err != nil {
		return err
	}
	p := *letter
	p.entry = p.envelope.arrive(id, alive, home.config.Load().TTL, q.store.now())
	p.key, p.envelope.route = digestOf(p.envelope.key), p.envelope.lastRoute
	if err := home.watchExpiry(ctx, &p); err != nil {
		return err
	}
	// If the message itself is there, that version may be about to be removed.
	if holder, err := home.occupy(ctx, &p, func(holder *parcel) bool { return holder.id == id }); err != nil {
		return err
	} else if holder != nil {
		return errKeyTaken(holder.id, home.name, p.envelope.key)
	}
	q.broadcast(id, removedByMove)
	// This version only: the message may have died again already.
	if err := q.records.Delete(ctx, letter.seq); !errors.Is(err, driver.ErrAbsent) {
		return err
	}
	return nil
}

// expire makes a dead letter of p, if it is waiting and its TTL has run out.
func (q *RemoteQueue) expire(ctx context.Context, p *parcel) (expired bool, err error) {
	if !p.hasExpired(q.store.now()) {
		return false, nil
	}
	if state, err := q.stateOf(ctx, p); err != nil || state == Unacked { // settling will see to it
		return false, err
	}
	return true, q.kill(ctx, p, reasonExpired, "")
}

// kill writes the dead letter, and then removes the message.
func (q *RemoteQueue) kill(ctx context.Context, p *parcel, reason reasonCode, cause string) error {
	c := corpse{entry: p.entry, envelope: p.envelope, reason: reason, cause: cause}
	c.recordDeath(q.name, q.store.now())
	notice := c.notice()
	if reason == reasonCorrupt || !q.isDead() && q.config.Load().DeadLetter != Discard {
		letter := parcel{envelope: c.envelope, body: p.body}
		letter.entry = letter.envelope.arrive(p.id, reason, q.dead.config.Load().TTL, q.store.now())
		if err := q.dead.watchExpiry(ctx, &letter); err != nil {
			return err
		}
		// It replaces any letter that a fault has left from an earlier try.
		if _, err := q.dead.occupy(ctx, &letter, func(*parcel) bool { return true }); err != nil {
			return err
		}
		notice.KeptIn = []string{q.dead.name}
	}
	switch err := q.records.Delete(ctx, p.seq); {
	case errors.Is(err, driver.ErrAbsent): // another replica did the same, and tells
	case err != nil:
		return err
	case q.store.opts.OnDeadLetter != nil:
		q.life.notify(q.store.opts.OnDeadLetter, notice)
	}
	return nil
}

package dueq

import (
	"cmp"
	"context"
	"errors"
	"slices"
)

// Redrive sends a dead letter that q holds, waiting or unacked, back to the
// queue that it last died in. It is due now, with fresh attempts, its history,
// and the routing key and Key that it had there.
//
// Redrive evicts nothing: it returns [ErrQueueFull], or [ErrKeyTaken] if another
// message has the Key by now. A message that is no dead letter is [ErrNotFound],
// and one that lost a part to damage is [ErrCorrupt].
func (q *Queue) Redrive(ctx context.Context, id ID) error {
	return q.update(ctx, func(tx *txn) error { return tx.redrive(q, id) })
}

// redrive changes nothing if it fails with one of refusalKinds.
func (tx *txn) redrive(q *Queue, id ID) error {
	letter, err := q.find(id)
	if err != nil {
		return err
	}
	env, err := tx.envelopeOf(&letter)
	if err = cmp.Or(err, env.checkRedrive(&letter)); err != nil {
		return err
	}
	home, err := tx.queue(env.deaths[0].Queue)
	if err != nil {
		return err
	}
	if size := int64(letter.bodySize); !home.fits(1, size) && (home != q || !letter.waiting()) {
		return cmp.Or(home.neverFits(size), home.errFull())
	}
	key := digestOf(env.key)
	if holder, taken := home.holder(key); taken && !holder.is(remembered) {
		return errKeyTaken(holder.id, home.name, env.key)
	} else if taken {
		tx.drop(holder.id, eventNone)
	}
	if l := tx.leases[id]; l != nil {
		tx.toggleLease(l)
		tx.onceWritten(func() { l.keepDeadline(l.deadline - tx.elapsed) })
	}
	e := tx.arrival(home, &letter, &env, alive)
	e.key, env.route = key, env.lastRoute
	tx.move(home, &e, &env, nil, eventRedriven)
	return tx.checkRoom()
}

func (env *envelope) checkRedrive(e *entry) error {
	switch {
	case e.letter == alive:
		return errorf(ErrNotFound, "message %d is not a dead letter", e.id)
	case env.partial || len(env.deaths) == 0:
		return errorf(ErrCorrupt, "message %d lost a part to damage, and cannot go back as if whole", e.id)
	}
	return nil
}

func errKeyTaken(holder ID, queue, key string) error {
	return errorf(ErrKeyTaken, "message %d in queue %q has the key %.100q", holder, queue, key)
}

// A RedriveFilter picks dead letters. The zero value picks all.
type RedriveFilter struct {
	// Reason picks those that last died for this reason.
	Reason Reason
	// Match picks those for which it returns true.
	Match func(*StoredMessage) bool
}

// RedriveAll redrives the dead letters that q holds now and the filter picks,
// and returns how many went. Each goes atomically, and other work goes on between.
//
// One that cannot go stays, and the rest still do; the error then matches the
// first cause of each kind.
func (q *Queue) RedriveAll(ctx context.Context, filter *RedriveFilter) (int, error) {
	f := cmp.Or(filter, &RedriveFilter{})
	var ids []ID // all picked first, or one that dies again could be met again
	var stayed refusals
	for m, err := range q.list(ctx, ListOptions{Reason: f.Reason, OmitBodies: f.Match == nil}, true) {
		if err != nil && !stayed.add(err) {
			return 0, err
		}
		if err == nil && (f.Match == nil || f.Match(m)) {
			ids = append(ids, m.ID)
		}
	}
	redriven := 0
	for step := range slices.Chunk(ids, stepSize) {
		var went int
		var refused refusals
		err := q.update(ctx, func(tx *txn) error {
			went, refused = 0, stayed
			for _, id := range step {
				if _, err := q.find(id); err != nil {
					continue // somebody else has dealt with it
				}
				if err := tx.redrive(q, id); err == nil {
					went++
				} else if !refused.add(err) {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return redriven, err
		}
		redriven, stayed = redriven+went, refused
	}
	return redriven, stayed.err()
}

// refusals sums up why single dead letters could not be redriven.
type refusals struct {
	count int
	first [len(refusalKinds)]error
}

var refusalKinds = [...]error{ErrQueueFull, ErrKeyTaken, ErrTooLarge, ErrNotFound, ErrCorrupt}

// add reports whether err concerns only one dead letter.
func (r *refusals) add(err error) bool {
	i := slices.IndexFunc(refusalKinds[:], func(kind error) bool { return errors.Is(err, kind) })
	if i >= 0 {
		r.first[i] = cmp.Or(r.first[i], err)
		r.count++
	}
	return i >= 0
}

func (r *refusals) err() error {
	if r.count == 0 {
		return nil
	}
	return errorf(errors.Join(r.first[:]...), "dead letters that stay: %d", r.count)
}

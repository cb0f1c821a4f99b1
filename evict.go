package dueq

import "slices"

// An overflow is a queue that takes messages, and may have to evict others.
type overflow struct {
	*Queue
	// It was over its limit before. That excess has no bound, as the limit may have been lowered.
	inherited bool
}

// beforeArrival returns what trim needs once q has taken messages.
func (q *Queue) beforeArrival() overflow { return overflow{q, !q.fits(0, 0)} }

// trim evicts from the head of each queue until its limits hold. An eviction can
// overflow the queue that it is routed to; that waits its turn, or a loop of full
// queues would recurse once for each of their messages.
func (tx *txn) trim(queues ...overflow) error {
	nested := len(tx.trimming) > 0
	if tx.trimming = append(tx.trimming, queues...); nested {
		return nil
	}
	defer func() { tx.trimming = tx.trimming[:0] }()
	for next := 0; next != len(tx.trimming); next++ { // which grows meanwhile
		for q, evicted := tx.trimming[next], 0; !q.fits(0, 0) && !tx.isShedding(q.Queue); evicted++ {
			if q.inherited && evicted == stepSize {
				tx.startShedding(q.Queue)
			} else if err := tx.evictHead(q.Queue); err != nil {
				return err
			}
		}
	}
	return nil
}

func (tx *txn) evictHead(q *Queue) error {
	head, _ := q.bin.head()
	e, _ := tx.message(head.id())
	if tx.hasExpired(&e) {
		return tx.kill(q, e, reasonExpired, "")
	}
	return tx.kill(q, e, reasonMaxLen, "")
}

func (s *Store) isShedding(q *Queue) bool { return slices.Contains(s.shedding, q) }

// startShedding leaves the rest of a queue's excess to timed work, so that other queues do not stall.
func (tx *txn) startShedding(q *Queue) {
	tx.setShedding(append(slices.Clip(tx.shedding), q))
	tx.behind = true
}

func (tx *txn) setShedding(queues []*Queue) {
	s, was := tx.Store, tx.shedding
	tx.open.undos = append(tx.open.undos, undo{restore: func() { s.shedding = was }})
	tx.shedding = queues
}

// shed evicts one message of the first shedding queue, or finds that it is done.
func (tx *txn) shed() error {
	if q := tx.shedding[0]; !q.deleted && q.config.Overflow == DropHead && !q.fits(0, 0) {
		return tx.evictHead(q)
	}
	tx.setShedding(tx.shedding[1:])
	return nil
}

// awaitShedding helps until none of the queues is shedding. If that fails, the scheduler reports it and goes on.
func (s *Store) awaitShedding(queues []*Queue) {
	_ = s.transact(ownWritten, func(tx *txn) error {
		if slices.ContainsFunc(queues, tx.isShedding) {
			return errBehind
		}
		tx.needs = confirmed
		return nil
	})
}

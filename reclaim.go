package dueq

import (
	"cmp"
	"errors"
	"slices"
)

// A victim is a segment to delete, and the messages that have blocks in it.
type victim struct {
	segment
	live int64
	ids  []ID
}

// eachBlock calls visit with every block of the snapshot, and the index of its segment.
func (snap *snapshot) eachBlock(visit func(segment int, e *entry, size int)) {
	at := -1
	for e := range snap.messages {
		for _, sp := range e.blocks() {
			if at < 0 || !snap.segments[at].holds(sp) {
				at = findSegment(snap.segments, sp)
			}
			if at >= 0 {
				visit(at, e, sp.size)
			}
		}
	}
}

// liveBytes returns how much of each segment is in use, which is what emptying it would write.
func (snap *snapshot) liveBytes() []int64 {
	live := make([]int64, len(snap.segments))
	snap.eachBlock(func(i int, e *entry, size int) {
		record := e.recordSize()
		if e.envelopeAt == 0 { // its two blocks move as one
			record /= 2
		}
		live[i] += int64(size) + record
	})
	return live
}

// chooseVictims returns the segments with nothing live, and then the emptiest
// until excess bytes of garbage are covered.
func chooseVictims(snap *snapshot, excess int64) []victim {
	var victims []victim
	for i, live := range snap.liveBytes()[:len(snap.segments)-1] {
		if g := snap.segments[i]; live <= g.size*3/4 {
			victims = append(victims, victim{segment: g, live: live})
		}
	}
	slices.SortStableFunc(victims, func(a, b victim) int {
		return cmp.Compare(float64(a.live)/float64(a.size+1), float64(b.live)/float64(b.size+1))
	})
	inUse := map[uint64]*victim{}
	for i := range victims {
		v := &victims[i]
		if v.live > 0 && excess <= 0 {
			victims = victims[:i]
			break
		}
		if excess -= v.size - v.live; v.live > 0 {
			inUse[v.index] = v
		}
	}
	if len(inUse) == 0 {
		return victims
	}
	bySegment := make([]*victim, len(snap.segments))
	for i, g := range snap.segments {
		bySegment[i] = inUse[g.index]
	}
	snap.eachBlock(func(i int, e *entry, _ int) {
		if v := bySegment[i]; v != nil && (len(v.ids) == 0 || v.ids[len(v.ids)-1] != e.id) {
			v.ids = append(v.ids, e.id)
		}
	})
	return victims
}

// reclaim empties and deletes segments, and returns the garbage that went with them.
func (s *Store) reclaim(victims []victim) (freed int64, err error) {
	for _, v := range victims {
		if s.closing.reached() {
			return freed, ErrClosed
		}
		failure := s.evacuate(v)
		if errors.Is(failure, errTight) {
			continue
		}
		if failure == nil {
			failure = s.deleteSegment(v)
		}
		if failure == nil {
			freed += v.size - v.live
		}
		err = cmp.Or(err, failure) // one unreadable segment must not keep the others
	}
	return freed, err
}

func (s *Store) deleteSegment(v victim) error {
	g := v.segment
	s.segments.forget(g)
	if err := s.opts.fs.Remove(s.segments.path(g.index)); err != nil {
		s.segments.update(g) // for the next pass
		return diskError(err)
	}
	s.mu.Lock()
	s.logBytes -= g.size
	s.lastLook.written += v.live // or these copies would pass for new messages, and call for more copies
	s.mu.Unlock()
	if s.full.Load() {
		_ = s.reserve.Grow(s.currentTarget()) // as far as it goes, before someone else takes the space
	}
	return nil
}

// A move is a message's blocks on their way to the end of the log.
type move struct {
	was            entry
	envelope, body []byte // nil if it stays
}

// moveStepBytes bounds how much one step of compaction adds to other callers' fsync.
const moveStepBytes = 256 << 10

// evacuate durably copies forward every live block of a victim, or returns errTight.
func (s *Store) evacuate(v victim) error {
	if len(v.ids) == 0 {
		return nil
	}
	var moves []move
	for todo, left := v.ids, v.live; len(todo) > 0 || len(moves) > 0; {
		if !s.mayMove(left) {
			return errTight
		}
		var next []move
		var rest []ID
		err := s.transact(allWritten, func(tx *txn) error {
			next, rest = tx.planMoves(v.segment, tx.applyMoves(moves), todo)
			return nil
		})
		if err != nil {
			return err
		}
		for _, m := range moves {
			left -= int64(len(m.envelope)+len(m.body)) + m.was.recordSize()
		}
		moves, todo = next, rest
		for i := range moves {
			if err := s.readMove(v.segment, &moves[i]); err != nil {
				return diskError(err)
			}
		}
	}
	return s.flush()
}

// planMoves picks the next step's messages from again and todo, and returns what is left of todo.
func (tx *txn) planMoves(from segment, again, todo []ID) (moves []move, rest []ID) {
	var size int64
	consider := func(id ID) {
		var e entry
		if tx.messages.get(id, &e) && slices.ContainsFunc(e.blocks(), from.holds) {
			moves, size = append(moves, move{was: e}), size+e.footprint()
		}
	}
	for _, id := range again {
		consider(id)
	}
	for n := 0; len(todo) > 0 && n < stepSize && size < moveStepBytes; n, todo = n+1, todo[1:] {
		consider(todo[0])
	}
	return moves, todo
}

// readMove copies blocks unchecked, so that any damage stays detectable.
func (s *Store) readMove(from segment, m *move) (err error) {
	if !from.holds(m.was.envelopeBlock()) {
		m.body, err = s.segments.read(m.was.bodyBlock())
		return err
	}
	m.envelope, m.body, err = s.readBlocks(&m.was, from.holds(m.was.bodyBlock()), nil)
	return err
}

// applyMoves returns the messages that got new blocks while the old ones were being read.
func (tx *txn) applyMoves(moves []move) (again []ID) {
	for _, m := range moves {
		var e entry
		if !tx.messages.get(m.was.id, &e) {
			continue
		}
		if !slices.Equal(e.blocks(), m.was.blocks()) {
			again = append(again, e.id)
			continue
		}
		switch at := tx.beginBlocks(len(m.envelope) + len(m.body)); {
		case m.envelope == nil:
			e.bodyAt = at
		case m.body == nil:
			e.envelopeAt = at
		default:
			e.envelopeAt, e.bodyAt = 0, at+int64(len(m.envelope))
		}
		tx.open.frame = append(append(tx.open.frame, m.envelope...), m.body...)
		tx.put(&e, eventNone)
	}
	return again
}

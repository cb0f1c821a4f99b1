package dueq

import (
	"cmp"
	"errors"
	"io"
	"slices"
	"sync"
	"time"
)

// compactor bounds the log's garbage and the time that a restart takes.
//
// A segment before the checkpoint is needed only for the blocks of live
// messages in it. So any such segment can go once those are copied forward, and
// the emptiest go first: a message due next year pins nothing, and a million of
// them are never copied.
type compactor struct {
	compactionDue chan struct{}

	logBytes        int64   // in all segments
	checkpointed    segment // the newest at the last checkpoint, as it was then
	checkpointBytes int64   // the size of that
	garbageLeft     int64   // by the last pass; no use trying again before there is more
	leftWhenFull    bool    // that pass took all that it could
	damaged         bool    // Open would trip over damage that has been dealt with
	backups         int     // running; they need the segments to stay

	lastLook  look  // at the last pass
	lookAgain alarm // for work that waits until things calm down
	postponed bool  // the last pass left copying for later
	quietAt   int64 // written, when lookAgain last went off

	compacting sync.Mutex // held for a pass, and taken before any other lock
}

// A look is the log's size at some time.
type look struct {
	elapsed       time.Duration
	live, written int64
}

// calmTime is how long the compactor waits to see whether a burst is over.
const calmTime = 250 * time.Millisecond

// draining reports whether, since the last look, the store has been emptying
// at a rate that leaves nothing within a minute. Then copying is a waste, and
// waiting costs next to no space.
func (s *Store) draining() bool {
	last := s.lastLook
	s.lastLook = look{s.elapsed, s.liveBytes, s.written}
	shrunk, share := last.live-s.liveBytes, max(s.elapsed-last.elapsed, calmTime).Minutes()
	return float64(shrunk) > float64(s.liveBytes)*share && s.written-last.written < shrunk/2
}

func (s *Store) garbage() int64 { return max(0, s.logBytes-s.liveBytes) }

// garbageAllowed keeps the directory, with its checkpoints and reserve, within twice the live data.
func (s *Store) garbageAllowed() int64 { return s.liveBytes*2/5 + 6*int64(s.opts.segmentSize) }

func (s *Store) reclaimDue() bool {
	garbage := s.garbage()
	s.garbageLeft = min(s.garbageLeft, garbage)
	switch {
	case s.backups > 0:
		return false
	case s.full.Load():
		if s.leftWhenFull {
			garbage -= s.garbageLeft
		}
		return garbage > max(min(s.liveBytes/64, s.survivorBytes()/4), spareBytes/2)
	}
	return garbage > s.garbageAllowed() && garbage-s.garbageLeft > max(s.liveBytes/10, int64(s.opts.segmentSize))
}

// checkpointDue spends about a ninth of the bytes written on checkpoints. Once
// the writes have stopped, one costs nobody anything, and it is due sooner.
func (s *Store) checkpointDue(quiet bool) bool {
	tail, segment := s.written-s.checkpointed.end(), int64(s.opts.segmentSize)
	return s.damaged || tail > 8*max(s.recordBytes, 2*segment) || quiet && tail > max(s.recordBytes/2, 2*segment)
}

func (s *Store) considerCompaction() {
	if s.reclaimDue() || s.checkpointDue(false) {
		signal(s.compactionDue)
	} else if s.postponed || s.checkpointDue(true) {
		s.lookAgain.within(s.elapsed, calmTime)
	}
}

// signal leaves a token in a channel of capacity one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *Store) runCompactor() {
	defer s.lookAgain.timer.Stop()
	for {
		quiet := false
		select {
		case <-s.closing.done:
			return
		case <-s.compactionDue:
		case <-s.lookAgain.timer.C:
			quiet = s.takeAnotherLook()
		}
		if err := s.compact(quiet); err != nil && !s.pauseAfter("compaction", err) {
			return
		}
	}
}

// takeAnotherLook reports whether nothing has been written since it was last called.
func (s *Store) takeAnotherLook() (quiet bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.observe()
	quiet, s.quietAt, s.lookAgain.at = s.quietAt == s.written, s.written, forever
	if s.postponed && !s.draining() {
		s.postponed, s.garbageLeft = false, 0
	}
	s.considerCompaction()
	return quiet
}

// compact does what is due: a checkpoint, the reclaiming of segments, or both.
func (s *Store) compact(quiet bool) error {
	s.compacting.Lock()
	defer s.compacting.Unlock()
	s.mu.Lock()
	err := s.refusal()
	reclaim, checkpoint, damaged, full := s.reclaimDue(), s.checkpointDue(quiet), s.damaged, s.full.Load()
	before, excess := s.garbage(), s.garbage()-s.garbageAllowed()*3/4
	if (reclaim || checkpoint) && !s.postponed {
		s.postponed = s.draining()
	}
	if full {
		excess = before
	} else if s.postponed {
		excess = 0
	}
	s.mu.Unlock()
	if err != nil || !reclaim && !checkpoint {
		return err
	}
	if damaged || reclaim && full {
		if err := s.rollLog(); err != nil {
			return err
		}
	}

	var victims []victim
	err = s.withSnapshot(func(snap *snapshot) error {
		if reclaim {
			victims = chooseVictims(snap, excess)
		}
		if checkpoint || slices.ContainsFunc(victims, func(v victim) bool { return v.index >= s.checkpointed.index }) {
			return s.checkpoint(snap, s.closing.done)
		}
		return nil
	})
	if err != nil || !reclaim {
		return err
	}
	freed, err := s.reclaim(victims)
	s.mu.Lock()
	if err == nil {
		s.garbageLeft, s.leftWhenFull = max(0, before-freed), full
	}
	reserve := s.reserveTarget()
	s.considerCompaction()
	s.mu.Unlock()
	if full {
		_ = s.reserve.Grow(reserve) // as far as it goes, before someone else takes the space
	}
	return errors.Join(err, s.reserve.Shrink(reserve*3/2))
}

func (s *Store) rollLog() error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	err := s.spend(0, s.log.roll)
	s.mu.Lock()
	defer s.mu.Unlock()
	if isSyncError(err) {
		s.fail(err)
	}
	s.damaged = s.damaged && err != nil
	return diskError(err)
}

// checkpoint replaces the checkpoint, unless stop is closed first.
func (s *Store) checkpoint(snap *snapshot, stop <-chan struct{}) error {
	s.mu.Lock()
	size := s.recordBytes
	s.mu.Unlock()
	var written byteCounter
	err := s.spend(size, func() error {
		return s.opts.fs.WriteFile(s.path(checkpointFile), func(w io.Writer) error {
			written = 0
			return snap.writeCheckpoint(stoppableWriter{io.MultiWriter(w, &written), stop})
		})
	})
	if err != nil {
		return diskError(err)
	}
	s.mu.Lock()
	s.checkpointed, s.checkpointBytes = snap.newest(), int64(written)
	reserve := s.reserveTarget()
	s.mu.Unlock()
	_ = s.reserve.Shrink(reserve) // holding too much does no harm
	return nil
}

// A stoppableWriter fails with ErrClosed once stop is closed.
type stoppableWriter struct {
	io.Writer
	stop <-chan struct{}
}

func (w stoppableWriter) Write(b []byte) (int, error) {
	if isClosed(w.stop) {
		return 0, ErrClosed
	}
	return w.Writer.Write(b)
}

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
			failure = s.deleteSegment(v.segment)
		}
		if failure == nil {
			freed += v.size - v.live
		}
		err = cmp.Or(err, failure) // one unreadable segment must not keep the others
	}
	return freed, err
}

func (s *Store) deleteSegment(g segment) error {
	s.segments.forget(g)
	if err := s.opts.fs.Remove(s.segments.path(g.index)); err != nil {
		s.segments.update(g) // for the next pass
		return diskError(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.logBytes -= g.size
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

// sweep takes one step in dropping the messages of purged and deleted queues.
func (tx *txn) sweep() {
	budget := 4 * stepSize // dropping reads nothing, so it can go faster than other bulk work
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

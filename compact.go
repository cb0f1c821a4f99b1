package dueq

import (
	"errors"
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
	quietAt   int64 // written, when lookAgain last went off

	postponed   bool          // the last pass left copying for later
	postponedAt time.Duration // elapsed

	compacting sync.Mutex // held for a pass, and taken before any other lock
	roomLeft   int64      // by the last pass; guarded by compacting
}

// A look is the log's size at some time.
type look struct {
	elapsed       time.Duration
	live, written int64
}

// calmTime is how long the compactor waits to see whether a burst is over.
const calmTime = 250 * time.Millisecond

// drainTime bounds how long copying is put off. It allows for ten million messages in random order, on a slow machine.
const drainTime = 5 * time.Minute

// draining reports whether, since the last look, the store has been emptying
// at a rate that leaves nothing within drainTime. Then copying is a waste, and
// waiting costs next to no space.
func (s *Store) draining() bool {
	last := s.lastLook
	s.lastLook = look{s.elapsed, s.liveBytes, s.written}
	shrunk, share := last.live-s.liveBytes, float64(max(s.elapsed-last.elapsed, calmTime))/float64(drainTime)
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
	}
	if s.postponed || s.checkpointDue(true) {
		s.lookAgain.within(s.elapsed, calmTime)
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
	if s.postponed && (!s.draining() || s.elapsed-s.postponedAt > drainTime) {
		s.postponed, s.garbageLeft = false, 0
	}
	s.considerCompaction()
	return quiet
}

// compact does what is due: a checkpoint, the reclaiming of segments, or both.
func (s *Store) compact(quiet bool) error {
	s.compacting.Lock()
	defer s.compacting.Unlock()
	moreRoom := s.full.Load() && s.room() > s.roomLeft+4*spareBytes // so a move that did not fit may now
	s.mu.Lock()
	s.leftWhenFull = s.leftWhenFull && !moreRoom
	err := s.refusal()
	reclaim, checkpoint, damaged, full := s.reclaimDue(), s.checkpointDue(quiet), s.damaged, s.full.Load()
	before, excess := s.garbage(), s.garbage()-s.garbageAllowed()*3/4
	if (reclaim || checkpoint) && !s.postponed {
		s.postponed, s.postponedAt = s.draining(), s.elapsed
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
	s.roomLeft = s.room()
	s.mu.Lock()
	if err == nil {
		s.garbageLeft, s.leftWhenFull = max(0, before-freed), full
	}
	s.considerCompaction()
	s.mu.Unlock()
	return errors.Join(err, s.reserve.Shrink(s.currentTarget()*3/2))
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

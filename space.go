package dueq

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/dueq/dueq/internal/disk"
)

// A full disk must not stop the store from draining, and draining writes: acks,
// a checkpoint, the survivors of a segment. So a reserve file holds space back.
// New messages are admitted only while it is whole. Retries and deaths may use
// its upper part. The rest, the floor, is for writes that lead to free space.
type space struct {
	full    atomic.Bool  // the disk has refused a write, and the reserve has not been whole since
	floorAt atomic.Int64 // while full, the log position at which only the floor would be left
}

// spareBytes is kept on top of each estimate of space.
const spareBytes = 64 << 10

// survivorBytes is the most that emptying one segment has to copy.
func (s *Store) survivorBytes() int64 {
	unwritten := s.open.end() - s.written
	return min((s.logBytes+unwritten)/4, int64(s.opts.segmentSize)*3/4)
}

// reserveFloor covers a checkpoint beside the last, what that keeps of it for good, and one segment's survivors.
func (s *Store) reserveFloor() int64 {
	return spareBytes + s.recordBytes + max(0, s.recordBytes-s.checkpointBytes) + s.survivorBytes()
}

func (s *Store) reserveTarget() int64 { return s.reserveFloor() + spareBytes + s.survivorBytes() }

// currentTarget is reserveTarget for callers without the lock.
func (s *Store) currentTarget() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reserveTarget()
}

// room returns the bytes that are free, counting the reserve.
func (s *Store) room() int64 {
	free, err := disk.Free(s.dir)
	if err != nil {
		return never / 2 // a write will tell
	}
	return free + s.reserve.Size()
}

// locateFloor updates floorAt for a log that ends at a position, and returns the room above the floor.
func (s *Store) locateFloor(position, floor int64) int64 {
	above := s.room() - floor
	s.floorAt.Store(position + above)
	return above
}

// noteFull sets full if err says so. Where the floor lay before says nothing of where it is now.
func (s *Store) noteFull(err error) {
	if disk.IsFull(err) && !s.full.Load() {
		s.floorAt.Store(0)
		s.full.Store(true)
	}
}

func (s *Store) appendToLog(c *commit, floor, target int64) (err error) {
	if c.admits {
		if err = s.reserve.Grow(target); err == nil {
			err = s.log.append(c.frame)
		}
		s.noteFull(err)
		return err
	}
	size := int64(len(c.frame))
	return s.spend(size, func() error {
		if s.full.Load() {
			if above := s.locateFloor(c.position, floor); c.unchecked && above < size {
				return errTight
			}
		}
		return s.log.append(c.frame)
	})
}

// measureRoom finds a disk that was full when the store was last closed. Waiting
// for a refused write would let each reopening spend more of the floor on deaths.
func (s *Store) measureRoom() {
	s.full.Store(s.room() < s.reserveTarget())
	s.locateFloor(s.written, s.reserveFloor())
}

var errTight = errorf(ErrDiskFull, "what room is left is kept for acks, cancels and purges")

// checkRoom follows a change that frees nothing, and so must leave the floor alone.
// Opening and closing are exempt: they put back no more than was in flight.
func (tx *txn) checkRoom() error {
	switch c := tx.open; {
	case !tx.running:
	case !tx.full.Load():
		c.unchecked = true
	case c.end() > tx.floorAt.Load():
		return errTight
	}
	return nil
}

// mayMove reports whether compaction may go on to copy n more bytes out of a segment.
// A move that could not finish would use up the reserve and free nothing.
func (s *Store) mayMove(n int64) bool {
	if !s.full.Load() {
		return true
	}
	s.mu.Lock()
	needed := n + n/8 + spareBytes/2 // acks go on meanwhile
	if n > s.survivorBytes() {       // retries and deaths can take all but the floor meanwhile
		needed += s.reserveFloor()
	}
	s.mu.Unlock()
	return s.room() >= needed
}

// easeTightness gives a change on a full disk its best chance, and holds it
// back while compaction needs the floor.
func (s *Store) easeTightness() {
	locate := func() (above int64) {
		s.mu.Lock()
		written, floor := s.written, s.reserveFloor()
		s.mu.Unlock()
		return s.locateFloor(written, floor)
	}
	if s.full.Load() && locate() < 0 {
		s.makeRoom(0)
		locate()
	}
}

// spend runs a write of about n bytes that may use the reserve.
func (s *Store) spend(n int64, write func() error) error {
	var final error
	err := s.reserve.Spend(n, func() error {
		err := write()
		if isSyncError(err) {
			final = err // not to be tried again, whatever its cause
			return nil
		}
		s.noteFull(err)
		return err
	})
	return errors.Join(err, final)
}

// admit is update for an operation that brings in about size bytes of messages.
func (s *Store) admit(ctx context.Context, size int64, op operation) (err error) {
	for range 2 { // the first may be what finds the disk full of garbage
		if s.full.Load() && ctx.Err() == nil {
			s.makeRoom(size)
		}
		leave := s.lineUp(size)
		err = s.update(ctx, func(tx *txn) error {
			if leave(); s.full.Load() {
				return errorf(ErrDiskFull, "there is no room for new messages in %s", s.dir)
			}
			tx.open.admits = true
			tx.open.grow(int(size + size/8))
			return op(tx)
		})
		if leave(); !errors.Is(err, ErrDiskFull) {
			break
		}
	}
	return err
}

// makeRoom clears full if the reserve and size more bytes fit, after compacting if need be.
func (s *Store) makeRoom(size int64) {
	fits := func() bool {
		target := s.currentTarget()
		// The file system's figure knows nothing of quotas, so it takes a write to be sure.
		return s.room() >= target+size+spareBytes && s.reserve.Grow(target+size) == nil && s.reserve.Shrink(target) == nil
	}
	if fits() || s.compact(false) == nil && fits() {
		s.full.Store(false)
	}
}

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
	full  atomic.Bool // the disk has refused a write, and the reserve has not been whole since
	tight atomic.Bool // and no more than the floor is left
}

// spareBytes is kept on top of each estimate of space.
const spareBytes = 64 << 10

// survivorBytes is the most that emptying one segment has to copy.
func (s *Store) survivorBytes() int64 {
	unwritten := s.open.end() - s.written
	return min((s.logBytes+unwritten)/4, int64(s.opts.segmentSize)*3/4)
}

// reserveFloor covers a checkpoint beside the last, what the first such one keeps for good, and one segment's survivors.
func (s *Store) reserveFloor() int64 {
	return spareBytes + s.recordBytes + max(0, s.recordBytes-s.checkpointBytes) + s.survivorBytes()
}

func (s *Store) reserveTarget() int64 { return s.reserveFloor() + spareBytes + s.survivorBytes() }

func (s *Store) appendToLog(c *commit, floor, target int64) (err error) {
	size, write := int64(len(c.frame)), func() error { return s.log.append(c.frame) }
	if !c.admits {
		err = s.spend(size, func() error {
			if c.needsRoom && s.lacks(floor+size) {
				return errTight
			}
			return write()
		})
	} else if err = s.reserve.Grow(target); err == nil {
		err = write()
	}
	if disk.IsFull(err) {
		s.full.Store(true)
	}
	s.tight.Store(errors.Is(err, errTight) || s.lacks(floor))
	return err
}

// measureRoom finds a disk that was full when the store was last closed. Waiting
// for a refused write would let each reopening spend more of the floor on deaths.
func (s *Store) measureRoom() {
	s.full.Store(!s.hasRoom(s.reserveTarget()))
	s.tight.Store(s.lacks(s.reserveFloor()))
}

var errTight = errorf(ErrDiskFull, "what room is left is kept for acks, cancels and purges")

// needRoom is for a change that frees nothing, and so must leave the floor alone.
// Opening and closing are exempt: they put back no more than was in flight.
func (tx *txn) needRoom() error {
	if tx.running && tx.tight.Load() {
		return errTight // before it can take others' changes down with its commit
	}
	tx.open.needsRoom = tx.open.needsRoom || tx.running
	return nil
}

// deathsAtOnce bounds a step of expiries. On a full disk a short one may fit where a long one never would.
func (s *Store) deathsAtOnce() int {
	if s.full.Load() {
		return stepSize / 32
	}
	return stepSize
}

// mayMove reports whether compaction may go on to copy n more bytes out of a segment.
// A move that could not finish would use up the reserve and free nothing.
func (s *Store) mayMove(n int64) bool {
	s.mu.Lock()
	needed := n + n/8 + spareBytes/2 // acks go on meanwhile
	if n > s.survivorBytes() {       // retries and deaths can take all but the floor meanwhile
		needed += s.reserveFloor()
	}
	s.mu.Unlock()
	return !s.lacks(needed)
}

// easeTightness gives a change that needs room its best chance.
func (s *Store) easeTightness() {
	if s.tight.Load() {
		s.makeRoom(0)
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
		if disk.IsFull(err) {
			s.full.Store(true)
		}
		return err
	})
	return errors.Join(err, final)
}

// hasRoom reports whether n bytes are free, counting the reserve.
func (s *Store) hasRoom(n int64) bool {
	free, err := disk.Free(s.dir)
	return err != nil || free+s.reserve.Size() >= n // if in doubt, a write will tell
}

// lacks reports whether the disk is full, and not even n bytes are free.
func (s *Store) lacks(n int64) bool { return s.full.Load() && !s.hasRoom(n) }

// admit is update for an operation that brings in about size bytes of messages.
func (s *Store) admit(ctx context.Context, size int64, op operation) (err error) {
	for range 2 { // the first may be what finds the disk full of garbage
		if s.full.Load() && ctx.Err() == nil {
			s.makeRoom(size)
		}
		err = s.update(ctx, func(tx *txn) error {
			if s.full.Load() {
				return errorf(ErrDiskFull, "there is no room for new messages in %s", s.dir)
			}
			tx.open.admits = true
			tx.open.grow(int(size + size/8))
			return op(tx)
		})
		if !errors.Is(err, ErrDiskFull) {
			break
		}
	}
	return err
}

// makeRoom clears full if the reserve and size more bytes fit, after compacting if need be.
func (s *Store) makeRoom(size int64) {
	fits := func() bool {
		s.mu.Lock()
		floor, target := s.reserveFloor(), s.reserveTarget()
		s.mu.Unlock()
		s.tight.Store(s.lacks(floor))
		// The file system's figure knows nothing of quotas, so it takes a write to be sure.
		return s.hasRoom(target+size+spareBytes) && s.reserve.Grow(target+size) == nil && s.reserve.Shrink(target) == nil
	}
	if fits() || s.compact(false) == nil && fits() {
		s.full.Store(false)
	}
}

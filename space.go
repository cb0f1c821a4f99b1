package dueq

import (
	"context"
	"errors"
	"slices"

	"github.com/dueq/dueq/internal/disk"
)

// A full disk must not stop the store from draining, and draining writes: acks,
// a checkpoint, the survivors of a segment. So new messages are admitted only
// while a reserve file holds that much space back, and all other writes may
// spend it.

// spareBytes is kept on top of every estimate of space.
const spareBytes = 64 << 10

func (s *Store) reserveTarget() int64 {
	return spareBytes + s.recordBytes + min(s.logBytes/2, int64(s.opts.segmentSize)*3/2)
}

func (s *Store) appendToLog(c *commit, reserve int64) error {
	if !c.admits {
		return s.spend(int64(len(c.frame)), func() error { return s.log.append(c.frame) })
	}
	err := s.reserve.Grow(reserve)
	if err == nil {
		err = s.log.append(c.frame)
	}
	if disk.IsFull(err) {
		s.full.Store(true)
	}
	return err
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
	return err != nil || free+s.reserve.Size() >= n+spareBytes // if in doubt, a write will tell
}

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
			tx.open.admits, tx.open.frame = true, slices.Grow(tx.open.frame, int(size+size/8))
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
		need := s.reserveTarget() + size
		s.mu.Unlock()
		return s.hasRoom(need)
	}
	if fits() || s.compact(false) == nil && fits() {
		s.full.Store(false)
	}
}

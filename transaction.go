package dueq

import (
	"context"
	"errors"
	"slices"

	"github.com/dueq/dueq/internal/codec"
)

// A durability is how far a change must have got before its caller goes on.
type durability uint8

const (
	unhurried  durability = iota // ownWritten, by a write that is about to happen anyway if there is one
	ownWritten                   // its own records, if it made any, are with the operating system
	allWritten                   // so is everything that it saw
	confirmed                    // as the store's SyncPolicy promises
	synced                       // fsynced, whatever the policy
)

// A txn is the store's lock, held, and the right to append records. Each record
// changes the state at once, so later steps see it.
type txn struct {
	*Store
	needs    durability // an operation may raise this
	start    savepoint
	trimming []*Queue
}

// An operation reads and changes the state. If it returns an error, its changes
// are taken back. It may be run again, if a write that it depended on fails.
type operation func(*txn) error

// writeTries allows for a write that failed because of someone else's large message.
const writeTries = 3

// update runs op for a caller, and returns once its changes are confirmed.
func (s *Store) update(ctx context.Context, op operation) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	s.easeTightness()
	return s.transact(confirmed, op)
}

// view is inspect for a caller.
func (s *Store) view(ctx context.Context, look func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.inspect(look)
}

// inspect runs look under the lock, and returns once the blocks that it saw can be read.
func (s *Store) inspect(look func() error) error {
	if !s.opts.ReadOnly {
		return s.transact(allWritten, func(*txn) error { return look() })
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return ErrClosed
	}
	s.observe()
	return look()
}

// errBehind means that an operation's answer depends on expiries that are overdue.
var errBehind = errors.New("timed work must catch up first")

func (s *Store) transact(needs durability, op operation) error {
	for failures := 0; ; {
		s.mu.Lock()
		if err := s.refusal(); err != nil {
			s.mu.Unlock()
			return err
		}
		answer, err := s.runAndUnlock(needs, op)
		switch {
		case err != nil:
			if failures++; failures == writeTries || errors.Is(err, ErrOutcomeUnknown) {
				return err
			}
		case answer != errBehind: //nolint:errorlint // never wrapped
			return answer
		default:
			if err := s.transact(ownWritten, (*txn).timedWork); err != nil {
				return err
			}
		}
	}
}

// runAndUnlock returns op's answer, which stands only if the commit's error is nil.
func (s *Store) runAndUnlock(needs durability, op operation) (answer, err error) {
	tx := &s.tx
	tx.needs = needs
	before := len(s.open.frame)
	s.observe()
	tx.catchUp()
	tx.start = tx.savepoint()
	answer = tx.try(func() error { return op(tx) })
	t := s.join(tx.needs, len(s.open.frame) > before)
	s.rearm()
	s.mu.Unlock()
	return answer, s.await(t)
}

// refusal returns why nothing can be written, if that is so.
func (s *Store) refusal() error {
	switch {
	case s.closed:
		return ErrClosed
	case s.opts.ReadOnly:
		return errorf(ErrInvalid, "the store was opened read-only")
	}
	return s.failure
}

// A savepoint is a point in the open commit.
type savepoint struct {
	frame, undos, effects int
	nextID                ID
}

func (s *Store) savepoint() savepoint {
	return savepoint{len(s.open.frame), len(s.open.undos), len(s.open.effects), s.nextID}
}

func (tx *txn) rollBack(to savepoint) { tx.unwind(tx.open, to) }

// try runs a part of an operation that can fail without the rest.
func (tx *txn) try(part func() error) error {
	start := tx.savepoint()
	err := part()
	if err != nil {
		tx.rollBack(start)
	}
	return err
}

// unwind takes back what c holds beyond a savepoint. Nothing newer may be in effect.
func (s *Store) unwind(c *commit, to savepoint) {
	for i := len(c.undos) - 1; i >= to.undos; i-- {
		if u := &c.undos[i]; u.lease != nil {
			s.toggle(u.lease)
		} else {
			s.revert(u)
		}
	}
	c.undos = slices.Delete(c.undos, to.undos, len(c.undos))
	c.effects = slices.Delete(c.effects, to.effects, len(c.effects))
	c.frame, s.nextID = c.frame[:to.frame], to.nextID
}

// record appends r to the open commit and applies it. It returns the message's entry as it was.
func (tx *txn) record(r *record) *entry {
	c := tx.open
	c.frame = r.appendTo(c.frame)
	c.undos = append(c.undos, undo{})
	u := &c.undos[len(c.undos)-1]
	if err := tx.apply(r, u); err != nil {
		// A bug. Stop before the record reaches the log, where it would fail every replay.
		tx.fail(err)
	}
	return &u.was
}

func (tx *txn) put(e *entry, counted event) {
	tx.record(&record{kind: recordPut, event: counted, entry: *e})
}

func (tx *txn) drop(id ID, counted event) {
	tx.record(&record{kind: recordDrop, event: counted, entry: entry{id: id}})
}

func (tx *txn) count(q *Queue, counted event, n int) {
	r := countRecord(q, counted, int64(n))
	tx.record(&r)
}

func countRecord(q *Queue, counted event, n int64) record {
	return record{kind: recordCount, event: counted, entry: entry{core: core{bin: q.binNumber}}, count: n}
}

func (tx *txn) catalog(kind recordKind, item catalogItem) {
	tx.record(&record{kind: kind, item: &item})
}

// onceWritten defers something that cannot be taken back. It runs under the lock.
func (tx *txn) onceWritten(effect func()) { tx.open.effects = append(tx.open.effects, effect) }

// A body is a message's body and its checksum, worked out before the lock is taken.
type body struct {
	bytes []byte
	sum   uint32
}

func bodyOf(b []byte) body { return body{b, checksum(b)} }

// beginBlocks starts a recordBlocks of the given size, which the caller then
// appends without a copy in between. It returns where the blocks will be.
func (tx *txn) beginBlocks(size int) int64 {
	kind, c := recordBlocks, codec.Encoder(tx.open.frame)
	codec.Int(&c, &kind)
	codec.Int(&c, &size)
	tx.open.frame = c.Buffer()
	tx.open.grow(size)
	return tx.open.end()
}

const largestScratch = 64 << 10

// store appends an envelope and, unless b is nil, a body, and points e at them.
func (tx *txn) store(e *entry, env *envelope, b *body) {
	tx.scratch = env.appendTo(tx.scratch[:0])
	e.envelopeSize = uint32(len(tx.scratch))
	size := checksumSize + len(tx.scratch)
	if b == nil {
		e.envelopeAt = tx.beginBlocks(size)
	} else {
		e.envelopeAt, e.bodySize = 0, uint32(len(b.bytes))
		e.bodyAt = tx.beginBlocks(size+checksumSize+len(b.bytes)) + int64(size)
	}
	tx.open.frame = appendBlock(tx.open.frame, e.id, tx.scratch, checksum(tx.scratch))
	if b != nil {
		tx.open.frame = appendBlock(tx.open.frame, e.id, b.bytes, b.sum)
	}
	if cap(tx.scratch) > largestScratch {
		tx.scratch = nil
	}
}

// idBlock is how many IDs one record sets aside. A crash skips the rest of them.
const idBlock = 1 << 17

// newID returns an ID that no later run can use again, even if this message is lost.
func (tx *txn) newID() (ID, error) {
	id := tx.nextID
	if id > maxID {
		return 0, errorf(ErrTooLarge, "the store has used all %d of its IDs", uint64(maxID))
	}
	if id+idBlock/2 >= tx.idLimit {
		tx.record(&record{kind: recordIDs, entry: entry{id: id + idBlock}})
	}
	if id >= tx.syncedIDLimit {
		tx.needs = synced
	}
	tx.nextID++
	return id, nil
}

package dueq

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"syscall"
)

// A sharedRead is a stretch of the log with several messages that are being
// delivered at once. The first worker to need it reads it for all.
type sharedRead struct {
	span
	once  sync.Once
	bytes []byte // nil if it could not be read in one piece
}

const (
	longestSharedRead = 32 << 10
	widestSharedGap   = 1 << 10
)

// shareReads joins the reads of leases whose messages are neighbours in the log.
func shareReads(leases []*lease) {
	for i := 1; i < len(leases); i++ {
		prev, l := leases[i-1], leases[i]
		whole, next := prev.entry.bothBlocks(), l.entry.bothBlocks()
		if prev.shared != nil {
			whole = prev.shared.span
		}
		if gap := next.at - whole.end(); whole.size == 0 || next.size == 0 || gap < 0 || gap > widestSharedGap || next.end()-whole.at > longestSharedRead {
			continue
		}
		if prev.shared == nil {
			prev.shared = new(sharedRead)
		}
		l.shared, prev.shared.span = prev.shared, span{whole.at, int(next.end() - whole.at)}
	}
}

// read returns a copy of a span, from the shared read if there is one that has it.
func (r *sharedRead) read(set *segmentSet, sp span) ([]byte, error) {
	if r != nil && r.at <= sp.at && sp.end() <= r.end() {
		r.once.Do(func() { r.bytes, _ = set.read(r.span) }) // reading alone will meet any error that matters
		if r.bytes != nil {
			return bytes.Clone(r.bytes[sp.at-r.at:][:sp.size]), nil
		}
	}
	return set.read(sp)
}

// readBlocks returns a message's envelope block and, if asked, its body block. They must have been written.
func (s *Store) readBlocks(e *entry, withBody bool, shared *sharedRead) (envelope, body []byte, err error) {
	at := e.envelopeBlock()
	if both := e.bothBlocks(); withBody && both.size > 0 {
		b, err := shared.read(s.segments, both)
		if err != nil {
			return nil, nil, err
		}
		return b[:at.size:at.size], b[at.size:], nil
	}
	if envelope, err = s.segments.read(at); err == nil && withBody {
		body, err = s.segments.read(e.bodyBlock())
	}
	return envelope, body, err
}

func (s *Store) openEnvelope(e *entry, block []byte, env *envelope) error {
	if content, ok := openBlock(block, e.id); ok && env.decode(content) == nil {
		return nil
	}
	*env = envelope{}
	return s.segments.damageAt(e.envelopeBlock().at, fmt.Sprintf("the envelope of message %d does not check", e.id))
}

func (s *Store) openBody(e *entry, block []byte) ([]byte, error) {
	if content, ok := openBlock(block, e.id); ok {
		return content, nil
	}
	return nil, s.segments.damageAt(e.bodyAt, fmt.Sprintf("the body of message %d does not check", e.id))
}

// readInto fills d with a message, without the lock. It returns errMoved if e is out of date.
func (s *Store) readInto(d *Delivery, q *Queue, e *entry, withBody bool, shared *sharedRead) error {
	d.describe(q.name, e)
	envelopeBlock, bodyBlock, err := s.readBlocks(e, withBody, shared)
	if err != nil {
		return err
	}
	var env envelope
	if err := s.openEnvelope(e, envelopeBlock, &env); err != nil {
		return err
	}
	if d.unpack(&env) != nil {
		return s.segments.damageAt(e.envelopeBlock().at, fmt.Sprintf("the headers of message %d are malformed", e.id))
	}
	if withBody {
		d.Body, err = s.openBody(e, bodyBlock)
	}
	return err
}

// read is readInto that follows a message when compaction moves it. It
// returns ErrNotFound if the message has left the queue meanwhile.
func (s *Store) read(d *Delivery, q *Queue, e entry, withBody bool, shared *sharedRead) error {
	for {
		err := s.readInto(d, q, &e, withBody, shared)
		if !errors.Is(err, errMoved) {
			return diskError(err)
		}
		was := e
		if err := s.inspect(func() (err error) {
			e, err = q.find(was.id)
			return err
		}); err != nil {
			return err
		}
		if e.bodyAt == was.bodyAt && e.envelopeAt == was.envelopeAt {
			return s.segments.damageAt(e.bodyAt, fmt.Sprintf("no segment holds message %d", e.id))
		}
	}
}

// block reads under the lock, where the block may still be in a commit. This is
// the one kind of I/O there: a death must see the envelope that it replaces, or
// an eviction could not be atomic with the enqueue that causes it.
func (tx *txn) block(sp span) ([]byte, error) {
	for _, c := range []*commit{tx.open, tx.writing} {
		if c != nil && sp.at >= c.position {
			return bytes.Clone(c.frame[sp.at-c.position:][:sp.size]), nil
		}
	}
	b, err := tx.segments.read(sp)
	if errors.Is(err, syscall.EIO) || errors.Is(err, errMoved) { // one bad sector must not hold up every expiry
		return nil, tx.segments.damageAt(sp.at, err.Error())
	}
	return b, diskError(err)
}

func (tx *txn) envelopeOf(e *entry) (env envelope, err error) {
	block, err := tx.block(e.envelopeBlock())
	if err == nil {
		err = tx.openEnvelope(e, block, &env)
	}
	return env, err
}

func (tx *txn) bodyOf(e *entry) ([]byte, error) {
	block, err := tx.block(e.bodyBlock())
	if err != nil {
		return nil, err
	}
	return tx.openBody(e, block)
}

// prefetch draws envelopes into the page cache, so that bulk work does not wait for the disk under the lock.
func (s *Store) prefetch(entries []entry) {
	for i := range entries {
		if e := &entries[i]; !e.is(remembered) {
			_, _, _ = s.readBlocks(e, false, nil) // whoever needs it will meet the error
		}
	}
}

package dueq

import (
	"crypto/sha256"
	"encoding/binary"
)

// An entry is what the store keeps in memory about one message. The rest is on
// disk in two blocks, the envelope and the body.
type entry struct {
	id ID
	core
	rare
	era era // the era to place the message in; zero leaves it in place or means the present. Not stored.
}

// core is the part of an entry that every message needs.
type core struct {
	due          int64 // Unix nanoseconds
	bodyAt       int64 // log position of the body block
	bodySize     uint32
	envelopeSize uint32
	bin          uint32
	flags        flags
	letter       reasonCode // why it is here as a dead letter, or alive
}

// rare is the part of an entry that is usually zero.
type rare struct {
	expires    int64  // Unix nanoseconds
	envelopeAt int64  // log position of the envelope block, unless that is right before the body
	key        digest // of the Key, while the message holds it
	failures   uint32
	turn       uint16 // orders messages that arrived in one instant, ahead of their IDs
}

type flags uint8

const (
	inFlight    flags = 1 << iota // a consumer has it
	redelivered                   // a consumer has had it, in this queue
	superseded                    // replaced while in flight, so not to be retried
	crashed                       // its latest failure was a crash
	remembered                    // acked; only its key is left, for the dedup window
)

func (e *entry) is(f flags) bool { return e.flags&f != 0 }

func (e *entry) hasExpired(now int64) bool { return e.expires != 0 && e.expires <= now }

func (e *entry) waiting() bool { return !e.is(inFlight | remembered) }

// An ID leaves room in a mark for the turn above it.
const (
	idBits = 48
	maxID  = 1<<idBits - 1
)

// place is the message's position in due order.
func (e *entry) place() mark { return mark{e.due, uint64(e.turn)<<idBits | uint64(e.id)} }

func (e *entry) expiry() mark { return mark{e.expires, uint64(e.id)} }

func (e *entry) keyMark() mark { return mark{e.key[0], uint64(e.id)} }

func (m mark) id() ID { return ID(m.n & maxID) }

// A span is a range of the log.
type span struct {
	at   int64
	size int
}

func (s span) end() int64 { return s.at + int64(s.size) }

func (e *entry) bodyBlock() span { return span{e.bodyAt, checksumSize + int(e.bodySize)} }

func (e *entry) envelopeBlock() span {
	size := checksumSize + int(e.envelopeSize)
	if e.envelopeAt != 0 {
		return span{e.envelopeAt, size}
	}
	return span{e.bodyAt - int64(size), size}
}

// bothBlocks returns the span of the envelope and the body, or nothing if they lie apart.
func (e *entry) bothBlocks() span {
	if e.envelopeAt != 0 {
		return span{}
	}
	first := e.envelopeBlock()
	return span{first.at, first.size + e.bodyBlock().size}
}

// blocks returns where the message is on disk. A remembered key has no blocks.
func (e *entry) blocks() []span {
	if e.is(remembered) {
		return nil
	}
	return []span{e.envelopeBlock(), e.bodyBlock()}
}

// liesBefore reports whether the message's blocks are in a log that ends at this position.
func (e *entry) liesBefore(end int64) bool {
	within := func(sp span) bool { return sp.at >= 0 && sp.at <= end-int64(sp.size) }
	return e.is(remembered) || within(e.envelopeBlock()) && within(e.bodyBlock())
}

// writtenAt is the log position of the message's newest block.
func (e *entry) writtenAt() int64 { return max(e.bodyAt, e.envelopeAt) }

// recordSize estimates the size of the entry's record in the log or a checkpoint.
func (e *entry) recordSize() int64 {
	size := int64(28)
	if e.expires != 0 {
		size += 8
	}
	if e.envelopeAt != 0 || e.failures != 0 {
		size += 10
	}
	if !e.key.isZero() {
		size += 16
	}
	return size
}

// footprint estimates the log space that the message needs.
func (e *entry) footprint() int64 {
	return e.recordSize() + int64(e.envelopeBlock().size) + int64(e.bodyBlock().size)
}

// A digest stands in for a Key, so that a key costs the same whatever its
// length. It is the first half of the key's SHA-256, or zero for no key.
type digest [2]int64

func digestOf(key string) digest {
	if key == "" {
		return digest{}
	}
	sum := sha256.Sum256([]byte(key))
	return digest{int64(binary.LittleEndian.Uint64(sum[:])), int64(binary.LittleEndian.Uint64(sum[8:]))}
}

func (d digest) isZero() bool { return d == digest{} }

package main

import (
	"cmp"
	"encoding/binary"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dueq/dueq/bench/peers"
)

// A body is id (8 bytes), due time (8, zero for none), random filler, CRC-32C (4).
// BODY in the environment sets its size, rounded down to a multiple of 8.
var (
	bodySize = sizeFromEnv()
	crcAt    = bodySize - 4
)

func sizeFromEnv() int {
	n, err := strconv.Atoi(cmp.Or(os.Getenv("BODY"), "256"))
	must(err)
	return max(24, n&^7)
}

var (
	le       = binary.LittleEndian
	crcTable = crc32.MakeTable(crc32.Castagnoli)
)

// tracker makes messages and checks their delivery.
type tracker struct {
	made atomic.Int64

	mu                         sync.Mutex
	seen                       []bool // by id
	unique, dups, early, wrong int
	late                       []time.Duration // first deliveries of delayed messages
}

func (t *tracker) newMsg(due time.Time) peers.Msg {
	b := make([]byte, bodySize)
	le.PutUint64(b, uint64(t.made.Add(1)-1))
	if !due.IsZero() {
		le.PutUint64(b[8:], uint64(due.UnixNano()))
	}
	for i := 16; i < bodySize; i += 8 { // incompressible, so no store gains by compressing
		le.PutUint64(b[i:], rand.Uint64())
	}
	le.PutUint32(b[crcAt:], crc32.Checksum(b[:crcAt], crcTable))
	return peers.Msg{Due: due, Body: b}
}

func (t *tracker) count() int { return int(t.made.Load()) }

// deliver records a delivery and reports whether it was the message's first.
func (t *tracker) deliver(b []byte) bool {
	now := time.Now().UnixNano()
	intact := len(b) == bodySize && le.Uint32(b[crcAt:]) == crc32.Checksum(b[:crcAt], crcTable)
	t.mu.Lock()
	defer t.mu.Unlock()
	if !intact {
		t.wrong++
		return false
	}
	id, due := int(le.Uint64(b)), int64(le.Uint64(b[8:]))
	if id >= len(t.seen) {
		t.seen = append(t.seen, make([]bool, id+1-len(t.seen))...)
	}
	if t.seen[id] {
		t.dups++
		return false
	}
	t.seen[id] = true
	t.unique++
	if due != 0 {
		t.late = append(t.late, time.Duration(now-due))
		if now < due {
			t.early++
		}
	}
	return true
}

func (t *tracker) handle(b []byte) { t.deliver(b) }

func (t *tracker) delivered() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.unique
}

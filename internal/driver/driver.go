// Package driver is what package dueq asks of a server in order to run its
// queues there. A driver stores opaque records and hands them out when they are
// due; every decision about a message is dueq's.
package driver

import (
	"context"
	"errors"
	"iter"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// A driver reports everything else with the errors of package dueq.
var (
	// ErrAbsent means that there is no such queue or record.
	ErrAbsent = errors.New("absent")
	// ErrConflict means that a scope's latest record is not the one that was expected.
	ErrConflict = errors.New("conflict")
)

// A Key is the digest of a message's key, or zero.
type Key [2]int64

// A Slot says whose a record is. As a scope, it means the records with its Key or, if that is zero, with its ID.
type Slot struct {
	ID  uint64
	Key Key
}

// Bucket returns the upper half of the ID of every message with this key. It
// lets a driver find a message by its ID as quickly as by its key.
func (k Key) Bucket() uint32 { return uint32(k[0]) }

// A process counts its IDs from a random start. That is as unlikely to repeat
// another's as random IDs are, and a server indexes neighbours faster.
var (
	firstID = rand.Uint64()
	usedIDs atomic.Uint64
)

// NewSlot returns a slot whose ID comes from seed, or is new if that is zero.
func NewSlot(key Key, seed uint64) Slot {
	for seed == 0 {
		seed = firstID + usedIDs.Add(1)
	}
	if key != (Key{}) {
		seed = uint64(key.Bucket())<<32 | seed&(1<<32-1)
	}
	return Slot{seed, key}
}

// A Record is one version of a message.
type Record struct {
	Slot
	Data []byte
	// Due is when to hand it out, or zero for at once. A driver sets it only in records that it is given.
	Due time.Time
	// Seq grows with each record that a queue stores, and when one falls due. One
	// that is removed just then may still appear, so Seq does not tell which of two
	// messages came later.
	Seq uint64
	// Delayed says that it has not been released for delivery.
	Delayed bool
}

// A Store is a set of queues.
type Store interface {
	// Declare creates a queue. One that exists gets the config only if replace is set.
	Declare(ctx context.Context, name string, config []byte, replace bool) (Queue, error)
	// Lookup returns a queue and its config.
	Lookup(ctx context.Context, name string) (Queue, []byte, error)
	// MaxData is the most that a record can hold.
	MaxData() int
	// Lease is how long a Held stays with its holder after each Renew.
	Lease() time.Duration
	// Broadcast tells every listener of the store, at most once.
	Broadcast(note []byte) error
	// Listen calls hear with each broadcast until stop is called.
	Listen(hear func(note []byte)) (stop func() error, err error)
}

// A Queue stores records.
type Queue interface {
	// Add stores all the records or none, whatever their slots hold.
	Add(ctx context.Context, rs ...Record) error
	// Swap stores a record if the latest Seq in a scope is the given one, or zero for none. It returns the new one.
	Swap(ctx context.Context, r Record, scope Slot, latest uint64) (uint64, error)
	// Delete removes one record.
	Delete(ctx context.Context, seq uint64) error
	// Trim removes a scope's records before seq.
	Trim(ctx context.Context, scope Slot, seq uint64) error

	// Latest returns the latest record in a scope.
	Latest(ctx context.Context, scope Slot) (Record, error)
	// CatchUp returns once reads take in all up to seq. A record can be handed out before they do.
	CatchUp(ctx context.Context, seq uint64) error
	// Next returns the first record after seq.
	Next(ctx context.Context, seq uint64) (Record, error)
	Counts(ctx context.Context) (Counts, error)

	// Fetch yields up to n records as they become due within the wait, which may be zero.
	Fetch(n int, wait time.Duration) iter.Seq2[Held, error]
}

// Counts describes a queue.
type Counts struct {
	Delayed, Ready, Unacked int
	// HandedOut is the greatest Seq that Fetch has yielded to anyone.
	HandedOut uint64
}

// A Held is a record that has been handed out. It is handed out again if its lease runs out.
type Held interface {
	Record() Record
	// Lapses counts how often that has happened.
	Lapses() int
	Renew() error
	// Done removes the record. That is quicker than Delete, but does not tell
	// whether it was still there, and others may see it for a moment longer.
	Done(ctx context.Context) error
}

package dueq

import (
	"os"
	"time"
)

// Stats describes a queue. Each message counts in exactly one of Delayed, Ready and Unacked.
type Stats struct {
	Delayed, Ready, Unacked int
	// Total is the sum of those three.
	Total int
	// Bytes is the size of the waiting messages' bodies, which MaxBytes bounds.
	Bytes int64
	// OldestReady is how long the next message has been due, and OldestUnacked
	// how long a consumer has had the one taken first.
	OldestReady, OldestUnacked time.Duration
	// DeadLetters counts the dead letters that this queue holds, by their latest death.
	DeadLetters ByReason

	// Paused says that deliveries are stopped, until PausedUntil or, if that is zero, until Resume.
	Paused      bool
	PausedUntil time.Time

	// The counters run from the queue's creation, across restarts.

	// Enqueued counts arrivals, dead letters and redrives included.
	Enqueued int64
	// Delivered counts messages handed out, and Acked those acked.
	Delivered, Acked int64
	// Retried counts failed attempts after which the message waited again.
	Retried int64
	// Cancelled counts messages removed by Cancel, Purge or Replace.
	Cancelled int64
	// Redriven counts dead letters sent back from this queue.
	Redriven int64
	// Died counts the deaths in this queue, and Discarded those of them that no queue kept.
	Died      ByReason
	Discarded int64
}

// ByReason has a count for each [Reason].
type ByReason struct{ Rejected, Expired, MaxLen, DeliveryLimit, Corrupt int64 }

// Total returns the sum of the counts.
func (r ByReason) Total() int64 {
	return r.Rejected + r.Expired + r.MaxLen + r.DeliveryLimit + r.Corrupt
}

func byReason(n []int64) ByReason {
	return ByReason{n[reasonRejected], n[reasonExpired], n[reasonMaxLen], n[reasonDeliveryLimit], n[reasonCorrupt]}
}

// Stats returns the queue's figures, in a time that does not depend on its
// length. They include changes whose callers still wait for an fsync.
func (q *Queue) Stats() Stats {
	s := q.store
	var stats Stats
	if s.transact(ownWritten, func(*txn) error { stats = q.stats(); return nil }) == nil {
		return stats
	}
	s.mu.Lock() // a store that cannot write still has figures
	defer s.mu.Unlock()
	s.observe()
	return q.stats()
}

func (q *Queue) stats() Stats {
	if q.deleted {
		return Stats{}
	}
	s, b, n := q.store, q.bin, &q.counters
	stats := Stats{
		Delayed: b.waiting - b.ready, Ready: b.ready, Unacked: b.unacked.len, Total: b.waiting + b.unacked.len,
		Bytes: b.bytes, DeadLetters: byReason(b.letters[:]), Paused: q.pausedUntil > s.now,
		Enqueued: n[eventEnqueued], Delivered: n[eventDelivered], Acked: n[eventAcked], Retried: n[eventRetried],
		Cancelled: n[eventCancelled], Redriven: n[eventRedriven], Discarded: n[eventDiscarded], Died: byReason(n[eventDied:]),
	}
	if stats.Paused && q.pausedUntil != never {
		stats.PausedUntil = time.Unix(0, q.pausedUntil)
	}
	if b.ready > 0 {
		head, _ := b.head()
		stats.OldestReady = time.Duration(max(0, s.now-head.at))
	}
	if first, ok := q.taken.first(); ok {
		stats.OldestUnacked = s.elapsed - time.Duration(first.at)
	}
	return stats
}

// Lateness returns how long after their due time messages were handed out.
func (q *Queue) Lateness() Histogram {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.lateness
}

// DueBy returns how many of the waiting messages are ready or will be by t.
func (q *Queue) DueBy(t time.Time) int {
	s := q.store
	s.mu.Lock()
	defer s.mu.Unlock()
	s.observe()
	if q.deleted {
		return 0
	}
	return q.bin.ready + q.bin.timeline.count(after(s.now), after(max(s.now, unixNanos(t))))
}

// StoreStats describes a store's use of its disk.
type StoreStats struct {
	// DiskBytes is about the size of the directory, and LiveBytes the part that the messages need.
	DiskBytes, LiveBytes int64
	// DiskFull says that the store has run out of room, and has not taken a message since.
	DiskFull bool
	// Fsyncs is how long the log's fsyncs took.
	Fsyncs Histogram
}

// Stats returns the store's figures.
func (s *Store) Stats() StoreStats {
	var besideLog int64
	for _, name := range []string{checkpointFile, reserveFile} {
		if info, err := os.Stat(s.path(name)); err == nil {
			besideLog += info.Size()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return StoreStats{s.logBytes + besideLog, s.liveBytes, s.full.Load(), s.fsyncs}
}

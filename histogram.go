package dueq

import (
	"iter"
	"time"
)

// A Histogram counts durations, from the opening of the store on.
type Histogram struct {
	Count uint64
	// Seconds is their sum. A time.Duration would overflow within days on a backlog.
	Seconds float64

	buckets [histogramBuckets]uint64
}

// The bounds go up from the first by a factor of four, to about seven hours.
const (
	histogramBuckets = 15
	firstBound       = 100 * time.Microsecond
)

func bound(bucket int) time.Duration { return firstBound << (2 * bucket) }

func (h *Histogram) observe(d time.Duration) {
	h.Count, h.Seconds = h.Count+1, h.Seconds+max(d, 0).Seconds()
	for i := range h.buckets {
		if d <= bound(i) {
			h.buckets[i]++
			return
		}
	}
}

// Buckets yields upper bounds in ascending order, each with the number of durations up to it.
func (h Histogram) Buckets() iter.Seq2[time.Duration, uint64] {
	return func(yield func(time.Duration, uint64) bool) {
		var total uint64
		for i, n := range h.buckets {
			if total += n; !yield(bound(i), total) {
				return
			}
		}
	}
}

package dueq

import (
	"math"
	"time"
)

// latest is the last instant that can be stored, in the year 2262. One more means never.
const latest = never - 1

var latestTime = time.Unix(0, latest)

// unixNanos returns t as it is stored, or the nearest time that can be.
func unixNanos(t time.Time) int64 {
	switch seconds := t.Unix(); {
	case seconds < 0:
		return 0
	case seconds >= latest/int64(time.Second) && t.After(latestTime):
		return latest
	}
	return t.UnixNano()
}

// storable returns a due time as it is stored.
func storable(t time.Time) (int64, error) {
	// Near the end of time.Time's own range, its comparisons wrap.
	if t.Unix() > latestTime.Unix() || t.After(latestTime) {
		return 0, errorf(ErrInvalid, "the time %s is beyond %s", t.UTC().Format(time.RFC3339), latestText)
	}
	return unixNanos(t), nil
}

const latestText = "April 2262, the latest that can be stored"

// later returns the time that is d, or nothing if d is negative, after t.
func later(t int64, d time.Duration, what string) (int64, error) {
	if int64(d) > latest-t {
		return 0, errorf(ErrInvalid, "%s of %v ends beyond %s", what, d, latestText)
	}
	return t + int64(max(d, 0)), nil
}

// laterOrLatest is later for sums that nobody could be told about.
func laterOrLatest(t int64, d time.Duration) int64 { return t + min(int64(max(d, 0)), latest-t) }

// saturatingAdd adds two durations that are not negative.
func saturatingAdd(a, b time.Duration) time.Duration { return a + min(b, math.MaxInt64-a) }

package dueq

import (
	"cmp"
	"math"
	"runtime"
	"time"
)

// schedule is the store's sense of time: one goroutine and one timer for all
// that falls due, expires or runs out, and another pair for fsyncs that no
// caller waits for.
type schedule struct {
	opened    time.Time
	elapsed   time.Duration // since opened, by the monotonic clock
	wallMoved time.Duration // elapsed when the wall clock last showed a new time

	wakeUp, flushUp alarm
	watchers        int  // blocked Receive calls and running Consume calls
	behind          bool // there is more timed work than an operation should do in passing
}

const (
	// clockCheck bounds how long a step of the wall clock goes unnoticed.
	clockCheck = 950 * time.Millisecond
	// lazySync bounds how long an ack by Consume waits for its fsync to start.
	lazySync = 5 * time.Millisecond
	// retryPause is the wait before background work that failed is tried again.
	retryPause = time.Second
	// stepSize bounds the messages that bulk work handles in one hold of the lock.
	stepSize = 256
)

const forever = time.Duration(math.MaxInt64)

// An alarm is a timer that can only be brought forward.
type alarm struct {
	timer *time.Timer
	at    time.Duration // elapsed; forever if it is off
}

func newAlarm() alarm {
	a := alarm{time.NewTimer(forever), forever}
	a.timer.Stop()
	return a
}

func (a *alarm) within(now, wait time.Duration) {
	if at := saturatingAdd(now, wait); at < a.at {
		a.at = at
		a.timer.Reset(wait)
	}
}

// observe reads both clocks. Reading them under the lock keeps due times in the order of the log.
func (s *Store) observe() {
	now := time.Now()
	s.elapsed = now.Sub(s.opened)
	if s.opts.Now != nil {
		now = s.opts.Now()
	}
	if wall := unixNanos(now); wall != s.now {
		s.wallMoved = s.elapsed
		s.advance(wall)
	}
}

// rearm sets the timers for the state as it is now.
func (s *Store) rearm() {
	s.wakeUp.within(s.elapsed, s.untilWork())
	if s.unconfirmed <= s.synced {
		return
	}
	wait := s.opts.Sync.interval
	if wait == 0 && (len(s.unseen) == 0 || s.syncing || s.round != nil) {
		wait = lazySync
	}
	s.flushUp.within(s.elapsed, wait)
}

func (s *Store) untilWork() time.Duration {
	if s.behind || len(s.abandoned) > 0 {
		return 0
	}
	wait := forever
	if due, ok := s.alarms.first(); ok {
		// Even if nobody waits: a message must be seen to fall due, or a step back could hide it.
		if wait = s.untilWall(due.at); s.watchers > 0 {
			wait = min(wait, clockCheck)
		}
	}
	if expiry, ok := s.expiries.first(); ok {
		wait = min(wait, s.untilWall(expiry.at), clockCheck)
	}
	if deadline, ok := s.deadlines.first(); ok {
		wait = min(wait, time.Duration(deadline.at)-s.elapsed)
	}
	return max(wait, 0)
}

// untilWall returns how long to sleep for a time on the wall clock, which may be standing still.
func (s *Store) untilWall(at int64) time.Duration {
	if at <= s.now {
		return 0
	}
	return max(time.Duration(at-s.now), s.elapsed-s.wallMoved)
}

// catchUp does the timed work that is due, so that an operation never sees a
// message that should have expired a moment ago.
func (tx *txn) catchUp() {
	if !tx.behind && tx.timedWork() != nil {
		tx.behind = true // the scheduler will meet the error too, and report it
	}
}

// timedWork takes one step through the missed ack deadlines and the expiries.
// It fails only if it can do nothing: on a full disk, a part of a step may fit.
func (tx *txn) timedWork() error {
	for done := range stepSize {
		var err error
		if deadline, ok := tx.deadlines.first(); ok && time.Duration(deadline.at) <= tx.elapsed {
			err = tx.try(func() error { return tx.timeOut(tx.leases[deadline.id()]) })
		} else if expiry, ok := tx.expiries.first(); ok && expiry.at <= tx.now {
			err = tx.try(func() error { return tx.expire(expiry.id()) })
		} else {
			tx.behind = false
			return nil
		}
		if err != nil && done == 0 {
			return err
		} else if err != nil {
			break
		}
	}
	tx.behind = true
	return nil
}

func (s *Store) runScheduler() {
	var nextYield time.Time
	for s.sleep(s.wakeUp.timer) {
		var next []entry
		var failure error
		s.easeTightness()
		err := s.transact(ownWritten, func(tx *txn) error {
			tx.wakeUp.at = forever
			if tx.sweep(); tx.behind {
				failure = tx.timedWork() // the sweep stands, since it frees space
				next = tx.nextToExpire()
			}
			return nil
		})
		err = cmp.Or(err, failure)
		nextYield = giveWay(nextYield)
		s.prefetch(next)
		if err != nil && !s.pauseAfter("timed work", err) {
			return
		}
	}
}

// giveWay lets those who wait for the lock wake, or the next step would take it first. In a busy
// process that takes long, so it does nothing before a time, and returns the next such time.
func giveWay(notBefore time.Time) time.Time {
	start := time.Now()
	if start.Before(notBefore) {
		return notBefore
	}
	runtime.Gosched()
	return time.Now().Add(4 * time.Since(start))
}

func (tx *txn) nextToExpire() (next []entry) {
	for m := range tx.expiries.ascend(firstMark) {
		if m.at > tx.now || len(next) == stepSize {
			break
		}
		next = append(next, entry{})
		tx.messages.get(m.id(), &next[len(next)-1])
	}
	return next
}

func (s *Store) runFlusher() {
	for s.sleep(s.flushUp.timer) {
		s.mu.Lock()
		s.flushUp.at = forever
		due := s.unconfirmed > s.synced
		s.mu.Unlock()
		if due {
			_ = s.flush() // a failed fsync stops the store, and a failed write has its own callers
		}
	}
}

// pauseAfter reports a failure of background work, and whether to try again.
func (s *Store) pauseAfter(work string, err error) bool { return s.Err() == nil && s.pause(work, err) }

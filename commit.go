package dueq

import (
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// The commit path. Operations append records to the open commit under Store.mu,
// and then wait outside it. There is no writer goroutine: the first caller to
// need a write or an fsync does it for everyone, so a lone caller pays one of
// each and nothing more.
//
// Invariants:
//   - The state is the log, then the commit being written, then the open one.
//   - If a write fails, both of those commits are taken back, newest first.
//   - Locks are taken in the order largeMu, syncMu, writeMu, mu. Nothing is
//     written or synced under mu.
//   - synced <= written, and a message is delivered only if its blocks lie
//     before index.visible, which follows synced (written, under SyncEvery).
type pipeline struct {
	open    *commit
	writing *commit // or nil

	largeMu sync.Mutex // the line in which large arrivals wait

	writeMu sync.Mutex
	written int64 // log positions

	syncMu        sync.Mutex
	synced        int64
	round         *round // the next fsync, once someone has asked for it
	syncing       bool
	expected      int32     // callers likely to join the next round
	gatherUntil   time.Time // how long it is worth waiting for them
	writtenIDs    ID        // the ID limit as of written
	syncedIDLimit ID

	unconfirmed int64 // the end of the last commit for which no caller awaits an fsync
	fsyncs      Histogram
	failure     error // set for good by a failed fsync
}

// A commit is the records that go into one frame of the log.
type commit struct {
	position  int64
	firstID   ID   // nextID when it was opened
	admits    bool // it brings in new messages, so it must leave the reserve alone
	unchecked bool // it must leave the reserve's floor alone, if the disk turns out to be full
	*buffers

	done atomic.Bool
	err  error // why it was taken back; valid once done
}

type buffers struct {
	frame   []byte
	undos   []undo
	effects []func()
}

var commitBuffers = sync.Pool{New: func() any { return new(buffers) }}

func (c *commit) empty() bool { return len(c.frame) == frameHeaderSize }

// grow makes room for n more bytes. It doubles, where append would copy large bodies five times over.
func (c *commit) grow(n int) {
	if len(c.frame)+n > cap(c.frame) {
		c.frame = slices.Grow(c.frame, len(c.frame)+n+frameSlack)
	}
}

// frameSlack is room for the records that follow a large body, to save copying it again.
const frameSlack = 4 << 10

// end returns the log position after the commit's records.
func (c *commit) end() int64 {
	if c.empty() {
		return c.position
	}
	return c.position + int64(len(c.frame))
}

// A round is one fsync and the callers who share it.
type round struct {
	callers       atomic.Int32
	written, done chan struct{}
	err           error
}

// A ticket is what a caller has to wait for. The zero value is nothing.
type ticket struct {
	commit *commit
	round  *round
	leads  bool
	rides  bool // it needs only the round's write
}

func (s *Store) openCommit(position int64) {
	s.open = &commit{position: position, firstID: s.nextID, buffers: commitBuffers.Get().(*buffers)}
	s.open.frame = beginFrame(s.open.frame)
}

const largeArrival, crowdedCommit = 8 << 10, 1 << 20

// lineUp waits until the open commit can take size bytes of new messages, and keeps other large
// ones back until leave is called. Or many callers would fill buffers of any size, and hold up the rest.
func (s *Store) lineUp(size int64) (leave func()) {
	if size < largeArrival {
		return func() {}
	}
	s.largeMu.Lock()
	s.mu.Lock()
	c, crowded := s.open, len(s.open.frame) >= crowdedCommit
	s.mu.Unlock()
	if crowded {
		s.write(c) // a failed write is its own callers' concern
	}
	return sync.OnceFunc(s.largeMu.Unlock)
}

// join returns the ticket for the state as it is now.
func (s *Store) join(needs durability, changed bool) ticket {
	end := s.open.end()
	if needs == synced || needs == confirmed && s.opts.Sync.interval == 0 {
		if end == s.synced {
			return ticket{commit: s.commitWithEffects()}
		}
		t := s.joinRound()
		t.round.callers.Add(1)
		return t
	}
	if changed {
		s.unconfirmed = end
	} else if needs <= ownWritten || end == s.written {
		return ticket{commit: s.commitWithEffects()}
	}
	if needs == unhurried && s.round != nil && !s.syncing {
		// This also moves a consumer's work into the fsync, when the processors have nothing else to do.
		// It is not for a caller whom the round may be waiting for, as one between Receive and Ack is.
		return ticket{commit: s.open, round: s.round, rides: true}
	}
	return ticket{commit: s.open}
}

// commitWithEffects returns the open commit if effects would otherwise be left waiting in it.
func (s *Store) commitWithEffects() *commit {
	if len(s.open.effects) > 0 && s.open.empty() {
		return s.open
	}
	return nil
}

func (s *Store) joinRound() ticket {
	t := ticket{commit: s.open, leads: s.round == nil}
	if t.leads {
		s.round = &round{written: make(chan struct{}), done: make(chan struct{})}
	}
	t.round = s.round
	return t
}

func (s *Store) await(t ticket) error {
	switch {
	case t.commit == nil:
		return nil
	case t.round == nil:
		s.write(t.commit)
		return t.commit.err
	case t.rides:
		<-t.round.written
		return t.commit.err
	case t.leads:
		s.lead(t.round)
	default:
		<-t.round.done
	}
	if t.commit.err != nil {
		return t.commit.err
	}
	return t.round.err
}

// lead writes and syncs for everyone who joins r before it starts.
func (s *Store) lead(r *round) {
	defer close(r.done)
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	s.gather(r)

	s.mu.Lock()
	s.round, s.syncing = nil, true
	last := s.open
	s.mu.Unlock()
	s.write(last)
	close(r.written)

	s.mu.Lock()
	upTo, idLimit, failure := s.written, s.writtenIDs, s.failure
	needed := upTo > s.synced
	s.mu.Unlock()
	start := time.Now()
	if needed && failure == nil {
		failure = s.log.sync()
	}
	end := time.Now()

	s.mu.Lock()
	defer s.mu.Unlock()
	s.syncing = false
	if failure != nil {
		s.fail(failure)
	}
	// A failure seen through the library's descriptor meanwhile counts too.
	if needed && s.failure != nil {
		r.err = s.outcomeUnknown()
		return
	}
	if needed {
		s.fsyncs.observe(end.Sub(start))
	}
	s.synced, s.syncedIDLimit = upTo, idLimit
	s.reveal(upTo)
	s.expected = r.callers.Load()
	if s.round != nil {
		s.expected += s.round.callers.Load()
	}
	s.gatherUntil = end.Add(min(end.Sub(start), longestGather))
}

// gather lets the callers that the last round released catch up. Without it,
// busy callers settle into two halves that take turns, and each fsync serves
// half as many. The wait is never longer than the fsync that it saves.
func (s *Store) gather(r *round) {
	for range mostGatherYields {
		if r.callers.Load() >= s.expected || !time.Now().Before(s.gatherUntil) {
			return
		}
		runtime.Gosched()
	}
}

const (
	longestGather    = time.Millisecond
	mostGatherYields = 10_000 // for a clock that stands still
)

// write returns once c has been written or taken back.
func (s *Store) write(c *commit) {
	if c.done.Load() {
		return
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if !c.done.Load() {
		s.mu.Lock()
		s.writeOpenAndUnlock()
	}
}

// writeOpenAndUnlock writes the open commit. The caller holds writeMu and mu.
func (s *Store) writeOpenAndUnlock() {
	c := s.open
	c.frame = endFrame(c.frame)
	s.writing = c
	s.openCommit(c.end())
	refusal, idLimit, durable := s.failure, s.idLimit, s.synced
	floor, target := s.reserveFloor(), s.reserveTarget()
	s.mu.Unlock()

	var err error
	if refusal == nil && !c.empty() {
		sealFrame(c.frame, s.salt, c.position, durable)
		err = s.appendToLog(c, floor, target)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	s.writing = nil
	switch {
	case refusal != nil:
		s.takeBack(c, refusal, refusal)
	case isSyncError(err):
		s.fail(err)
		s.takeBack(c, s.outcomeUnknown(), s.failure)
	case err != nil:
		s.takeBack(c, diskError(err), diskError(err))
	default:
		s.finishWrite(c, idLimit)
	}
	s.considerCompaction()
}

func (s *Store) finishWrite(c *commit, idLimit ID) {
	s.logBytes += c.end() - c.position
	s.written, s.writtenIDs = c.end(), idLimit
	if s.opts.Sync.interval > 0 {
		s.reveal(s.written)
	}
	for _, effect := range c.effects {
		effect()
	}
	c.recycle()
	c.done.Store(true)
}

// takeBack undoes a commit that could not be written, and the open one that built on it.
func (s *Store) takeBack(failed *commit, err, openErr error) {
	failed.err, s.open.err = err, openErr
	for _, c := range []*commit{s.open, failed} {
		s.unwind(c, savepoint{frame: frameHeaderSize, nextID: c.firstID})
		c.done.Store(true)
	}
	s.openCommit(s.written)
	s.unconfirmed = min(s.unconfirmed, s.written)
	s.behind = true // leave timed work to the scheduler, which waits between tries
	s.rearm()
}

func (c *commit) recycle() {
	clear(c.undos)
	clear(c.effects)
	c.undos, c.effects = c.undos[:0], c.effects[:0]
	commitBuffers.Put(c.buffers)
	c.buffers = nil
}

// fail stops the store for good: after a failed fsync, the kernel may have
// dropped the pages, and a second fsync would report success.
func (s *Store) fail(cause error) {
	if s.failure != nil {
		return
	}
	s.failure = fmt.Errorf("dueq: the store must be reopened: %w", cause)
	s.stopDelivering()
	s.released.reach()
	s.logLater(slog.LevelError, "dueq: storage failed; refusing writes until reopened", slog.Any("error", cause))
}

func (s *Store) outcomeUnknown() error { return errorf(ErrOutcomeUnknown, "%w", s.failure) }

// flush makes durable all that has been written, and what is waiting to be unless
// that fails. It does not count as a caller whom later rounds wait for.
func (s *Store) flush() error {
	s.mu.Lock()
	if s.open.end() == s.synced {
		s.mu.Unlock()
		return nil
	}
	t := s.joinRound()
	s.mu.Unlock()
	_ = s.await(t) // a failed write is its own callers' concern
	return t.round.err
}

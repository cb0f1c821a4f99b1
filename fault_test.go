package dueq

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/disk"
)

// A fault fails some of the disk operations, counting from the start.
type fault struct {
	from, length int
	err          error
	calls        atomic.Int64
}

func (f *fault) hook(op disk.Op, path string, do func() error) error {
	isSync := op == disk.OpSync || op == disk.OpSyncDir
	if n := int(f.calls.Add(1)); n < f.from || n >= f.from+f.length || n > f.from && op != disk.OpWrite {
		if isSync {
			return nil
		}
		return do()
	}
	if op == disk.OpWrite {
		f.failWrite(path, do)
	}
	return &fs.PathError{Op: string(op), Path: path, Err: f.err}
}

// failWrite writes nothing, a part, or everything but fails to start the next segment.
func (f *fault) failWrite(path string, do func() error) {
	before, _ := listLog(filepath.Dir(path))
	was, err := os.Stat(path)
	if err != nil || f.from%3 == 0 || do() != nil {
		return
	}
	after, _ := listLog(filepath.Dir(path))
	if n := len(after.indexes); n > 0 && len(before.indexes) > 0 && after.indexes[n-1] != before.indexes[len(before.indexes)-1] {
		_ = os.Remove(filepath.Join(filepath.Dir(path), segmentName(after.indexes[n-1])))
	}
	if now, err := os.Stat(path); err == nil && f.from%3 == 1 {
		_ = os.Truncate(path, (was.Size()+now.Size())/2)
	}
}

func TestAFaultAtEveryPoint(t *testing.T) {
	for i := range uint64(effort(1, 10)) {
		seed := baseSeed(t) + i
		from := 1
		for more := true; more && !t.Failed(); from++ {
			for _, f := range []*fault{{length: 1, err: syscall.EIO}, {length: 25, err: pick(seeded(uint64(from)), syscall.EIO, syscall.ENOSPC)}} {
				f.from = from
				t.Run(fmt.Sprintf("seed %d call %d+%d", seed, from, f.length), func(t *testing.T) {
					synctest.Test(t, func(t *testing.T) { runWithFault(t, seed, f) })
				})
				more = int(f.calls.Load()) >= from
			}
		}
		require.Greater(t, from, 100, "points tried")
	}
}

// runWithFault checks that an error means that nothing was stored, then or after a crash.
func runWithFault(t *testing.T, seed uint64, f *fault) {
	dir := filepath.Join(t.TempDir(), "store")
	now := time.Now() // the wall clock stands still, so that only operations change the state
	opts := &Options{fs: disk.FS{Hook: f.hook}, segmentSize: 512, Logger: slog.New(slog.DiscardHandler), Now: func() time.Time { return now }}
	s, err := Open(dir, opts)
	if err != nil {
		require.ErrorIs(t, err, f.err)
		recovers(t, dir, now, []string{""})
		return
	}
	defer s.Close()
	w, state := &workload{Store: s, rng: seeded(seed)}, ""
	ops := w.setUp()
	for range 45 {
		if len(ops) == 0 {
			op, _ := w.next()
			ops = append(ops, op)
		}
		err := ops[0]()
		if !isAnswer(err) && s.Err() == nil {
			require.Equal(t, state, dump(t, s), "after %v", err)
			require.NotErrorIs(t, err, ErrOutcomeUnknown)
			pass(retryPause)
			continue
		}
		ops = ops[1:]
		if synctest.Wait(); s.Err() != nil {
			failedForGood(t, s, f, err, state)
			return
		}
		state = dump(t, s)
	}
	checkInvariants(t, s)
	recovers(t, readImage(t, dir).write(t, t.TempDir()), now, []string{state})
	if s.Close() == nil {
		require.NoError(t, errorOf(Verify(bg, dir)))
	}
}

func failedForGood(t *testing.T, s *Store, f *fault, opErr error, before string) {
	require.ErrorIs(t, s.Err(), f.err)
	err := errorOf(s.Queue("new", nil))
	require.ErrorIs(t, err, f.err)
	require.NotErrorIs(t, err, ErrOutcomeUnknown, "nothing of this one was written")
	require.Error(t, s.Close())

	got, err := dumpDir(t, s.dir, s.opts.Now())
	require.NoError(t, err)
	if !isAnswer(opErr) && !strings.Contains(opErr.Error(), ErrOutcomeUnknown.Error()) {
		require.Equal(t, before, got, "after %v", opErr)
	}
	recovers(t, s.dir, s.opts.Now(), []string{got})
}

// A gate stands before the log's syncs or writes, and can hold or fail them.
type gate struct {
	op disk.Op
	mu sync.Mutex
	on func() error
}

func (g *gate) set(on func() error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.on = on
}

func (g *gate) install(o *Options) {
	o.fs.Hook = func(op disk.Op, path string, do func() error) error {
		g.mu.Lock()
		on := g.on
		g.mu.Unlock()
		if op == g.op && on != nil && strings.Contains(path, logDir) {
			if err := on(); err != nil {
				return err
			}
		}
		return do()
	}
}

func ackAll(context.Context, *Delivery) error { return nil }

func TestFailedFsyncStopsTheStoreUntilItIsReopened(t *testing.T) {
	g := &gate{op: disk.OpSync}
	inBubble(t, func(t *testing.T, f *fixture) {
		q, result := f.q("q"), make(chan error, 1)
		q.send("confirmed", Message{Delay: time.Hour})
		go func() { result <- q.Consume(bg, ackAll, nil) }()
		synctest.Wait()
		g.set(func() error { return syscall.EIO })
		require.ErrorIs(t, errorOf(q.Enqueue(bg, Message{})), ErrOutcomeUnknown)
		g.set(nil)

		require.ErrorIs(t, <-result, syscall.EIO)
		require.ErrorIs(t, f.Err(), syscall.EIO)
		require.ErrorIs(t, errorOf(q.Enqueue(bg, Message{})), syscall.EIO)
		assert.Zero(t, q.Stats().Delivered)
		require.ErrorIs(t, f.Close(), syscall.EIO)
		f.openAt(f.dir)
		assert.Contains(t, f.q("q").listed(nil), "confirmed")
	}, g.install)
}

func TestNothingIsDeliveredOrReportedBeforeItIsDurable(t *testing.T) {
	g, syncing, release := &gate{op: disk.OpSync}, make(chan struct{}), make(chan struct{})
	f := newFixture(t, g.install)
	q := f.q("q")
	q.send("early")
	var durable atomic.Bool
	g.set(func() error {
		g.set(nil)
		close(syncing)
		<-release
		durable.Store(true)
		return nil
	})
	var wg sync.WaitGroup
	wg.Go(func() { q.send("a", Message{Key: "k"}) })
	<-syncing
	q.expect("early") // does not wait for somebody else's fsync
	wg.Go(func() {
		_, err := q.Receive(bg)
		assert.NoError(t, err)
		assert.True(t, durable.Load(), "delivered")
	})
	wg.Go(func() {
		assert.True(t, q.send("b", Message{Key: "k"}).Duplicate)
		assert.True(t, durable.Load(), "reported as a duplicate")
	})
	require.Eventually(t, func() bool {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.watchers == 1 && f.round != nil && f.round.callers.Load() == 1
	}, time.Minute, time.Millisecond)
	close(release)
	wg.Wait()
}

func TestCallersShareAnFsync(t *testing.T) {
	const callers = 20
	g, syncs := &gate{op: disk.OpSync}, 0
	f := newFixture(t, g.install)
	q := f.q("q")
	g.set(func() error {
		syncs++
		assert.Eventually(t, func() bool { return q.Stats().Total == callers }, time.Minute, time.Millisecond)
		return nil
	})
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() { q.send("a") })
	}
	wg.Wait()
	assert.LessOrEqual(t, syncs, 2)
}

func TestLargeMessagesDoNotPileUpInOneCommit(t *testing.T) {
	const callers, size = 64, crowdedCommit / 2
	f := newFixture(t)
	q, body := f.q("q"), strings.Repeat("x", size)
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() { q.send(body) })
	}
	wg.Wait()
	for _, g := range f.segments.all() {
		assert.Less(t, g.size, int64(defaultSegmentSize+crowdedCommit+2*size))
	}
	f.crash()
	assert.Equal(t, callers, f.q("q").Stats().Ready)
}

func TestALargeMessageIsNotInDoubtForTheCommitThatItWaitedFor(t *testing.T) {
	g := &gate{op: disk.OpSyncDir}
	f := newFixture(t, g.install)
	q := f.q("q")
	q.send("sets IDs aside")
	f.syncMu.Lock() // as an fsync would
	first := make(chan error)
	go func() { first <- errorOf(q.Enqueue(bg, Message{Body: make([]byte, defaultSegmentSize)})) }()
	require.Eventually(t, func() bool { return q.Stats().Total == 2 }, time.Minute, time.Millisecond)
	g.set(func() error { return syscall.EIO })
	_, err := q.Enqueue(bg, Message{Body: make([]byte, largeArrival)})
	f.syncMu.Unlock()
	assert.ErrorIs(t, err, syscall.EIO)
	assert.NotErrorIs(t, err, ErrOutcomeUnknown)
	assert.ErrorIs(t, <-first, ErrOutcomeUnknown)
}

func TestConsumeRidesOutFailingWrites(t *testing.T) {
	g := &gate{op: disk.OpWrite}
	inBubble(t, func(t *testing.T, f *fixture) {
		q, runs := f.q("q"), 0
		q.sendAll("a", "b")
		stop := q.consume(ConsumeOptions{}, func(context.Context, *Delivery) error {
			if runs++; runs == 1 {
				g.set(func() error { return syscall.EIO })
			}
			return nil
		})
		pass(time.Minute)
		assert.Equal(t, [3]int{0, 1, 1}, q.depths())
		g.set(nil)
		pass(time.Minute)
		require.NoError(t, stop())
		assert.Equal(t, []int{2, 0}, []int{runs, q.Stats().Total})
	}, g.install)
}

func TestAFailedFsyncIsTheAnswerToEveryLaterOne(t *testing.T) {
	g := &gate{op: disk.OpSync}
	f := newFixture(t, g.install)
	q := f.q("q")
	g.set(func() error {
		g.set(nil) // the kernel tells only the first who asks
		return syscall.EIO
	})
	require.Error(t, f.log.sync())
	require.ErrorIs(t, errorOf(q.Enqueue(bg, Message{})), ErrOutcomeUnknown)
}

func TestFlushIsNotFailedBySomebodyElsesWrite(t *testing.T) {
	g := &gate{op: disk.OpWrite}
	inBubble(t, func(t *testing.T, f *fixture) {
		f.mu.Lock()
		require.NoError(t, errorOf(f.tx.declare("unwritten", nil)))
		f.mu.Unlock()
		g.set(func() error { return syscall.EIO })
		require.NoError(t, f.flush())
		g.set(nil)
		assert.Empty(t, f.Queues())
	}, g.install)
}

func TestSweepDoesNotSpinBehindAnFsync(t *testing.T) {
	g := &gate{op: disk.OpSync}
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.send("a")
		release := make(chan struct{})
		g.set(func() error {
			<-release
			return nil
		})
		go func() { assert.NoError(t, errorOf(q.Purge(bg))) }()
		synctest.Wait() // which would never return if it did
		close(release)
		synctest.Wait()
		assert.Len(t, f.bins, 2)
	}, g.install)
}

func TestFailedDeletionOfASegmentIsTriedAgain(t *testing.T) {
	g := &gate{op: disk.OpRemove}
	inBubble(t, func(t *testing.T, f *fixture) {
		g.set(func() error { return syscall.EBUSY })
		for range 30 {
			f.q("q").send(strings.Repeat("x", 1000))
			f.q("q").drain()
		}
		g.set(nil)
		pass(time.Minute)
		assert.Less(t, dirSize(t, f.segments.dir), int64(8<<10))
	}, g.install, smallSegments)
}

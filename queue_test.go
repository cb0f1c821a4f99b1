package dueq

import (
	"context"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/disk"
)

// restarts are the ways in which a store can come to be opened again.
var restarts = map[string]func(*fixture){
	"running": func(*fixture) {},
	"reopen":  (*fixture).reopen,
	"crash":   (*fixture).crash,
}

// acrossRestarts runs a test three times. Where it calls restart, the store goes on, is reopened, or crashes.
func acrossRestarts(t *testing.T, test func(t *testing.T, f *fixture, restart func())) {
	for name, restart := range restarts {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, f *fixture) { test(t, f, func() { restart(f) }) })
		})
	}
}

func TestDeliversInDueOrderAndNeverEarly(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		f.q("q").send("m1", Message{Delay: 6 * time.Second})
		f.q("q").send("m2")
		f.q("q").send("m3", Message{DeliverAt: time.Now().Add(2 * time.Second)})
		restart()
		q := f.q("q")
		assert.Equal(t, [3]int{2, 1, 0}, q.depths())
		q.expectAfter(0, "m2")
		q.expectAfter(2*time.Second, "m3")
		q.expectAfter(4*time.Second, "m1")
	})
}

func TestEqualAndPastDueTimesKeepEnqueueOrder(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.send("a")
		past := q.send("b", Message{DeliverAt: time.Date(1200, 1, 1, 0, 0, 0, 0, time.UTC)})
		q.send("c", Message{Delay: math.MinInt64})
		assert.Equal(t, time.Now(), past.DeliverAt)
		assert.Equal(t, []string{"a", "b", "c"}, q.drain())
	})
}

func TestDeliveryShowsTheMessage(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		body, headers, sent := []byte("body"), map[string]string{"a": "1", "": "\x00\xff"}, time.Now()
		r, err := f.q("q").Enqueue(bg, Message{Body: body, Headers: headers, Delay: time.Minute, TTL: time.Hour, Key: "k", RoutingKey: "r"})
		require.NoError(t, err)
		assert.Equal(t, Receipt{ID: 1, Queue: "q", DeliverAt: sent.Add(time.Minute)}, r)
		body[0], headers["a"] = 'X', "changed"
		restart()

		d := f.q("q").expectAfter(time.Minute, "body")
		assert.Equal(t, &Delivery{
			Message: Message{
				Body: []byte("body"), Headers: map[string]string{"a": "1", "": "\x00\xff"},
				DeliverAt: r.DeliverAt, TTL: time.Hour, Key: "k", RoutingKey: "r",
			},
			ID: 1, Queue: "q", EnqueuedAt: sent, Attempt: 1, claim: d.claim,
		}, d)
		d.Body[0] = 'Y'
		require.NoError(t, d.Requeue(bg, 0))
		f.q("q").expect("body")
	})
}

func TestBadMessagesAreRefusedByName(t *testing.T) {
	tooManyHeaders := map[string]string{}
	for i := range maxHeaders + 1 {
		tooManyHeaders[fmt.Sprint(i)] = ""
	}
	for _, c := range []struct {
		m    Message
		kind error
		text string
	}{
		{Message{DeliverAt: time.Date(2263, 1, 1, 0, 0, 0, 0, time.UTC)}, ErrInvalid, "2262"},
		{Message{DeliverAt: time.Unix(math.MaxInt64, 0)}, ErrInvalid, "2262"},
		{Message{Delay: math.MaxInt64}, ErrInvalid, "2262"},
		{Message{TTL: math.MaxInt64}, ErrInvalid, "TTL"},
		{Message{TTL: 60}, ErrInvalid, "nanoseconds"},
		{Message{TTL: -time.Second}, ErrInvalid, "negative"},
		{Message{Delay: 1, DelayLevel: 1}, ErrInvalid, "Delay and DelayLevel"},
		{Message{Replace: true}, ErrInvalid, "needs a Key"},
		{Message{Body: make([]byte, 1<<20), Key: "k"}, ErrTooLarge, "MaxMessageSize"},
		{Message{Key: strings.Repeat("k", maxKeyLength+1)}, ErrTooLarge, "Key"},
		{Message{RoutingKey: strings.Repeat("k", maxRoutingKeyLength+1)}, ErrTooLarge, "RoutingKey"},
		{Message{Headers: tooManyHeaders}, ErrTooLarge, "headers"},
	} {
		inBubble(t, func(t *testing.T, f *fixture) {
			_, err := f.q("q").EnqueueBatch(bg, []Message{{}, c.m})
			require.ErrorIs(t, err, c.kind)
			require.ErrorContains(t, err, c.text)
			assert.Zero(t, f.q("q").Stats(), "a batch is all or nothing")
		}, func(o *Options) { o.MaxMessageSize = 1 << 20 })
	}
}

func TestBatchLimits(t *testing.T) {
	q := newFixture(t).q("q")
	receipts, err := q.EnqueueBatch(bg, nil)
	require.NoError(t, err)
	assert.Empty(t, receipts)

	ms := make([]Message, maxBatchLength+1)
	_, err = q.EnqueueBatch(bg, ms)
	require.ErrorIs(t, err, ErrTooLarge)

	shared := make([]byte, defaultMessageSize)
	for i := range 65 {
		ms[i].Body = shared
	}
	_, err = q.EnqueueBatch(bg, ms[:65])
	require.ErrorIs(t, err, ErrTooLarge)
}

func TestLargestMessageNeedsAFewTimesItsSize(t *testing.T) {
	f := newFixture(t)
	q, body := f.q("q"), strings.Repeat("x", defaultMessageSize)
	m := Message{Body: []byte(body)}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := q.Enqueue(bg, m)
	require.NoError(t, err)
	d, err := q.Receive(bg)
	require.NoError(t, err)
	require.NoError(t, d.Reject(bg, nil))
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(8*len(body)))
	f.crash()
	assert.Equal(t, []string{body}, f.q("q").letters().drain())
}

func TestEndedContextStoresNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		ctx, cancel := context.WithTimeout(bg, time.Minute)
		defer cancel()
		q := f.q("q")
		_, err := q.Receive(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		_, err = q.Enqueue(ctx, Message{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		q.send("a")
		require.NoError(t, q.expect("a").Ack(ctx), "settling ignores the context")
		assert.Zero(t, q.Stats().Total)
	})
}

func TestClockStepForwardIsNoticedWithinASecond(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.send("due", Message{Delay: time.Hour})
		f.q("ttl").send("stale", Message{TTL: time.Hour})
		time.AfterFunc(time.Minute, func() { f.stepClock(2 * time.Hour) })
		start := time.Now()
		_, err := q.Receive(bg)
		require.NoError(t, err)
		assert.WithinRange(t, time.Now(), start.Add(time.Minute), start.Add(time.Minute+time.Second))
		f.q("ttl").letters().expect("stale")
	})
}

func TestClockStepBackHidesAndReordersNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.send("held")
		held := q.expect("held")
		q.send("a", Message{Delay: 100 * time.Millisecond})
		q.send("late", Message{Delay: time.Minute})
		pass(200 * time.Millisecond) // nobody sees a fall due
		f.stepClock(-time.Hour)
		q.send("b")
		q.send("soon", Message{Delay: time.Minute})
		f.stepClock(-time.Hour)
		q.send("c")
		require.NoError(t, held.Requeue(bg, 0))

		assert.Equal(t, [3]int{2, 4, 0}, q.depths())
		assert.Equal(t, []string{"held", "a", "b", "c"}, q.drain())
		q.expectAfter(time.Hour+time.Minute, "soon")
	})
}

func TestRestartAfterAWrongClockHidesNoLaterMessage(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		f.stepClock(365 * 24 * time.Hour)
		f.q("q").send("from next year")
		f.stepClock(-365 * 24 * time.Hour)
		f.q("q").send("today")
		f.reopen()
		f.q("q").expect("today")
	})
}

func TestIdleStoreWritesNothingAndWakesOnceASecond(t *testing.T) {
	var readings atomic.Int64
	frozen := time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	inBubble(t, func(t *testing.T, f *fixture) {
		for i := range 50 {
			q := f.q(fmt.Sprint(i))
			q.send("x", Message{Delay: time.Duration(1 + i*int(time.Hour)), TTL: time.Hour})
			q.consumeToTheEnd(bg, 4, ackAll)
		}
		pass(10 * time.Second)
		files, before := readImage(t, f.dir), readings.Load()
		pass(100 * time.Second)
		assert.LessOrEqual(t, readings.Load()-before, int64(110))
		assert.Equal(t, files, readImage(t, f.dir))
	}, func(o *Options) {
		o.Now = func() time.Time {
			readings.Add(1)
			return frozen
		}
	})
}

func TestOverflow(t *testing.T) {
	for _, c := range []struct {
		mode       Overflow
		err        error
		kept, dead []string
	}{
		{DropHead, nil, []string{"b", "c", "later"}, []string{"a"}},
		{RejectPublish, ErrQueueFull, []string{"a", "later"}, nil},
		{RejectPublishDLX, ErrQueueFull, []string{"a", "later"}, []string{"b", "c"}},
	} {
		for _, cfg := range []QueueConfig{{MaxLength: 3, Overflow: c.mode}, {MaxBytes: 7, Overflow: c.mode}} {
			t.Run(fmt.Sprint(c.mode, cfg.MaxLength, cfg.MaxBytes), func(t *testing.T) {
				acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
					q := f.q("q", cfg)
					q.send("later", Message{Delay: time.Hour})
					q.send("a")
					_, err := q.EnqueueBatch(bg, messages("b", "c"))
					require.ErrorIs(t, err, c.err)
					restart()
					assert.Equal(t, c.kept, f.q("q").listed(nil))
					assert.Equal(t, c.dead, f.q("q").letters().listed(&ListOptions{Reason: MaxLen}))
				})
			})
		}
	}
}

func TestLimitsSpareWhatConsumersHoldOrReturn(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{MaxLength: 1, MaxBytes: 4})
		q.send("a")
		a := q.expect("a")
		q.send("b")
		require.NoError(t, a.Requeue(bg, 0))
		_, err := q.Enqueue(bg, Message{Body: []byte("never")})
		require.ErrorIs(t, err, ErrTooLarge)
		assert.Equal(t, []string{"a", "b"}, q.listed(nil))
		q.send("c")
		assert.Equal(t, []string{"a", "b"}, q.letters().drain())
	})
}

func TestAllEvictionsShareTheCommitOfTheirEnqueue(t *testing.T) {
	var armed atomic.Bool
	var atFirstSync image
	f := newFixture(t, func(o *Options) {
		o.fs.Hook = func(op disk.Op, path string, do func() error) error {
			if op == disk.OpSync && armed.CompareAndSwap(true, false) {
				atFirstSync = readImage(t, filepath.Dir(filepath.Dir(path)))
			}
			return do()
		}
	})
	const excess = 5 * stepSize
	f.q("q").sendAll(append(slices.Repeat([]string{"old"}, excess), "kept")...)
	q := f.q("q", QueueConfig{MaxLength: 2})
	armed.Store(true)
	q.send("new")
	require.NoError(t, f.Close())

	f.openAt(atFirstSync.write(t, t.TempDir()))
	assert.Equal(t, []string{"kept", "new"}, f.q("q").listed(nil))
	assert.Equal(t, excess, f.q("q").Dead().Stats().Total)
}

func TestDeclaringAgainUpdatesInPlace(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		f.q("q").sendAll("a", "b")
		cfg := QueueConfig{
			MaxLength: 1, MaxBytes: 9, Overflow: RejectPublish, TTL: time.Second, MaxAttempts: Unlimited,
			Backoff: Steps(0, time.Minute), AckTimeout: Unlimited, DeadLetter: Discard, DedupWindow: time.Hour,
		}
		f.q("q", cfg)
		restart()
		pass(time.Minute)
		assert.Equal(t, cfg, f.q("q").Config())
		assert.Equal(t, []string{"a", "b"}, f.q("q").drain(), "neither the new limit nor the new TTL touches them")
	})
}

func TestBadConfigsAreRefusedAndCreateNothing(t *testing.T) {
	f := newFixture(t)
	for text, cfg := range map[string]QueueConfig{
		"MaxLength": {MaxLength: -1}, "MaxBytes": {MaxBytes: -1}, "Overflow": {Overflow: 3}, "TTL": {TTL: 60},
		"MaxAttempts": {MaxAttempts: -2}, "AckTimeout": {AckTimeout: 30}, "DedupWindow": {DedupWindow: -1},
		"at least one": {Backoff: Steps()}, "negative wait": {Backoff: Linear(-1, 1)}, "2262": {TTL: math.MaxInt64},
	} {
		_, err := f.Queue("q", &cfg)
		require.ErrorIs(t, err, ErrInvalid)
		require.ErrorContains(t, err, text)
	}
	for _, route := range []Route{{Exchange: "nowhere"}, {RoutingKey: "nowhere"}} {
		_, err := f.Queue("q", &QueueConfig{DeadLetter: route})
		require.ErrorIs(t, err, ErrNotFound)
	}
	for _, name := range []string{"", "q.dead", ".dead", strings.Repeat("n", maxNameLength+1)} {
		_, err := f.Queue(name, nil)
		require.ErrorIs(t, err, ErrInvalid)
	}
	_, err := f.Lookup("q")
	require.ErrorIs(t, err, ErrNotFound)
	assert.Empty(t, f.Queues())
}

func TestBadOptionsAreRefused(t *testing.T) {
	for _, opts := range []Options{
		{Sync: SyncEvery(-1)}, {MaxMessageSize: -1}, {MaxMessageSize: largestMessageSize + 1},
		{Now: func() time.Time { return time.Time{} }}, {DelayLevels: []time.Duration{}}, {DelayLevels: []time.Duration{-1}},
	} {
		_, err := Open(t.TempDir(), &opts)
		require.ErrorIs(t, err, ErrInvalid)
	}
	_, err := Open("", nil)
	require.ErrorIs(t, err, ErrInvalid)
}

func TestNamesAreData(t *testing.T) {
	f := newFixture(t)
	names := []string{"../../escape", "a/b", "CON", "Q", "q", "nul\x00\xff", "заказы", strings.Repeat("n", maxNameLength)}
	for _, name := range names {
		f.q(name).send(name)
	}
	f.reopen()
	for _, name := range names {
		f.q(name).expect(name)
		assert.Equal(t, name+".dead", f.q(name).Dead().Name())
	}
	for path := range readImage(t, filepath.Dir(f.dir)) {
		assert.Regexp(t, `^store/dueq\.[a-z]+(/(newest-)?\d+)?$`, path)
	}
}

func TestOneStoreHoldsADirectory(t *testing.T) {
	f := newFixture(t)
	f.q("q").send("a")
	before := readImage(t, f.dir)
	for _, opts := range []*Options{nil, {ReadOnly: true}} {
		_, err := Open(f.dir, opts)
		require.ErrorIs(t, err, ErrLocked)
	}
	assert.Equal(t, before, readImage(t, f.dir))
}

func TestFilesArePrivate(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no permission bits")
	}
	f := newFixture(t, smallSegments)
	f.q("q").send(strings.Repeat("x", 2000))
	require.NoError(t, f.Close())
	require.NoError(t, filepath.Walk(f.dir, func(path string, info fs.FileInfo, err error) error {
		assert.Zero(t, info.Mode().Perm()&0o077, path)
		return err
	}))
}

func TestReadOnlyChangesNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("q").send("held")
		f.q("q").send("stale", Message{TTL: time.Second})
		f.q("q").expect("held")
		dir := f.crashImage()
		before := readImage(t, dir)
		pass(time.Hour)

		s, err := Open(dir, &Options{ReadOnly: true})
		require.NoError(t, err)
		q, err := s.Queue("q", nil)
		require.NoError(t, err)
		assert.Equal(t, []string{"held", "stale"}, testQueue{q, t}.listed(nil))
		assert.Equal(t, [3]int{0, 1, 1}, testQueue{q, t}.depths())
		_, err = q.TryReceive(bg)
		require.ErrorIs(t, err, ErrInvalid)
		require.ErrorIs(t, q.Consume(bg, func(context.Context, *Delivery) error { return nil }, nil), ErrInvalid)
		require.NoError(t, s.Close())
		assert.Equal(t, before, readImage(t, dir))

		missing := filepath.Join(dir, "missing")
		_, err = Open(missing, &Options{ReadOnly: true})
		require.ErrorIs(t, err, ErrNotFound)
		_, err = os.Stat(missing)
		require.ErrorIs(t, err, fs.ErrNotExist)
	})
}

func TestCloseEndsCallsAndReleasesMessages(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{MaxAttempts: 1})
		q.send("a")
		held := q.expect("a")
		blocked := make(chan error)
		go func() {
			_, err := q.Receive(bg)
			blocked <- err
		}()
		synctest.Wait()
		require.NoError(t, f.Close())
		require.NoError(t, f.Close())

		require.ErrorIs(t, <-blocked, ErrClosed)
		require.ErrorIs(t, held.Ack(bg), ErrClosed)
		_, err := q.Enqueue(bg, Message{})
		require.ErrorIs(t, err, ErrClosed)
		_, err = f.Lookup("q")
		require.ErrorIs(t, err, ErrClosed)

		f.reopen()
		again := f.q("q").expect("a")
		assert.Equal(t, 1, again.Attempt)
		assert.True(t, again.Redelivered)
	})
}

func TestIDsAreNeverReused(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		first := f.q("q").send("a")
		f.q("q").drain()
		restart()
		assert.Greater(t, f.q("q").send("b").ID, first.ID)
	})
}

func TestStats(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q", QueueConfig{Backoff: Steps(time.Hour)})
		q.sendAll("acked", "retried", "rejected", "held", "ready")
		_, err := q.Cancel(bg, q.send("cancelled").ID)
		require.NoError(t, err)
		require.NoError(t, q.expect("acked").Ack(bg))
		require.NoError(t, q.expect("retried").Nack(bg, nil))
		require.NoError(t, q.expect("rejected").Reject(bg, nil))
		restart()
		pass(time.Minute)
		f.q("q").expect("held")
		pass(time.Second)
		assert.Equal(t, Stats{
			Delayed: 1, Ready: 1, Unacked: 1, Total: 3, Bytes: 12, OldestReady: 61 * time.Second, OldestUnacked: time.Second,
			Enqueued: 6, Delivered: 4, Acked: 1, Retried: 1, Cancelled: 1, Died: ByReason{Rejected: 1},
		}, f.q("q").Stats())
		assert.Equal(t, ByReason{Rejected: 1}, f.q("q").Dead().Stats().DeadLetters)
	})
}

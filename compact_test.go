package dueq

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// churn enqueues and acks n messages of 256 bytes, and returns the most that the directory held.
func churn(t testing.TB, f *fixture, n int) (peak int64) {
	q := f.q("churn")
	batch := slices.Repeat([]Message{{Body: make([]byte, 256)}}, 1000)
	var pending sync.WaitGroup
	stop := q.consume(ConsumeOptions{Workers: 64}, func(context.Context, *Delivery) error {
		pending.Done()
		return nil
	})
	for sent := 0; sent < n; sent += len(batch) {
		pending.Add(len(batch))
		require.NoError(t, errorOf(q.EnqueueBatch(bg, batch)))
		if pending.Wait(); sent%5000 == 0 {
			peak = max(peak, dirSize(t, f.dir))
		}
	}
	require.NoError(t, stop())
	return peak
}

func TestOneMessageDueNextYearPinsNothing(t *testing.T) {
	f := newFixture(t)
	f.q("churn").send("next year", Message{Delay: 365 * 24 * time.Hour})
	peak := churn(t, f, effort(300_000, 1_000_000))
	t.Logf("at most %d MB on disk", peak/1e6)
	assert.Less(t, dirSize(t, f.dir), int64(64e6))
	f.crash()
	assert.Equal(t, []string{"next year"}, f.q("churn").listed(nil))
}

func TestDiskStaysWithinTwiceTheLiveData(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		const slack = 16 << 10 // 16 segments, as 64 MB is of the real size
		q, body := f.q("q", QueueConfig{MaxAttempts: Unlimited, Backoff: Steps(0)}), strings.Repeat("x", 256)
		f.q("loop")
		f.q("wait", QueueConfig{TTL: time.Second, DeadLetter: Route{RoutingKey: "loop"}})
		loop := f.q("loop", QueueConfig{DeadLetter: Route{RoutingKey: "wait"}})
		loop.send("rejected for ever")
		q.send("retried for ever")
		var kept []string
		for i := range 3000 {
			id := q.send(fmt.Sprint(i, body), Message{Delay: 1000 * time.Hour}).ID
			if i%3 == 0 { // a survivor in every segment
				kept = append(kept, fmt.Sprint(i, body))
			} else {
				require.NoError(t, errorOf(q.Cancel(bg, id)))
			}
			require.NoError(t, q.expect("retried for ever").Nack(bg, nil))
			require.NoError(t, loop.expect("rejected for ever").Reject(bg, nil))
			if pass(time.Second); i%100 == 0 {
				require.Less(t, dirSize(t, f.dir)-3*spareBytes, int64(2*256*len(kept)+slack))
			}
		}
		f.crash()
		assert.Equal(t, kept, f.q("q").listed(&ListOptions{State: Delayed}))
		assert.Equal(t, 3001, f.q("q").expect("retried for ever").Attempt)
		assert.Equal(t, 3000, f.q("loop").expect("rejected for ever").Deaths[0].Count)
	}, smallSegments, noSyncs)
}

// drainScattered drains n messages in an order unrelated to the log's, and calls check once that has begun.
func drainScattered(t *testing.T, n, size int, delay func(place int) time.Duration, check func(*testing.T, *fixture)) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		for _, place := range seeded(baseSeed(t)).Perm(n) {
			q.send(strings.Repeat("x", size), Message{Delay: delay(place)})
		}
		stop := q.consume(ConsumeOptions{}, ackAll)
		check(t, f)
		require.NoError(t, stop())
	}, noSyncs, func(o *Options) { o.segmentSize = 16 << 10 })
}

func TestABacklogThatIsDrainingIsNotCopied(t *testing.T) {
	const n, size, gap = 2000, 1000, 70 * time.Millisecond
	drainScattered(t, n, size, func(place int) time.Duration { return time.Duration(place) * gap }, func(t *testing.T, f *fixture) {
		logEnd := func() int64 {
			all := f.segments.all()
			return all[len(all)-1].end()
		}
		before := logEnd()
		pass(n * gap)
		assert.Zero(t, f.q("q").Stats().Total)
		assert.Less(t, logEnd()-before, int64(n*size*2/5))
	})
}

func TestADrainThatTapersOffIsCopiedInTheEnd(t *testing.T) {
	const n, size, halfLife = 20_000, 200, drainTime / 3
	tapering := func(place int) time.Duration { return time.Duration(math.Log2(n/float64(n-place)) * float64(halfLife)) }
	drainScattered(t, n, size, tapering, func(t *testing.T, f *fixture) {
		least := int64(never)
		for range 45 {
			pass(10 * time.Second)
			least = min(least, dirSize(t, f.dir))
		}
		assert.Less(t, least, int64(n*size*3/4))
	})
}

func TestReadersFollowAMessageThatCompactionMoves(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.sendAll("a", "b", "gone", "c")
		var got []string
		for m, err := range q.List(bg, nil) {
			require.NoError(t, err)
			got = append(got, string(m.Body))
			_, _ = q.Cancel(bg, 3)
			compactEverything(t, f.Store)
		}
		assert.Equal(t, []string{"a", "b", "c"}, got)
	})
}

func TestCompactionCopiesOnlyTheBlocksThatASegmentHolds(t *testing.T) {
	f := newFixture(t, smallSegments, noSyncs)
	q := f.q("q")
	f.compacting.Lock()
	id := q.send("survivor", Message{Headers: headers}).ID
	q.send(strings.Repeat("x", 2<<10)) // fills the segment
	require.NoError(t, q.expect("survivor").Reject(bg, errBoom))
	q.drain()
	letter := func() (e entry) {
		f.mu.Lock()
		defer f.mu.Unlock()
		require.True(t, f.messages.get(id, &e))
		return e
	}
	before := letter()
	require.NoError(t, f.evacuate(victim{segment: f.segments.all()[0], ids: []ID{id}}))
	f.compacting.Unlock()
	assert.Equal(t, before.envelopeAt, letter().envelopeAt)
	assert.Greater(t, letter().bodyAt, before.envelopeAt)
	f.crash()
	assert.Equal(t, headers, f.q("q").letters().expect("survivor").Headers)
}

func TestOpenFilesAreBounded(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		const mostOpen = 20
		f.segments.mostOpen = mostOpen
		for range mostOpen + 10 {
			f.q("q").send(strings.Repeat("x", 1<<10))
		}
		synctest.Wait()
		assert.Len(t, f.q("q").listed(nil), mostOpen+10)
		assert.Len(t, f.segments.files, mostOpen)
	}, smallSegments, noSyncs)
}

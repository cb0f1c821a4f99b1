package dueq

import (
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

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

func TestExcessOverALoweredLimitGoesInSteps(t *testing.T) {
	const excess = 5 * stepSize
	for name, arrive := range map[string]func(*testing.T, *fixture){
		"enqueue": func(_ *testing.T, f *fixture) { f.q("q").send("new") },
		"publish": func(t *testing.T, f *fixture) {
			require.NoError(t, errorOf(f.Publish(bg, "", Message{Body: []byte("new"), RoutingKey: "q"})))
		},
		"dead letter": func(t *testing.T, f *fixture) {
			source := f.q("source", QueueConfig{DeadLetter: Route{RoutingKey: "q"}})
			source.send("new")
			require.NoError(t, source.expect("new").Reject(bg, nil))
			synctest.Wait()
		},
	} {
		t.Run(name, func(t *testing.T) {
			var watched atomic.Pointer[Queue]
			var steps []int // Now is called under the lock, as each transaction begins
			inBubble(t, func(t *testing.T, f *fixture) {
				f.q("q").sendAll(append(slices.Repeat([]string{"old"}, excess), "kept")...)
				q := f.q("q", QueueConfig{MaxLength: 2})
				watched.Store(q.Queue)
				arrive(t, f)
				watched.Store(nil)
				assert.Equal(t, []string{"kept", "new"}, q.listed(nil))
				assert.Len(t, q.letters().listed(&ListOptions{Reason: MaxLen}), excess)
				assert.GreaterOrEqual(t, len(slices.Compact(steps)), excess/stepSize)
			}, func(o *Options) {
				o.Now = func() time.Time {
					if q := watched.Load(); q != nil {
						steps = append(steps, q.bin.waiting)
					}
					return time.Now()
				}
			})
		})
	}
}

func TestEvictionsThatAnEnqueueCausesShareItsCommit(t *testing.T) {
	f := newFixture(t)
	q := f.q("q", QueueConfig{MaxBytes: 3 * stepSize})
	q.sendAll(slices.Repeat([]string{"s"}, 3*stepSize)...)
	large := Message{Body: make([]byte, 3*stepSize)}
	drafts, _, err := f.opts.prepare(nil, []Message{large})
	require.NoError(t, err)
	d := deposit{queues: []*Queue{q.Queue}, drafts: drafts, receipts: make([]Receipt, 1)}
	require.NoError(t, f.update(bg, d.run))
	assert.False(t, d.sheds)
	assert.Equal(t, 1, q.Stats().Total)
}

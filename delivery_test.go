package dueq

import (
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestADeliveryIsSettledOnce(t *testing.T) {
	settlers := map[string]func(*Delivery) error{
		"ack":     func(d *Delivery) error { return d.Ack(bg) },
		"nack":    func(d *Delivery) error { return d.Nack(bg, nil) },
		"requeue": func(d *Delivery) error { return d.Requeue(bg, 0) },
		"reject":  func(d *Delivery) error { return d.Reject(bg, nil) },
	}
	for _, first := range settlers {
		inBubble(t, func(t *testing.T, f *fixture) {
			f.q("q").send("a")
			d := f.q("q").expect("a")
			require.NoError(t, first(d))
			_, _ = f.q("q").TryReceive(bg) // a new delivery of the same message, if it came back
			before := dump(t, f.Store)
			for name, again := range settlers {
				require.ErrorIs(t, again(d), ErrStale, name)
				require.ErrorIs(t, again(new(Delivery)), ErrStale, name)
			}
			require.ErrorIs(t, d.Extend(bg, time.Hour), ErrStale)
			assert.Equal(t, before, dump(t, f.Store))
		})
	}
}

func TestNackWaitsByBackoffThenDies(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		id := f.q("q", QueueConfig{MaxAttempts: 4, Backoff: Steps(time.Second, time.Minute)}).send("a").ID
		for i, wait := range []time.Duration{0, time.Second, time.Minute, time.Minute} {
			d := f.q("q").expectAfter(wait, "a")
			assert.Equal(t, []any{id, i + 1, i > 0, time.Now()}, []any{d.ID, d.Attempt, d.Redelivered, d.DeliverAt})
			require.NoError(t, d.Nack(bg, fmt.Errorf("failure %d", i+1)))
			restart()
		}
		d := f.q("q").letters().expect("a")
		assert.Equal(t, []any{id, 1, false}, []any{d.ID, d.Attempt, d.Redelivered})
		assert.Equal(t, []Death{{
			Queue: "q", Reason: DeliveryLimit, Count: 1, Time: time.Now(), LastTime: time.Now(),
			RoutingKeys: []string{"q"}, Attempts: 4, Cause: "failure 4",
		}}, d.Deaths)
	})
}

func TestNoWaitKeepsThePlace(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{Backoff: Steps(0)})
		q.sendAll("a", "b", "c")
		a, b := q.expect("a"), q.expect("b")
		pass(time.Second)
		require.NoError(t, b.Nack(bg, nil))
		require.NoError(t, a.Requeue(bg, 0))
		assert.Equal(t, 1, q.expect("a").Attempt)
		assert.Equal(t, 2, q.expect("b").Attempt)
	})
}

func TestRetryAfterAndRequeue(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.send("a")
		require.NoError(t, q.expect("a").Nack(bg, fmt.Errorf("wrapped: %w", RetryAfter(nil, time.Hour))))
		d := q.expectAfter(time.Hour, "a")
		require.ErrorIs(t, d.Requeue(bg, math.MaxInt64), ErrInvalid)
		require.NoError(t, d.Requeue(bg, time.Minute))
		d = q.expectAfter(time.Minute, "a")
		assert.Equal(t, 2, d.Attempt)

		require.ErrorIs(t, RetryAfter(errBoom, 0), errBoom)
		require.NoError(t, d.Nack(bg, RetryAfter(errBoom, math.MaxInt64)))
		m, err := q.Get(bg, d.ID)
		require.NoError(t, err)
		assert.Equal(t, 2262, m.DeliverAt.Year(), "back-off saturates")
	})
}

func TestBackoffWaits(t *testing.T) {
	const s = time.Second
	assert.Equal(t, []time.Duration{2 * s, 4 * s, 5 * s, 5 * s},
		[]time.Duration{Linear(2*s, 5*s).wait(1), Linear(2*s, 5*s).wait(2), Linear(2*s, 5*s).wait(3), Linear(2*s, 5*s).wait(math.MaxInt32)})
	assert.Equal(t, forever, Linear(forever/2, forever).wait(3))
	for failures, most := range map[int]time.Duration{1: s, 2: 2 * s, 12: 2048 * s, 13: time.Hour, 64: time.Hour, 1000: time.Hour} {
		seen := map[time.Duration]bool{}
		for range 100 {
			wait := Backoff{}.wait(failures)
			require.True(t, most*3/4 <= wait && wait <= most, "%v after %d failures", wait, failures)
			seen[wait] = true
		}
		assert.Greater(t, len(seen), 90, "jitter")
	}
	assert.Equal(t, "Exponential(1s, 1h0m0s)", Backoff{}.String())
}

func TestAckDeadlineFollowsTheMonotonicClock(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{AckTimeout: time.Minute, Backoff: Steps(0)})
		q.send("a")
		first := q.expect("a")
		f.stepClock(24 * time.Hour)
		second := q.expectAfter(time.Minute, "a")
		require.ErrorIs(t, first.Ack(bg), ErrStale)
		assert.Equal(t, 2, second.Attempt)

		require.ErrorIs(t, second.Extend(bg, 0), ErrInvalid)
		require.ErrorIs(t, second.Extend(bg, math.MaxInt64), ErrInvalid)
		require.NoError(t, second.Extend(bg, time.Hour))
		third := q.expectAfter(time.Hour, "a")
		require.NoError(t, third.Extend(bg, time.Second))
		q.expectAfter(time.Second, "a")
	})
}

func TestEachWaitingReceiverGetsOneMessage(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q, got := f.q("q"), make([]string, 3)
		var wg sync.WaitGroup
		for i := range got {
			wg.Go(func() {
				if d, err := q.Receive(bg); assert.NoError(t, err) {
					got[i] = string(d.Body)
				}
			})
		}
		synctest.Wait()
		q.sendAll("a", "b", "c")
		wg.Wait()
		assert.ElementsMatch(t, []string{"a", "b", "c"}, got)
	})
}

func TestCauseIsCutAtACharacter(t *testing.T) {
	assert.Equal(t, strings.Repeat("€", 341), outcomeOf(reject, fmt.Errorf("%s", strings.Repeat("€", 1000))).cause)
	assert.Equal(t, "<nil>", outcomeOf(reject, (*CorruptError)(nil)).cause)
}

func TestCrashIsAFailedAttempt(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("q", QueueConfig{MaxAttempts: 3, Backoff: Steps(time.Minute)}).send("poison")
		for i, wait := range []time.Duration{0, 0, time.Minute} {
			d := f.q("q").expectAfter(wait, "poison")
			assert.Equal(t, []any{i + 1, i > 0}, []any{d.Attempt, d.Redelivered})
			f.crash()
		}
		death := f.q("q").letters().expect("poison").Deaths[0]
		assert.Equal(t, []any{DeliveryLimit, 3}, []any{death.Reason, death.Attempts})
	})
}

func TestMessagesOnTheirLastAttemptAfterACrashRunAlone(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("a", QueueConfig{MaxAttempts: 2}).sendAll("a1", "a2")
		f.q("b", QueueConfig{MaxAttempts: 9}).send("b1")
		f.q("a").expect("a1")
		f.q("a").expect("a2")
		f.q("b").expect("b1")
		f.crash()
		f.reopen()

		a1 := f.q("a").expect("a1")
		f.q("a").expectEmpty()
		f.q("b").expectEmpty()
		f.q("c").send("uninvolved")
		f.q("c").expect("uninvolved")
		require.NoError(t, a1.Ack(bg))

		b1 := f.q("b").expect("b1")
		time.AfterFunc(time.Second, func() { assert.NoError(t, b1.Ack(bg)) })
		f.q("a").expectAfter(time.Second, "a2")
	})
}

func TestRemovingAHeldBackMessageLetsTheNextOneGo(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("q", QueueConfig{MaxAttempts: 2}).sendAll("running", "held back", "next")
		f.q("q").expect("running")
		id := f.q("q").expect("held back").ID
		f.crash()
		q := f.q("q")
		q.expect("running")
		time.AfterFunc(time.Second, func() { assert.NoError(t, errorOf(q.Cancel(bg, id))) })
		q.expectAfter(time.Second, "next")
	})
}

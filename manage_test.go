package dueq

import (
	"context"
	"fmt"
	"maps"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestKeyIsHeldUntilTheMessageIsGone(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		receipts, err := f.q("q").EnqueueBatch(bg, []Message{{Body: []byte("a"), Key: "k"}, {Key: "k", Delay: time.Hour}})
		require.NoError(t, err)
		duplicate := Receipt{receipts[0].ID, "q", time.Now(), true}
		assert.Equal(t, duplicate, receipts[1])
		restart()
		q := f.q("q")
		d := q.expect("a")
		assert.Equal(t, duplicate, q.send("b", Message{Key: "k"}))
		assert.False(t, f.q("other").send("c", Message{Key: "k"}).Duplicate)
		require.NoError(t, d.Ack(bg))
		assert.False(t, q.send("d", Message{Key: "k"}).Duplicate)
	})
}

func TestDedupWindow(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		first := f.q("q", QueueConfig{DedupWindow: time.Minute}).send("a", Message{Key: "k"})
		f.q("q").drain()
		restart()
		q := f.q("q")
		pass(time.Minute - 1)
		assert.Equal(t, Receipt{first.ID, "q", first.DeliverAt, true}, q.send("b", Message{Key: "k"}))
		_, err := q.CancelKey(bg, "k")
		require.ErrorIs(t, err, ErrNotFound)
		assert.Zero(t, q.Stats().Total)
		pass(1)
		assert.False(t, q.send("c", Message{Key: "k"}).Duplicate)
		q.drain()
		assert.False(t, q.send("d", Message{Key: "k", Replace: true}).Duplicate)
	})
}

func TestReplace(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{MaxLength: 2, MaxBytes: 8, Backoff: Steps(0)})
		old := q.send("v1", Message{Key: "k", Delay: time.Hour})
		q.send("other", Message{Delay: time.Hour})
		assert.NotEqual(t, old.ID, q.send("v2", Message{Key: "k", Replace: true}).ID)
		_, err := q.Enqueue(bg, Message{Body: []byte("large"), Key: "k", Replace: true})
		require.ErrorIs(t, err, ErrQueueFull, "it may neither evict nor break the limit")

		v2 := q.expect("v2")
		q.send("v3", Message{Key: "k", Replace: true})
		require.NoError(t, v2.Nack(bg, nil))
		v3 := q.expect("v3")
		q.send("v4", Message{Key: "k", Replace: true})
		require.NoError(t, v3.Ack(bg))
		assert.True(t, q.send("v5", Message{Key: "k"}).Duplicate, "the ack of a replaced message frees no key")

		q.expect("v4")
		q.send("v6", Message{Key: "k", Replace: true})
		f.crash()
		assert.Equal(t, []string{"v6", "other"}, f.q("q").listed(nil))
		assert.Zero(t, f.q("q").Dead().Stats().Total)
	})
}

func TestHandlerThatEnqueuesItsOwnKeyReplacesIt(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q, runs := f.q("q"), 0
		q.send("tick", Message{Key: "k"})
		stop := q.consume(ConsumeOptions{}, func(ctx context.Context, d *Delivery) error {
			runs++
			assert.True(t, q.send("not with its context", Message{Key: d.Key}).Duplicate)
			_, err := q.Enqueue(ctx, Message{Key: d.Key, Delay: time.Minute})
			return err
		})
		pass(3 * time.Minute)
		require.NoError(t, stop())
		assert.Equal(t, 4, runs)
		assert.Equal(t, [3]int{1, 0, 0}, q.depths())
	})
}

func TestCancel(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q")
		held, waiting := q.send("held"), q.send("waiting", Message{Key: "k", Delay: time.Hour})
		d := q.expect("held")
		_, err := f.q("other").Cancel(bg, held.ID)
		require.ErrorIs(t, err, ErrNotFound)

		got, err := q.Cancel(bg, held.ID)
		require.NoError(t, err)
		assert.Equal(t, Cancelled{held.ID, true}, got)
		require.ErrorIs(t, d.Nack(bg, nil), ErrStale)
		got, err = q.CancelKey(bg, "k")
		require.NoError(t, err)
		assert.Equal(t, Cancelled{waiting.ID, false}, got)
		restart()

		for _, key := range []string{"k", ""} {
			_, err = f.q("q").CancelKey(bg, key)
			require.ErrorIs(t, err, ErrNotFound)
		}
		assert.Zero(t, f.q("q").Stats().Total+f.q("q").Dead().Stats().Total)
	})
}

func TestReschedule(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q")
		sooner := q.send("sooner", Message{Delay: time.Hour})
		q.send("later", Message{Key: "k"})
		q.send("ready")
		require.NoError(t, q.Reschedule(bg, sooner.ID, time.Now().Add(-time.Hour)))
		require.NoError(t, q.RescheduleKey(bg, "k", time.Now().Add(time.Minute)))
		require.ErrorIs(t, q.RescheduleKey(bg, "k", time.Now().AddDate(300, 0, 0)), ErrInvalid)
		restart()
		q = f.q("q")
		q.expect("ready")
		q.expect("sooner")
		require.ErrorIs(t, q.Reschedule(bg, sooner.ID, time.Now()), ErrNotFound, "it is not waiting")
		q.expectAfter(time.Minute, "later")
	})
}

func TestPurge(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q")
		q.send("held", Message{Key: "held"})
		d := q.expect("held")
		q.send("delayed", Message{Key: "k", Delay: time.Hour, TTL: time.Second})
		q.sendAll(make([]string, 10*stepSize)...)
		n, err := q.Purge(bg)
		require.NoError(t, err)
		assert.Equal(t, 10*stepSize+1, n)
		assert.Equal(t, [3]int{0, 0, 1}, q.depths())
		require.NoError(t, d.Requeue(bg, 0))
		restart()

		q = f.q("q")
		assert.True(t, q.send("x", Message{Key: "held"}).Duplicate)
		assert.False(t, q.send("new", Message{Key: "k"}).Duplicate)
		pass(2 * time.Hour)
		assert.Equal(t, []string{"held", "new"}, q.drain())
		assert.Zero(t, q.Dead().Stats().Total)
		assert.Zero(t, f.messages.len, "the purged messages have been swept up")
	})
}

func TestDeleteQueue(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q")
		require.NoError(t, f.DeclareExchange(bg, "x", Fanout))
		require.NoError(t, f.Bind(bg, Binding{"x", "q", ""}))
		f.q("source", QueueConfig{DeadLetter: Route{RoutingKey: "q"}}).send("orphan")
		q.sendAll("dead", "held")
		require.NoError(t, q.expect("dead").Reject(bg, nil))
		d, blocked := q.expect("held"), make(chan error)
		for range 2 {
			go func() {
				_, err := q.Receive(bg)
				blocked <- err
			}()
		}
		synctest.Wait()
		require.ErrorIs(t, f.DeleteQueue(bg, "q.dead"), ErrInvalid)
		require.NoError(t, f.DeleteQueue(bg, "q"))

		require.ErrorIs(t, <-blocked, ErrNotFound)
		require.ErrorIs(t, <-blocked, ErrNotFound)
		require.ErrorIs(t, d.Ack(bg), ErrStale)
		_, err := q.Enqueue(bg, Message{})
		require.ErrorIs(t, err, ErrNotFound)
		restart()

		require.NoError(t, f.q("source").expect("orphan").Reject(bg, nil))
		f.q("source").letters().expect("orphan")
		assert.Len(t, f.Queues(), 1)
		assert.Empty(t, f.Exchanges()[0].Bindings)
		assert.Zero(t, f.q("q").Stats())
		assert.Zero(t, f.q("q").Dead().Stats())
	})
}

func TestPause(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		f.q("q").sendAll("a", "b")
		require.NoError(t, f.q("q").PauseFor(bg, 30*time.Second))
		restart()
		assert.Equal(t, time.Now().Add(30*time.Second), f.q("q").Stats().PausedUntil)
		require.NoError(t, f.q("q").expectAfter(30*time.Second, "a").Ack(bg))

		require.NoError(t, f.q("q").Pause(bg))
		restart()
		q := f.q("q", QueueConfig{MaxLength: 5})
		assert.True(t, q.Stats().Paused)
		time.AfterFunc(time.Hour, func() { assert.NoError(t, q.Resume(bg)) })
		assert.Equal(t, 1, q.expectAfter(time.Hour, "b").Attempt)
	})
}

func TestGetAndList(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.send("delayed", Message{Delay: time.Hour, TTL: time.Minute, Key: "k"})
		q.sendAll("unacked", "ready")
		q.expect("unacked")
		assert.Equal(t, []string{"unacked", "ready", "delayed"}, q.listed(nil))
		for _, state := range []State{Delayed, Ready, Unacked} {
			assert.Equal(t, []string{string(state)}, q.listed(&ListOptions{State: state}))
		}
		assert.Equal(t, []string{"", "", ""}, q.listed(&ListOptions{OmitBodies: true}))

		m, err := q.GetKey(bg, "k")
		require.NoError(t, err)
		assert.Equal(t, []any{Delayed, 7, time.Now().Add(61 * time.Minute)}, []any{m.State, m.Size, m.ExpiresAt})
		require.ErrorIs(t, m.Ack(bg), ErrStale)
		_, err = q.Get(bg, 99)
		require.ErrorIs(t, err, ErrNotFound)

		for _, bad := range []ListOptions{{State: "dead"}, {Reason: "bored"}, {After: "1-2-3"}} {
			var errs []error
			for _, err := range q.List(bg, &bad) {
				errs = append(errs, err)
			}
			require.Len(t, errs, 1)
			require.ErrorIs(t, errs[0], ErrInvalid)
		}
	})
}

func TestListResumesAfterACursorWhoseMessageIsGone(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		var bodies []string
		for i := range 3 * stepSize {
			bodies = append(bodies, fmt.Sprint(i))
		}
		f.q("q").sendAll(bodies...)
		var last *StoredMessage
		for m, err := range f.q("q").List(bg, nil) {
			require.NoError(t, err)
			if last = m; string(m.Body) == "99" {
				break
			}
		}
		_, err := f.q("q").Cancel(bg, last.ID)
		require.NoError(t, err)
		restart()
		assert.Equal(t, bodies[100:], f.q("q").listed(&ListOptions{After: last.Cursor}))
	})
}

func TestImportKeepsAMessagesPast(t *testing.T) {
	inBubble(t, func(t *testing.T, from *fixture) {
		q := from.q("q", QueueConfig{Backoff: Steps(time.Hour)})
		q.send("dead", Message{Key: "k", RoutingKey: "r", TTL: time.Hour})
		require.NoError(t, q.expect("dead").Reject(bg, errBoom))
		q.send("retried", Message{Key: "k", TTL: 5 * time.Hour, Headers: map[string]string{"a": "b"}})
		require.NoError(t, q.expect("retried").Nack(bg, nil))
		q.send("overdue")
		pass(time.Minute)

		to := newFixture(t)
		all := func(q testQueue) (ms []StoredMessage) {
			for m, err := range q.List(bg, nil) {
				require.NoError(t, err)
				m.ID, m.Cursor, m.lastExchange = 0, "", ""
				ms = append(ms, *m)
			}
			return ms
		}
		for _, name := range []string{"q", "q.dead"} {
			require.NoError(t, errorOf(to.q(name).Import(bg, all(from.q(name)))))
			assert.Equal(t, all(from.q(name)), all(to.q(name)))
		}
		require.NoError(t, errorOf(to.q("q").CancelKey(bg, "k")))
		require.NoError(t, errorOf(to.q("q.dead").RedriveAll(bg, nil)))
		m, err := to.q("q").GetKey(bg, "k")
		require.NoError(t, err)
		assert.Equal(t, "r", m.RoutingKey)

		for _, bad := range []StoredMessage{
			{DeadLetter: true}, {Delivery: Delivery{Attempt: -1}}, {Delivery: Delivery{Deaths: []Death{{Queue: "q", Reason: "bored"}}}},
		} {
			require.ErrorIs(t, errorOf(to.q("q").Import(bg, []StoredMessage{bad})), ErrInvalid)
		}
	})
}

func TestDueByAndLateness(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		for _, delay := range []time.Duration{0, time.Minute, time.Hour} {
			q.send("a", Message{Delay: delay})
		}
		assert.Equal(t, []int{1, 2, 3}, []int{q.DueBy(time.Time{}), q.DueBy(time.Now().Add(time.Minute)), q.DueBy(time.Now().AddDate(999, 0, 0))})
		pass(time.Second)
		q.expect("a")
		buckets := maps.Collect(q.Lateness().Buckets())
		assert.Equal(t, []any{1.0, uint64(0), uint64(1)}, []any{q.Lateness().Seconds, buckets[409600*time.Microsecond], buckets[1638400*time.Microsecond]})
		assert.InDelta(t, dirSize(t, f.dir), f.Stats().DiskBytes, 1000)
	})
}

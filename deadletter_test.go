package dueq

import (
	"encoding/json"
	"fmt"
	"runtime/debug"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTTLRunsFromTheFirstDueTime(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q", QueueConfig{TTL: time.Hour, Backoff: Steps(24 * time.Hour)})
		q.send("retried", Message{TTL: 2 * time.Minute})
		require.NoError(t, q.expect("retried").Nack(bg, nil))
		q.send("queue's", Message{TTL: 2 * time.Hour})
		q.send("delayed", Message{Delay: 10 * time.Minute, TTL: time.Minute})
		moved := q.send("rescheduled", Message{TTL: time.Minute})
		require.NoError(t, q.Reschedule(bg, moved.ID, time.Now().Add(20*time.Minute)))
		restart()

		dead := f.q("q").letters()
		dead.expectAfter(2*time.Minute, "retried")
		d := dead.expectAfter(9*time.Minute, "delayed")
		assert.Equal(t, []any{Expired, time.Minute, time.Duration(0)}, []any{d.Deaths[0].Reason, d.Deaths[0].OriginalTTL, d.TTL})
		dead.expectAfter(10*time.Minute, "rescheduled")
		require.NoError(t, d.Ack(bg))
		pass(39*time.Minute - 1)
		assert.Equal(t, 1, f.q("q").Stats().Total)
		pass(1)
		assert.Zero(t, f.q("q").Stats().Total)
	})
}

func TestUnackedMessageExpiresOnlyWhenItComesBack(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{TTL: time.Second})
		q.sendAll("acked", "returned")
		acked, returned := q.expect("acked"), q.expect("returned")
		pass(time.Minute)
		require.NoError(t, acked.Ack(bg))
		require.NoError(t, returned.Requeue(bg, 0))
		assert.Equal(t, []string{"returned"}, q.letters().listed(&ListOptions{Reason: Expired}))
	})
}

func TestManyExpireAtOnceInTheirOrder(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		const n = 5 * stepSize
		ms, want := make([]Message, n), make([]string, n)
		for i := range ms {
			ms[i], want[n-1-i] = Message{Body: fmt.Append(nil, i), TTL: time.Duration(n-i) * time.Second}, fmt.Sprint(i)
		}
		q := f.q("q")
		_, err := q.EnqueueBatch(bg, ms)
		require.NoError(t, err)
		f.stepClock(time.Hour)
		pass(time.Second)
		assert.Equal(t, want, q.letters().listed(nil))
	})
}

func TestNoExpiredMessageIsDeliveredWhileExpiryLags(t *testing.T) {
	inBubble(t, func(_ *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{TTL: time.Second})
		q.sendAll(make([]string, 5*stepSize)...)
		f.stepClock(time.Hour)
		q.expectEmpty()
	})
}

func TestDeadLettersQueueInOrderOfDeath(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		q := f.q("q")
		q.sendAll("a", "b")
		a, b := q.expect("a"), q.expect("b")
		require.NoError(t, b.Reject(bg, nil))
		require.NoError(t, a.Reject(bg, nil))
		restart()
		f.q("q").letters().send("c")
		assert.Equal(t, []string{"b", "a", "c"}, f.q("q").letters().drain())
	})
}

func TestDeadQueueRetriesForEverAndDiscardsWhatDies(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q, dead := f.q("q"), f.q("q.dead", QueueConfig{TTL: time.Hour, Backoff: Steps(0)})
		assert.Same(t, q.Dead(), dead.Queue)
		assert.Same(t, dead.Queue, dead.Dead())
		q.sendAll("a", "b")
		require.NoError(t, q.expect("a").Reject(bg, nil))
		require.NoError(t, q.expect("b").Reject(bg, nil))
		for range 2 * defaultMaxAttempts {
			require.NoError(t, dead.expect("a").Nack(bg, nil))
		}
		require.NoError(t, dead.expect("a").Reject(bg, nil))
		pass(time.Hour)
		stats := dead.Stats()
		assert.Equal(t, []any{0, int64(2), ByReason{Rejected: 1, Expired: 1}}, []any{stats.Total, stats.Discarded, stats.Died})
	})
}

func TestDeathsMergeByQueueAndReason(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		work, start := f.q("work"), time.Now()
		f.q("wait", QueueConfig{TTL: time.Minute, DeadLetter: Route{RoutingKey: "work"}})
		f.q("work", QueueConfig{DeadLetter: Route{RoutingKey: "wait"}})
		work.send("a", Message{TTL: time.Hour, Key: "k"})
		d := work.expect("a")
		_, died := d.FirstDeath()
		assert.False(t, died)
		for i := range 3 {
			require.NoError(t, d.Reject(bg, fmt.Errorf("try %d", i)))
			d = work.expectAfter(time.Minute, "a")
		}
		rejected := Death{
			Queue: "work", Reason: Rejected, Count: 3, Time: start, LastTime: start.Add(2 * time.Minute),
			RoutingKeys: []string{"work"}, OriginalTTL: time.Hour, Cause: "try 2",
		}
		assert.Equal(t, []Death{{
			Queue: "wait", Reason: Expired, Count: 3, Time: start.Add(time.Minute), LastTime: time.Now(), RoutingKeys: []string{"wait"},
		}, rejected}, d.Deaths)
		assert.Equal(t, "k", d.Key)
		assert.False(t, work.send("b", Message{Key: "k"}).Duplicate, "a dead letter shows its key but does not hold it")

		require.NoError(t, d.Reject(bg, nil))
		first, _ := f.q("wait").expect("a").FirstDeath()
		assert.Equal(t, []any{"work", 4}, []any{first.Queue, first.Count})
	})
}

func TestDeathJSON(t *testing.T) {
	at := time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)
	death := Death{"q", Expired, 2, at, at, "x", []string{"k"}, 1500 * time.Millisecond, 3, "why"}
	text, err := json.Marshal(death)
	require.NoError(t, err)
	assert.JSONEq(t, `{"queue": "q", "reason": "expired", "count": 2, "time": "2030-01-02T03:04:05Z", "last-time": "2030-01-02T03:04:05Z",
		"exchange": "x", "routing-keys": ["k"], "original-expiration": "1500", "attempts": 3, "cause": "why"}`, string(text))
	var back Death
	require.NoError(t, json.Unmarshal(text, &back))
	assert.Equal(t, death, back)
}

func TestOnDeadLetterHearsOfEachDeath(t *testing.T) {
	var heard []string
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("q", QueueConfig{MaxLength: 1}).send("a", Message{Key: "panics"})
		f.q("q").send("b", Message{Key: "b", TTL: time.Second})
		f.q("lossy", QueueConfig{DeadLetter: Discard}).send("c", Message{Key: "c", TTL: time.Minute})
		pass(time.Minute)
		assert.Equal(t, []string{"panics maxlen [q.dead]", "b expired [q.dead]", "c expired []"}, heard)
		assert.Equal(t, []string{"a", "b"}, f.q("q").letters().drain())
		assert.EqualValues(t, 1, f.q("lossy").Stats().Discarded)
	}, func(o *Options) {
		o.OnDeadLetter = func(l DeadLetter) {
			if heard = append(heard, fmt.Sprint(l.Key, " ", l.Death.Reason, " ", l.KeptIn)); l.Key == "panics" {
				panic("the store goes on")
			}
		}
	})
}

func TestRedrive(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		f.q("parked")
		q := f.q("q", QueueConfig{MaxLength: 2, MaxAttempts: 1, DeadLetter: Route{RoutingKey: "parked"}})
		id := q.send("a", Message{Key: "k", RoutingKey: "original"}).ID
		require.ErrorIs(t, q.Redrive(bg, id), ErrNotFound, "it never died")
		require.NoError(t, q.expect("a").Nack(bg, errBoom))
		restart()
		q, parked := f.q("q"), f.q("parked")
		letter := parked.expect("a")
		assert.Equal(t, "parked", letter.RoutingKey)

		q.send("rival", Message{Key: "k"})
		require.ErrorIs(t, parked.Redrive(bg, id), ErrKeyTaken)
		q.send("b")
		require.ErrorIs(t, parked.Redrive(bg, id), ErrQueueFull)
		require.NoError(t, q.expect("rival").Ack(bg))
		require.NoError(t, parked.Redrive(bg, id))
		require.ErrorIs(t, letter.Ack(bg), ErrStale)
		require.ErrorIs(t, parked.Redrive(bg, id), ErrNotFound)
		restart()

		assert.True(t, f.q("q").send("again", Message{Key: "k"}).Duplicate)
		f.q("q").expect("b")
		d := f.q("q").expect("a")
		assert.Equal(t, []any{id, 1, "original", 1}, []any{d.ID, d.Attempt, d.RoutingKey, len(d.Deaths)})
	})
}

func TestRedriveAll(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{TTL: time.Second})
		q.send("rejected")
		require.NoError(t, q.expect("rejected").Reject(bg, nil))
		q.send("x-taken", Message{Key: "k"})
		q.sendAll(strings.Split(strings.Repeat("x,y,", stepSize)+"x", ",")...)
		pass(time.Second)
		q.letters().send("x-never died")
		q.send("rival", Message{Key: "k", Delay: time.Hour})

		n, err := q.Dead().RedriveAll(bg, &RedriveFilter{Reason: Expired, Match: func(m *StoredMessage) bool { return m.Body[0] == 'x' }})
		require.ErrorIs(t, err, ErrKeyTaken)
		assert.Equal(t, stepSize+1, n)
		assert.Equal(t, ByReason{Rejected: 1, Expired: stepSize + 1}, q.Dead().Stats().DeadLetters)

		_, err = q.Purge(bg)
		require.NoError(t, err)
		n, err = q.Dead().RedriveAll(bg, nil)
		require.NoError(t, err)
		assert.Equal(t, stepSize+2, n)
		synctest.Wait()
		assert.Equal(t, []string{"x-never died"}, q.letters().listed(nil))
	})
}

func TestOverdueExpiriesHoldNoKeyAndNoRoom(t *testing.T) {
	for _, check := range []func(*testing.T, testQueue){
		func(t *testing.T, q testQueue) { assert.False(t, q.send("new", Message{Key: "last"}).Duplicate) },
		func(t *testing.T, q testQueue) {
			require.ErrorIs(t, q.RescheduleKey(bg, "last", time.Time{}), ErrNotFound)
		},
		func(_ *testing.T, q testQueue) { q.sendAll(make([]string, 20*stepSize)...) },
	} {
		inBubble(t, func(t *testing.T, f *fixture) {
			q := f.q("q", QueueConfig{TTL: time.Second, MaxLength: 20 * stepSize, Overflow: RejectPublish})
			q.sendAll(make([]string, 20*stepSize-1)...)
			q.send("old", Message{Key: "last"})
			f.stepClock(time.Hour)
			check(t, q)
		})
	}
}

func TestALoopInWhichAConsumerFailedIsNotCut(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		work := f.q("work")
		f.q("wait", QueueConfig{TTL: time.Minute, DeadLetter: Route{RoutingKey: "work"}})
		f.q("work", QueueConfig{TTL: time.Second, Backoff: Steps(time.Hour), DeadLetter: Route{RoutingKey: "wait"}}).send("a")
		require.NoError(t, work.expect("a").Nack(bg, nil))
		work.expectAfter(61*time.Second, "a")
	})
}

func TestEvictionsRoundALoopOfFullQueuesDoNotRecurse(t *testing.T) {
	const n = 5000
	f := newFixture(t)
	a := f.q("a")
	f.q("b", QueueConfig{MaxLength: n, DeadLetter: Route{RoutingKey: "a"}}).sendAll(make([]string, n)...)
	f.q("a", QueueConfig{MaxLength: n, DeadLetter: Route{RoutingKey: "b"}}).sendAll(make([]string, n)...)
	defer debug.SetMaxStack(debug.SetMaxStack(1 << 20))
	a.send("one too many")
	assert.Equal(t, 1, a.Dead().Stats().Total+f.q("b").Dead().Stats().Total)
}

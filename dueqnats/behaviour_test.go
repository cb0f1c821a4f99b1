package dueqnats_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
)

// One suite runs against both kinds of store. A server runs on the real clock,
// so these tests wait for what must happen and never for how long it takes.

var (
	bg      = context.Background()
	errBoom = errors.New("boom")
	quiet   = dueq.Options{Logger: slog.New(slog.DiscardHandler)}
)

const (
	short    = 300 * time.Millisecond
	patience = time.Minute
)

// An opener declares a queue, and returns it and its dead queue.
type opener func(name string, cfg *dueq.QueueConfig) (q, dead dueq.DelayQueue, err error)

func TestEmbeddedBehaviour(t *testing.T) {
	store, err := dueq.Open(t.TempDir(), &quiet)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	runSuite(t, openerOf(store.Queue))
}

func TestClusterBehaviour(t *testing.T) {
	runSuite(t, openerOf(join(t, startCluster(t)).Queue))
}

func openerOf[Q interface {
	dueq.DelayQueue
	Dead() Q
}](declare func(string, *dueq.QueueConfig) (Q, error),
) opener {
	return func(name string, cfg *dueq.QueueConfig) (dueq.DelayQueue, dueq.DelayQueue, error) {
		q, err := declare(name, cfg)
		if err != nil {
			return nil, nil, err
		}
		return q, q.Dead(), nil
	}
}

type subject struct {
	dueq.DelayQueue
	t *testing.T
}

func (q subject) send(body string, m dueq.Message) dueq.Receipt {
	q.t.Helper()
	m.Body = []byte(body)
	r, err := q.Enqueue(bg, m)
	require.NoError(q.t, err)
	return r
}

func (q subject) expect(body string) *dueq.Delivery {
	q.t.Helper()
	ctx, cancel := context.WithTimeout(bg, patience)
	defer cancel()
	d, err := q.Receive(ctx)
	require.NoError(q.t, err, body)
	require.Equal(q.t, body, string(d.Body))
	require.False(q.t, time.Now().Before(d.DeliverAt), "early")
	return d
}

func (q subject) settlesAt(delayed, ready, unacked int) {
	q.t.Helper()
	require.EventuallyWithT(q.t, func(t *assert.CollectT) {
		s := q.Stats()
		assert.Equal(t, []int{delayed, ready, unacked}, []int{s.Delayed, s.Ready, s.Unacked})
	}, patience, 10*time.Millisecond)
}

func (q subject) listed(opts *dueq.ListOptions) (bodies []string) {
	q.t.Helper()
	for m, err := range q.List(bg, opts) {
		require.NoError(q.t, err)
		bodies = append(bodies, string(m.Body))
	}
	return bodies
}

func (q subject) consume(workers int, h dueq.Handler) (stop func()) {
	ctx, cancel := context.WithCancel(bg)
	var running sync.WaitGroup
	running.Go(func() {
		assert.NoError(q.t, q.Consume(ctx, h, &dueq.ConsumeOptions{Workers: workers, ShutdownGrace: short}))
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// await fails the test that would otherwise hang.
func await(t *testing.T, events <-chan string) string {
	t.Helper()
	select {
	case event := <-events:
		return event
	case <-time.After(patience):
		require.FailNow(t, "nothing happened")
		return ""
	}
}

func errorOf[T any](_ T, err error) error { return err }

type behaviour struct {
	name   string
	config dueq.QueueConfig
	check  func(t *testing.T, q, dead subject)
}

func runSuite(t *testing.T, open opener) {
	for _, b := range suite {
		t.Run(b.name, func(t *testing.T) {
			t.Parallel()
			q, dead, err := open(b.name, &b.config)
			require.NoError(t, err)
			b.check(t, subject{q, t}, subject{dead, t})
		})
	}
}

var suite = []behaviour{
	{name: "a long delay holds up no short one", check: func(_ *testing.T, q, _ subject) {
		q.send("m1", dueq.Message{Delay: 6 * short})
		q.send("m2", dueq.Message{})
		q.send("m3", dueq.Message{Headers: map[string]string{"X-Delay": "600"}})
		q.expect("m2")
		q.expect("m3")
		q.expect("m1")
	}},
	{name: "any text comes through: *.> \x00\xff", check: func(t *testing.T, q, _ subject) {
		m := dueq.Message{
			Key: "*", RoutingKey: "a.> b\r\n", TTL: time.Hour,
			Headers: map[string]string{"Nats-Rollup": "all", "Nats-Schedule": "@every 1s", "a b\r\n\xff": " \x00 ", "": ""},
		}
		q.send("bystander", dueq.Message{Key: "k"})
		r := q.send("\x00\xff", m)
		require.ErrorIs(t, errorOf(q.CancelKey(bg, ">")), dueq.ErrNotFound)
		q.expect("bystander")
		d := q.expect("\x00\xff")
		m.Body, m.DeliverAt = d.Body, r.DeliverAt
		assert.Equal(t, []any{m, r.ID, q.Name(), 1, false}, []any{d.Message, d.ID, d.Queue, d.Attempt, d.Redelivered})
	}},
	{name: "bad messages are refused", check: func(t *testing.T, q, _ subject) {
		require.ErrorIs(t, errorOf(q.Enqueue(bg, dueq.Message{Headers: map[string]string{"x-delay": "soon"}})), dueq.ErrInvalid)
		require.ErrorIs(t, errorOf(q.Enqueue(bg, dueq.Message{Body: make([]byte, 17<<20)})), dueq.ErrTooLarge)
		require.ErrorIs(t, errorOf(q.EnqueueBatch(bg, []dueq.Message{{}, {TTL: 60}})), dueq.ErrInvalid)
		require.ErrorIs(t, errorOf(q.TryReceive(bg)), dueq.ErrEmpty)
	}},
	{name: "batch, stats and list", check: func(t *testing.T, q, _ subject) {
		require.NoError(t, errorOf(q.EnqueueBatch(bg, []dueq.Message{
			{Body: []byte("unacked")}, {Body: []byte("ready")}, {Body: []byte("delayed"), DelayLevel: 18},
		})))
		q.expect("unacked")
		q.settlesAt(1, 1, 1)
		for _, state := range []dueq.State{dueq.Delayed, dueq.Ready, dueq.Unacked} {
			assert.Equal(t, []string{string(state)}, q.listed(&dueq.ListOptions{State: state}))
		}
		for first, err := range q.List(bg, nil) {
			require.NoError(t, err)
			assert.Equal(t, []string{"ready", "delayed"}, q.listed(&dueq.ListOptions{After: first.Cursor}))
			break
		}
	}},
	{name: "a delivery is settled once", check: func(t *testing.T, q, _ subject) {
		q.send("a", dueq.Message{})
		d := q.expect("a")
		require.NoError(t, d.Ack(bg))
		require.ErrorIs(t, d.Nack(bg, nil), dueq.ErrStale)
		q.settlesAt(0, 0, 0)
	}},
	{"retry, death and redrive", dueq.QueueConfig{MaxAttempts: 2, Backoff: dueq.Steps(short)}, func(t *testing.T, q, dead subject) {
		id := q.send("a", dueq.Message{Key: "k"}).ID
		first := q.expect("a")
		first.Body[0] = 'X'
		require.NoError(t, first.Requeue(bg, 0))
		d, failed := q.expect("a"), time.Now()
		assert.Equal(t, []any{1, true}, []any{d.Attempt, d.Redelivered})
		require.NoError(t, d.Nack(bg, errBoom))
		d = q.expect("a")
		assert.GreaterOrEqual(t, time.Since(failed), short)
		require.NoError(t, d.Nack(bg, errBoom))

		letter := dead.expect("a")
		death := letter.Deaths[0]
		assert.Equal(t, []any{id, "k", 1, q.Name(), dueq.DeliveryLimit, 2, "boom"},
			[]any{letter.ID, letter.Key, letter.Attempt, death.Queue, death.Reason, death.Attempts, death.Cause})
		q.send("rival", dueq.Message{Key: "k"})
		require.ErrorIs(t, dead.Redrive(bg, id), dueq.ErrKeyTaken)
		require.NoError(t, q.expect("rival").Ack(bg))
		require.NoError(t, dead.Redrive(bg, id))
		require.ErrorIs(t, letter.Ack(bg), dueq.ErrStale)
		require.ErrorIs(t, q.Redrive(bg, id), dueq.ErrNotFound)

		require.NoError(t, q.expect("a").Reject(bg, nil))
		assert.Equal(t, []string{"a"}, dead.listed(&dueq.ListOptions{Reason: dueq.Rejected}))
		assert.Len(t, dead.expect("a").Deaths, 2)
	}},
	{"deadline and extend", dueq.QueueConfig{AckTimeout: 2 * short, Backoff: dueq.Steps(0)}, func(t *testing.T, q, _ subject) {
		q.send("a", dueq.Message{})
		late := q.expect("a")
		d := q.expect("a")
		require.NoError(t, d.Extend(bg, time.Hour))
		require.ErrorIs(t, late.Ack(bg), dueq.ErrStale)
		q.send("outlasts the deadline and the lease", dueq.Message{Delay: lease + 2*short})
		q.expect("outlasts the deadline and the lease")
		assert.Equal(t, 2, d.Attempt)
		require.NoError(t, d.Ack(bg))
	}},
	{"TTL with no consumer", dueq.QueueConfig{TTL: time.Hour}, func(t *testing.T, q, dead subject) {
		q.send("held", dueq.Message{TTL: 3 * short})
		held := q.expect("held")
		q.send("long", dueq.Message{})
		q.send("short", dueq.Message{TTL: 4 * short, Key: "k"})
		death := dead.expect("short").Deaths[0]
		assert.Equal(t, []any{dueq.Expired, 4 * short}, []any{death.Reason, death.OriginalTTL})
		q.settlesAt(0, 1, 1)
		assert.False(t, q.send("b", dueq.Message{Key: "k"}).Duplicate)
		require.NoError(t, held.Requeue(bg, 0))
		dead.expect("held")
	}},
	{"discard", dueq.QueueConfig{DeadLetter: dueq.Discard}, func(t *testing.T, q, dead subject) {
		q.send("a", dueq.Message{})
		require.NoError(t, q.expect("a").Reject(bg, nil))
		assert.Empty(t, append(q.listed(nil), dead.listed(nil)...))
	}},
	{"keys and replace", dueq.QueueConfig{Backoff: dueq.Steps(0)}, func(t *testing.T, q, _ subject) {
		first := q.send("v1", dueq.Message{Key: "k", Delay: time.Hour})
		first.Duplicate = true
		assert.Equal(t, first, q.send("dup", dueq.Message{Key: "k"}))
		q.send("v2", dueq.Message{Key: "k", Replace: true})
		v2 := q.expect("v2")
		assert.True(t, q.send("dup", dueq.Message{Key: "k"}).Duplicate)
		q.send("v3", dueq.Message{Key: "k", Replace: true})
		require.NoError(t, v2.Nack(bg, nil))
		v3 := q.expect("v3")
		q.send("v4", dueq.Message{Key: "k", Replace: true})
		require.NoError(t, v3.Ack(bg))
		assert.Equal(t, []string{"v4"}, q.listed(nil))
		require.NoError(t, q.expect("v4").Ack(bg))
		assert.False(t, q.send("v5", dueq.Message{Key: "k"}).Duplicate)
	}},
	{name: "a replaced holder can still be rejected", check: func(t *testing.T, q, dead subject) {
		q.send("old", dueq.Message{Key: "k"})
		old := q.expect("old")
		q.send("new", dueq.Message{Key: "k", Replace: true})
		require.NoError(t, q.expect("new").Ack(bg))
		require.NoError(t, old.Reject(bg, nil))
		dead.expect("old")
	}},
	{name: "of many who send one key, one wins", check: func(t *testing.T, q, _ subject) {
		var stored atomic.Int32
		var sending sync.WaitGroup
		for i := range 20 {
			sending.Go(func() {
				if !q.send(fmt.Sprint(i), dueq.Message{Key: "k", Delay: time.Duration(i%2) * time.Hour}).Duplicate {
					stored.Add(1)
				}
			})
		}
		sending.Wait()
		assert.EqualValues(t, 1, stored.Load())
		assert.Len(t, q.listed(nil), 1)
	}},
	{name: "cancel and reschedule", check: func(t *testing.T, q, _ subject) {
		held, waiting := q.send("held", dueq.Message{}), q.send("waiting", dueq.Message{Key: "w", Delay: time.Hour})
		d := q.expect("held")
		require.ErrorIs(t, q.Reschedule(bg, held.ID, time.Now()), dueq.ErrNotFound)
		for id, inFlight := range map[dueq.ID]bool{held.ID: true, waiting.ID: false} {
			got, err := q.Cancel(bg, id)
			require.NoError(t, err)
			assert.Equal(t, dueq.Cancelled{ID: id, InFlight: inFlight}, got)
		}
		require.ErrorIs(t, d.Nack(bg, nil), dueq.ErrStale)
		require.ErrorIs(t, errorOf(q.CancelKey(bg, "w")), dueq.ErrNotFound)

		q.send("later", dueq.Message{Key: "k"})
		sooner := q.send("sooner", dueq.Message{Delay: time.Hour})
		require.NoError(t, q.RescheduleKey(bg, "k", time.Now().Add(time.Hour)))
		require.NoError(t, q.Reschedule(bg, sooner.ID, time.Now().Add(short)))
		assert.Equal(t, sooner.ID, q.expect("sooner").ID)
		q.settlesAt(1, 0, 1)
	}},
	{"handler outcomes", dueq.QueueConfig{MaxAttempts: 2, Backoff: dueq.Steps(0)}, func(t *testing.T, q, dead subject) {
		for _, body := range []string{"ok", "error", "panic", strings.Repeat("large", 150_000)} {
			q.send(body, dueq.Message{})
		}
		defer q.consume(2, func(_ context.Context, d *dueq.Delivery) error {
			if string(d.Body) == "panic" {
				panic("oh no")
			} else if string(d.Body) != "ok" {
				return dueq.RetryAfter(errBoom, short)
			}
			return nil
		})()
		dead.settlesAt(0, 3, 0)
		q.settlesAt(0, 0, 0)
		assert.NotContains(t, dead.listed(nil), "ok")
	}},
	{name: "a handler schedules its own next run", check: func(t *testing.T, q, _ subject) {
		q.send("now", dueq.Message{Key: "k"})
		defer q.consume(1, func(ctx context.Context, d *dueq.Delivery) error {
			return errorOf(q.Enqueue(ctx, dueq.Message{Body: []byte("next"), Key: d.Key, Delay: time.Hour}))
		})()
		// A cluster's depths are not one snapshot, so they can look settled before the handler has run.
		require.Eventually(t, func() bool { return slices.Equal(q.listed(nil), []string{"next"}) }, patience, 10*time.Millisecond)
		q.settlesAt(1, 0, 0)
	}},
	{name: "a cancel that races with a delivery is not lost", check: func(t *testing.T, q, _ subject) {
		var running atomic.Int32
		defer q.consume(8, func(ctx context.Context, _ *dueq.Delivery) error {
			running.Add(1)
			defer running.Add(-1)
			<-ctx.Done()
			return ctx.Err()
		})()
		for range 50 {
			require.NoError(t, errorOf(q.Cancel(bg, q.send("a", dueq.Message{}).ID)))
		}
		require.Eventually(t, func() bool { return running.Load() == 0 }, patience, 10*time.Millisecond)
		assert.Empty(t, q.listed(nil))
	}},
	{"cancel and shutdown end handlers", dueq.QueueConfig{MaxAttempts: 1}, func(t *testing.T, q, _ subject) {
		started, ended := make(chan string, 3), make(chan string, 3)
		cancelled := q.send("cancelled", dueq.Message{})
		q.send("cut off", dueq.Message{})
		q.send("waits", dueq.Message{})
		stop := q.consume(2, func(ctx context.Context, d *dueq.Delivery) error {
			started <- string(d.Body)
			<-ctx.Done()
			ended <- string(d.Body)
			return ctx.Err()
		})
		defer stop()
		// A message is unacked before its handler starts, and if it is cancelled then, that never does.
		require.ElementsMatch(t, []string{"cancelled", "cut off"}, []string{await(t, started), await(t, started)})
		q.settlesAt(0, 1, 2)
		require.NoError(t, errorOf(q.Cancel(bg, cancelled.ID)))
		assert.Equal(t, []string{"cancelled", "waits"}, []string{await(t, ended), await(t, started)})
		q.settlesAt(0, 0, 2)
		stop()
		for m, err := range q.List(bg, nil) {
			require.NoError(t, err)
			assert.Equal(t, 1, m.Attempt)
		}
		q.settlesAt(0, 2, 0)
	}},
}

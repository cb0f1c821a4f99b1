package dueq

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestHandlerOutcomes(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{MaxAttempts: 1})
		q.sendAll("ok", "error", "panic", "goexit", "settles", "last")
		stop := q.consume(ConsumeOptions{}, func(ctx context.Context, d *Delivery) error {
			switch string(d.Body) {
			case "error":
				return errBoom
			case "panic":
				panic("oh no")
			case "goexit":
				runtime.Goexit()
			case "settles":
				assert.NoError(t, d.Reject(ctx, errBoom))
				assert.NoError(t, ctx.Err())
			}
			return nil
		})
		synctest.Wait()
		require.NoError(t, stop())

		assert.EqualValues(t, 2, q.Stats().Acked)
		for _, want := range [][2]string{
			{"error", "delivery_limit boom"}, {"panic", "delivery_limit panic: oh no"},
			{"goexit", "delivery_limit the handler called runtime.Goexit"}, {"settles", "rejected boom"},
		} {
			death := q.letters().expect(want[0]).Deaths[0]
			assert.Equal(t, want[1], fmt.Sprint(death.Reason, " ", death.Cause))
		}
		assert.Contains(t, f.logged.String(), "consume_test.go", "the panic's stack")
	})
}

func TestConsumeTakesOnlyWhatWorkersAreFreeFor(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q")
		q.sendAll("1", "2", "3", "4", "5")
		stop := q.consume(ConsumeOptions{Workers: 2}, func(context.Context, *Delivery) error {
			time.Sleep(time.Second)
			return nil
		})
		synctest.Wait()
		assert.Equal(t, [3]int{0, 3, 2}, q.depths())
		pass(time.Second)
		assert.Equal(t, [3]int{0, 1, 2}, q.depths())
		require.NoError(t, stop())
		assert.Equal(t, [3]int{0, 1, 0}, q.depths(), "running handlers finish, and no new one starts")
	})
}

func TestHandlerContextEnds(t *testing.T) {
	type key struct{}
	for name, c := range map[string]struct {
		end   func(f *fixture, id ID, stop context.CancelFunc)
		after time.Duration
		cause error
	}{
		"deadline": {func(*fixture, ID, context.CancelFunc) {}, time.Minute, errAckDeadline},
		"cancel":   {func(f *fixture, id ID, _ context.CancelFunc) { _, _ = f.q("q").Cancel(bg, id) }, 0, errCancelled},
		"delete":   {func(f *fixture, _ ID, _ context.CancelFunc) { _ = f.DeleteQueue(bg, "q") }, 0, errCancelled},
		"close":    {func(f *fixture, _ ID, _ context.CancelFunc) { _ = f.Close() }, 0, ErrClosed},
		"grace":    {func(_ *fixture, _ ID, stop context.CancelFunc) { stop() }, 5 * time.Second, errGraceOver},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, f *fixture) {
				q := f.q("q", QueueConfig{AckTimeout: time.Minute})
				id, start, ended := q.send("a").ID, time.Now(), make(chan error, 1)
				ctx, stop := context.WithCancel(context.WithValue(bg, key{}, "value"))
				defer stop()
				q.consumeToTheEnd(ctx, 1, func(ctx context.Context, _ *Delivery) error {
					assert.Equal(t, "value", ctx.Value(key{}))
					<-ctx.Done()
					ended <- context.Cause(ctx)
					return ctx.Err()
				})
				synctest.Wait()
				c.end(f, id, stop)
				require.ErrorIs(t, <-ended, c.cause)
				assert.Equal(t, c.after, time.Since(start))
			})
		})
	}
}

func TestHungHandlerKeepsItsWorkerAndIsLogged(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q, hang := f.q("q", QueueConfig{AckTimeout: time.Minute, Backoff: Steps(0)}), make(chan struct{})
		defer close(hang)
		q.send("a")
		stop := q.consume(ConsumeOptions{}, func(context.Context, *Delivery) error {
			<-hang
			return nil
		})
		pass(time.Hour)
		assert.Equal(t, [3]int{0, 1, 0}, q.depths())
		assert.Contains(t, f.logged.String(), "hangs on")
		require.NoError(t, stop())
	})
}

func TestWorkCutOffByAShutdownCostsNoAttempt(t *testing.T) {
	for name, c := range map[string]struct {
		shutDown func(f *fixture, stop func() error) error
		want     error
	}{
		"grace": {func(_ *fixture, stop func() error) error { return stop() }, nil},
		"close": {func(f *fixture, _ func() error) error { return f.Close() }, nil},
		"shutdown": {func(f *fixture, _ func() error) error {
			ctx, cancel := context.WithTimeout(bg, time.Minute)
			defer cancel()
			return f.Shutdown(ctx)
		}, context.DeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			inBubble(t, func(t *testing.T, f *fixture) {
				q, hang := f.q("q", QueueConfig{MaxAttempts: 1}), make(chan struct{})
				defer close(hang)
				q.sendAll("done", "heeds", "hangs")
				stop := q.consume(ConsumeOptions{Workers: 3}, func(ctx context.Context, d *Delivery) error {
					switch string(d.Body) {
					case "heeds":
						<-ctx.Done()
					case "hangs":
						<-hang
					}
					return ctx.Err()
				})
				synctest.Wait()
				require.ErrorIs(t, c.shutDown(f, stop), c.want)
				f.reopen()
				assert.Equal(t, 1, f.q("q").expect("heeds").Attempt)
				assert.Equal(t, 1, f.q("q").expect("hangs").Attempt)
				f.q("q").expectEmpty()
			})
		})
	}
}

func TestShutdownLetsHandlersFinishAndUseTheStore(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q, result := f.q("q"), make(chan error, 1)
		q.sendAll("a", "b")
		go func() {
			result <- q.Consume(bg, func(ctx context.Context, _ *Delivery) error {
				time.Sleep(time.Minute)
				_, err := q.Enqueue(ctx, Message{Body: []byte("next")})
				return err
			}, nil)
		}()
		synctest.Wait()
		require.NoError(t, f.Shutdown(bg))
		require.ErrorIs(t, <-result, ErrClosed)
		f.reopen()
		assert.Equal(t, []string{"b", "next"}, f.q("q").drain())
	})
}

func TestConsumeRefusesBadArguments(t *testing.T) {
	q, h := newFixture(t).q("q"), func(context.Context, *Delivery) error { return nil }
	require.ErrorIs(t, q.Consume(bg, nil, nil), ErrInvalid)
	require.ErrorIs(t, q.Consume(bg, h, &ConsumeOptions{Workers: -1}), ErrInvalid)
	require.ErrorIs(t, q.Consume(bg, h, &ConsumeOptions{ShutdownGrace: -1}), ErrInvalid)
}

func TestJSONRejectsWhatDoesNotDecode(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		type order struct{ ID int }
		q, got := f.q("q"), make(chan order, 2)
		q.sendAll(`{"id": "seven"}`, `{"id": 7}`)
		stop := q.consume(ConsumeOptions{}, JSON(func(_ context.Context, _ *Delivery, o order) error {
			got <- o
			return nil
		}))
		assert.Equal(t, order{7}, <-got)
		require.NoError(t, stop())
		death := q.letters().expect(`{"id": "seven"}`).Deaths[0]
		assert.Equal(t, Rejected, death.Reason)
		assert.Contains(t, death.Cause, "cannot unmarshal string")
	})
}

// This runs on the real clock, so that commits, deliveries and compaction truly overlap.
func TestConcurrentLoadDeliversEachMessageOnceAndLeaksNothing(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	for _, policy := range []SyncPolicy{{}, SyncEvery(time.Millisecond)} {
		const producers, each = 16, 300
		f := newFixture(t, func(o *Options) { o.Sync, o.segmentSize = policy, 8<<10 })
		q := f.q("q", QueueConfig{Backoff: Steps(time.Millisecond)})
		var seen [producers * each]atomic.Int32
		var pending, sending sync.WaitGroup
		pending.Add(len(seen))
		handle := func(_ context.Context, d *Delivery) error {
			var n int
			_, err := fmt.Sscan(string(d.Body), &n)
			assert.NoError(t, err)
			assert.False(t, time.Now().Before(d.DeliverAt))
			if n%7 == 0 && d.Attempt == 1 {
				return errBoom
			}
			assert.EqualValues(t, 1, seen[n].Add(1))
			pending.Done()
			return nil
		}
		stops := []func() error{q.consume(ConsumeOptions{Workers: 8}, handle), q.consume(ConsumeOptions{}, handle)}
		for p := range producers {
			sending.Go(func() {
				for n := p * each; n < (p+1)*each; n++ {
					_, err := q.Enqueue(bg, Message{Body: fmt.Append(nil, n), Delay: time.Duration(n%50) * time.Millisecond})
					assert.NoError(t, err)
				}
			})
		}
		sending.Wait()
		pending.Wait()
		for _, stop := range stops {
			require.NoError(t, stop())
		}
		assert.Zero(t, q.Stats().Total)
		require.NoError(t, f.Close())
	}
}

func TestHandlerKeepsItsDeadlineAfterItsDeliveryIsSettled(t *testing.T) {
	for _, settle := range []func(*Queue, *Delivery) error{
		func(_ *Queue, d *Delivery) error { return d.Ack(bg) },
		func(q *Queue, d *Delivery) error { return q.Redrive(bg, d.ID) },
	} {
		inBubble(t, func(t *testing.T, f *fixture) {
			f.q("q").send("a")
			require.NoError(t, f.q("q").expect("a").Reject(bg, nil))
			dead, start, ended := f.q("q").letters(), time.Now(), make(chan time.Duration, 1)
			dead.consumeToTheEnd(bg, 1, func(ctx context.Context, d *Delivery) error {
				assert.NoError(t, settle(dead.Queue, d))
				<-ctx.Done()
				ended <- time.Since(start)
				return nil
			})
			assert.Equal(t, defaultAckTimeout, <-ended)
		})
	}
}

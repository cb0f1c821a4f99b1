package dueqnats_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
)

const callers = 64

// A contender enqueues and consumes 256-byte messages on a three-node cluster.
type contender struct {
	enqueue func(delay time.Duration) error
	consume func(ctx context.Context, handled func()) error
}

func viaDueq(b *testing.B) contender {
	q, body := join(b, startCluster(b)).queue(b, "q", nil), make([]byte, 256)
	return contender{
		func(delay time.Duration) error { return errorOf(q.Enqueue(bg, dueq.Message{Body: body, Delay: delay})) },
		func(ctx context.Context, handled func()) error {
			return q.Consume(ctx, func(context.Context, *dueq.Delivery) error {
				handled()
				return nil
			}, &dueq.ConsumeOptions{Workers: callers})
		},
	}
}

// viaJetStream does the same work with plain calls: a publish that is safe to
// repeat, a schedule for each delay, and an ack that the server confirms.
func viaJetStream(b *testing.B) contender {
	conn, err := startCluster(b).Connect()
	require.NoError(b, err)
	b.Cleanup(conn.Close)
	js, err := jetstream.New(conn)
	require.NoError(b, err)
	stream, err := js.CreateStream(bg, jetstream.StreamConfig{
		Name: "q", Subjects: []string{"q.>"}, Retention: jetstream.WorkQueuePolicy, Replicas: 3, AllowMsgSchedules: true,
	})
	require.NoError(b, err)
	consumer, err := stream.CreateConsumer(bg, jetstream.ConsumerConfig{Durable: "workers", FilterSubject: "q.ready"})
	require.NoError(b, err)
	body := make([]byte, 256)
	return contender{
		func(delay time.Duration) error {
			m, id := &nats.Msg{Subject: "q.ready", Data: body, Header: nats.Header{}}, nuid.Next()
			if delay > 0 {
				m.Header.Set(jetstream.ScheduleHeader, "@at "+time.Now().Add(delay).UTC().Format(time.RFC3339Nano))
				m.Header.Set(jetstream.ScheduleTargetHeader, m.Subject)
				m.Subject = "q.delayed." + id
			}
			return errorOf(js.PublishMsg(bg, m, jetstream.WithMsgID(id)))
		},
		func(ctx context.Context, handled func()) error {
			messages, err := consumer.Messages(jetstream.PullMaxMessages(callers))
			if err != nil {
				return err
			}
			context.AfterFunc(ctx, messages.Stop)
			work := make(chan jetstream.Msg)
			go func() {
				defer close(work)
				for m, err := messages.Next(); err == nil; m, err = messages.Next() {
					work <- m
				}
			}()
			together(func() {
				for m := range work {
					handled()
					assert.NoError(b, m.DoubleAck(bg))
				}
			})
			return nil
		},
	}
}

func together(work func()) {
	var wg sync.WaitGroup
	for range callers {
		wg.Go(work)
	}
	wg.Wait()
}

func (c contender) fill(b *testing.B, delay time.Duration) {
	var sent atomic.Int64
	together(func() {
		for sent.Add(1) <= int64(b.N) {
			assert.NoError(b, c.enqueue(delay))
		}
	})
}

// drain returns when the last message reaches its handler.
func (c contender) drain(b *testing.B) {
	ctx, cancel := context.WithCancel(bg)
	var handled atomic.Int64
	var consuming sync.WaitGroup
	b.Cleanup(consuming.Wait)
	consuming.Go(func() {
		assert.NoError(b, c.consume(ctx, func() {
			if handled.Add(1) == int64(b.N) {
				cancel()
			}
		}))
	})
	<-ctx.Done()
}

// Run it with a fixed count, such as -benchtime 20000x: each try starts a cluster.
func BenchmarkThroughput(b *testing.B) {
	for _, w := range []struct {
		name string
		run  func(*testing.B, contender)
	}{
		{"enqueue", func(b *testing.B, c contender) { c.fill(b, 0) }},
		{"enqueue delayed", func(b *testing.B, c contender) { c.fill(b, time.Hour) }},
		{"drain", func(b *testing.B, c contender) {
			c.fill(b, 0)
			b.ResetTimer()
			c.drain(b)
		}},
		{"end to end", func(b *testing.B, c contender) {
			var filling sync.WaitGroup
			filling.Go(func() { c.fill(b, 0) })
			c.drain(b)
			filling.Wait()
		}},
	} {
		for i, open := range []func(*testing.B) contender{viaDueq, viaJetStream} {
			b.Run(w.name+"/"+[]string{"dueq", "plain"}[i], func(b *testing.B) {
				c := open(b)
				b.ResetTimer()
				w.run(b, c)
				b.StopTimer()
				b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
			})
		}
	}
}

// BenchmarkLateness offers 2,000 messages at up to 1,000 a second, each due up to 3 s ahead.
func BenchmarkLateness(b *testing.B) {
	const n = 2000
	q := join(b, startCluster(b)).queue(b, "q", nil)
	for b.Loop() {
		ctx, cancel := context.WithCancel(bg)
		late := make(chan time.Duration, 2*n)
		var running sync.WaitGroup
		running.Go(func() {
			assert.NoError(b, q.Consume(ctx, func(_ context.Context, d *dueq.Delivery) error {
				late <- time.Since(d.DeliverAt)
				return nil
			}, &dueq.ConsumeOptions{Workers: callers}))
		})
		for i, ticks := 0, time.Tick(time.Millisecond); i < n; i++ {
			<-ticks
			running.Go(func() { assert.NoError(b, errorOf(q.Enqueue(bg, dueq.Message{Delay: rand.N(3 * time.Second)}))) })
		}
		sorted := make([]time.Duration, n)
		for i := range sorted {
			sorted[i] = <-late
		}
		cancel()
		running.Wait()
		slices.Sort(sorted)
		for unit, i := range map[string]int{"min-ms": 0, "p50-ms": n / 2, "p99-ms": n * 99 / 100} {
			b.ReportMetric(sorted[i].Seconds()*1e3, unit)
		}
	}
}

package dueq

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Every benchmark uses the default options, and so waits for its fsyncs, unless
// its name says otherwise. One operation is one message.

const (
	benchBody    = 256
	benchCallers = 64
	benchBatch   = 1000
)

// There are some two hundred benchmarks. With a second each, few would run them. -benchtime overrides this.
func init() {
	testing.Init()
	_ = flag.Set("test.benchtime", "250ms") // Init has defined it
}

var bodySizes = []int{16, 256, 4 << 10, 1 << 20}

// backlogs are the numbers of waiting messages that benchmarks run beside.
func backlogs() []int {
	if os.Getenv("DUEQ_LONG") != "" {
		return []int{10_000, 10_000_000}
	}
	return []int{1000, 1_000_000}
}

type bench struct {
	*testing.B
	store *Store
	queue *Queue
}

func newBench(b *testing.B, opts Options, cfg *QueueConfig) *bench {
	opts.Logger = slog.New(slog.DiscardHandler)
	s, err := Open(b.TempDir(), &opts)
	require.NoError(b, err)
	bb := &bench{B: b, store: s}
	b.Cleanup(func() { require.NoError(b, bb.store.Close()) })
	bb.queue = bb.declare("q", cfg)
	return bb
}

func (b *bench) declare(name string, cfg *QueueConfig) *Queue {
	q, err := b.store.Queue(name, cfg)
	b.check(err)
	return q
}

func (b *bench) check(err error) {
	if err != nil {
		b.Error(err)
	}
}

// A maker returns the i'th message of a benchmark.
type maker func(i int) Message

func dueNow(size int) maker {
	body := make([]byte, size)
	return func(int) Message { return Message{Body: body} }
}

func (m maker) with(edit func(*Message, int)) maker {
	return func(i int) Message {
		msg := m(i)
		edit(&msg, i)
		return msg
	}
}

func randomDelay(m *Message, _ int) { m.Delay = time.Hour + rand.N(23*time.Hour) }
func addHeaders(m *Message, _ int)  { m.Headers = headers }
func uniqueKey(m *Message, i int)   { m.Key = "order-" + strconv.Itoa(i) }

var (
	ready       = dueNow(benchBody)
	farFuture   = ready.with(randomDelay)
	withHeaders = ready.with(addHeaders)
	headers     = map[string]string{"content-type": "application/json", "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
)

// load enqueues n messages in batches.
func (b *bench) load(q *Queue, n int, message maker) {
	batch, size := make([]Message, 0, benchBatch), 0
	for i := range n {
		batch = append(batch, message(i))
		if size += len(batch[len(batch)-1].Body); len(batch) == benchBatch || size >= 4<<20 || i == n-1 {
			b.check(errorOf(q.EnqueueBatch(bg, batch)))
			batch, size = batch[:0], 0
		}
	}
}

// timed measures work on b.N messages.
func (b *bench) timed(work func()) {
	b.ReportAllocs()
	b.ResetTimer()
	work()
	b.StopTimer()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "msg/s")
}

// each does op n times, from several goroutines.
func (b *bench) each(n, callers int, op func(i int) error) {
	var next atomic.Int64
	var wg sync.WaitGroup
	for range callers {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				b.check(op(i))
			}
		})
	}
	wg.Wait()
}

func (b *bench) enqueueInto(queues []*Queue, callers int, message maker) {
	b.each(b.N, callers, func(i int) error { return errorOf(queues[i%len(queues)].Enqueue(bg, message(i))) })
}

// drain consumes n messages, and returns once their acks are durable.
func (b *bench) drain(q *Queue, n, workers int) {
	ctx, cancel := context.WithCancel(bg)
	defer cancel()
	var handled atomic.Int64
	b.check(q.Consume(ctx, func(context.Context, *Delivery) error {
		if handled.Add(1) == int64(n) {
			cancel()
		}
		return nil
	}, &ConsumeOptions{Workers: workers}))
}

func (b *bench) settleNext(how func(*Delivery) error) error {
	d, err := b.queue.Receive(bg)
	if err != nil {
		return err
	}
	return how(d)
}

func eachBody(b *testing.B, run func(b *testing.B, message maker)) {
	for _, size := range bodySizes {
		b.Run(fmt.Sprintf("%dB", size), func(b *testing.B) { run(b, dueNow(size)) })
	}
	b.Run("headers", func(b *testing.B) { run(b, withHeaders) })
}

func BenchmarkEnqueue(b *testing.B) {
	run := func(name string, opts Options, callers int) {
		b.Run(fmt.Sprint(name, callers), func(b *testing.B) {
			eachBody(b, func(b *testing.B, message maker) {
				bb := newBench(b, opts, nil)
				bb.timed(func() { bb.enqueueInto([]*Queue{bb.queue}, callers, message.with(randomDelay)) })
			})
		})
	}
	for _, callers := range []int{1, benchCallers} {
		run("callers=", Options{}, callers)
		run("SyncEvery/callers=", Options{Sync: SyncEvery(100 * time.Millisecond)}, callers)
	}
}

func BenchmarkEnqueueBatch(b *testing.B) {
	eachBody(b, func(b *testing.B, message maker) {
		bb := newBench(b, Options{}, nil)
		bb.timed(func() { bb.load(bb.queue, b.N, message.with(randomDelay)) })
	})
}

func BenchmarkDrain(b *testing.B) {
	for _, workers := range []int{1, benchCallers} {
		b.Run(fmt.Sprint("workers=", workers), func(b *testing.B) {
			eachBody(b, func(b *testing.B, message maker) {
				bb := newBench(b, Options{}, nil)
				bb.load(bb.queue, b.N, message)
				bb.timed(func() { bb.drain(bb.queue, b.N, workers) })
			})
		})
	}
}

func BenchmarkEndToEnd(b *testing.B) {
	eachBody(b, func(b *testing.B, message maker) {
		bb := newBench(b, Options{}, nil)
		bb.timed(func() { bb.exchangeThrough([]*Queue{bb.queue}, message) })
	})
}

// exchangeThrough enqueues into the queues in turn, while each has a consumer.
func (b *bench) exchangeThrough(queues []*Queue, message maker) {
	var wg sync.WaitGroup
	for i, q := range queues[:min(len(queues), b.N)] {
		wg.Go(func() { b.drain(q, (b.N-i+len(queues)-1)/len(queues), benchCallers) })
	}
	b.enqueueInto(queues, benchCallers, message)
	wg.Wait()
}

// BenchmarkOperations times each operation, from 64 callers, beside a small and
// a large backlog of keyed messages in the same queue.
func BenchmarkOperations(b *testing.B) {
	for _, backlog := range backlogs() {
		b.Run(fmt.Sprint("backlog=", backlog), func(b *testing.B) { runOperations(b, backlog, ready, operations(backlog, ready)) })
	}
}

// BenchmarkBodies times the operations that read or write a whole message, with other messages than BenchmarkOperations.
func BenchmarkBodies(b *testing.B) {
	names := []string{
		"Ack", "Nack", "Reject", "Reject and Redrive", "Replace", "Get, Reschedule and Cancel", "Evict",
		"Enqueue and expire", "Publish to 1 of 10000", "Publish to 10", "List",
	}
	others := func(op benchOperation) bool { return !slices.Contains(names, op.name) }
	for _, c := range []struct {
		name    string
		message maker
		backlog int
	}{
		{"16B", dueNow(16), 100},
		{"16B", dueNow(16), backlogs()[1]},
		{"headers", withHeaders, 100},
		{"4096B and headers", dueNow(4 << 10).with(addHeaders), backlogs()[1] / 10},
		{"1048576B", dueNow(1 << 20), 100},
	} {
		b.Run(fmt.Sprintf("%s/backlog=%d", c.name, c.backlog), func(b *testing.B) {
			runOperations(b, c.backlog, c.message, slices.DeleteFunc(operations(c.backlog, c.message), others))
		})
	}
}

func runOperations(b *testing.B, backlog int, message maker, ops []benchOperation) {
	shared := newBench(b, Options{}, nil)
	shared.load(shared.queue, backlog, message.with(randomDelay).with(uniqueKey))
	shared.setUpExchanges()
	for _, op := range ops {
		b.Run(op.name, func(b *testing.B) {
			bb := &bench{b, shared.store, shared.declare("q", &op.config)}
			op.run(bb)
			bb.restore(backlog)
		})
	}
}

func (b *bench) setUpExchanges() {
	b.check(b.store.DeclareExchange(bg, "topic", Topic))
	b.each(10_000, benchCallers, func(i int) error { return b.store.Bind(bg, Binding{"topic", "q", fmt.Sprintf("orders.%d.#", i)}) })
	b.check(b.store.DeclareExchange(bg, "ten", Fanout))
	for i := range 10 {
		b.check(b.store.Bind(bg, Binding{"ten", b.declare(fmt.Sprint("copy ", i), nil).Name(), ""}))
	}
}

// restore takes away what an operation has added to the backlog.
func (b *bench) restore(backlog int) {
	b.declare("q", &QueueConfig{})
	if extra := b.queue.Stats().Total - backlog; extra > 0 {
		b.drain(b.queue, extra, benchCallers)
	}
	for _, q := range withDead(b.store.Queues()) {
		if q != b.queue {
			b.check(errorOf(q.Purge(bg)))
		}
	}
}

type benchOperation struct {
	name   string
	config QueueConfig
	run    func(*bench)
}

func operations(backlog int, ready maker) []benchOperation {
	farFuture := ready.with(randomDelay)
	existing := func(i int) string { return "order-" + strconv.Itoa(i*7919%backlog) }
	fresh := ready.with(func(m *Message, i int) { uniqueKey(m, backlog+i) })
	call := func(op func(b *bench, i int) error) func(*bench) {
		return func(b *bench) { b.timed(func() { b.each(b.N, benchCallers, func(i int) error { return op(b, i) }) }) }
	}
	afterLoading := func(message maker, run func(*bench)) func(*bench) {
		return func(b *bench) {
			b.load(b.queue, b.N+benchCallers, message)
			run(b)
		}
	}
	enqueue := func(message maker) func(*bench) {
		return call(func(b *bench, i int) error { return errorOf(b.queue.Enqueue(bg, message(i))) })
	}
	settle := func(how func(*bench, *Delivery) error) func(*bench) {
		return afterLoading(ready, call(func(b *bench, _ int) error {
			return b.settleNext(func(d *Delivery) error { return how(b, d) })
		}))
	}
	publish := func(exchange string) func(*bench) {
		message := ready.with(func(m *Message, i int) { m.RoutingKey = "orders." + strconv.Itoa(i%10_000) + ".paid" })
		return call(func(b *bench, i int) error { return errorOf(b.store.Publish(bg, exchange, message(i))) })
	}
	expiring := ready.with(func(m *Message, _ int) { m.TTL = time.Millisecond })
	expire := func(b *bench) {
		b.load(b.queue, b.N, expiring)
		for b.queue.Dead().Stats().Total < b.N {
			runtime.Gosched()
		}
	}
	return []benchOperation{
		{name: "Enqueue", run: enqueue(ready)},
		{name: "Consume", run: afterLoading(ready, func(b *bench) { b.timed(func() { b.drain(b.queue, b.N, benchCallers) }) })},
		{name: "Ack", run: settle(func(_ *bench, d *Delivery) error { return d.Ack(bg) })},
		{name: "Nack", config: QueueConfig{MaxAttempts: Unlimited, Backoff: Steps(0)}, run: settle(func(_ *bench, d *Delivery) error { return d.Nack(bg, errBoom) })},
		{name: "Reject", run: settle(func(_ *bench, d *Delivery) error { return d.Reject(bg, errBoom) })},
		{name: "Reject and Redrive", run: settle(func(b *bench, d *Delivery) error {
			return errors.Join(d.Reject(bg, errBoom), b.queue.Dead().Redrive(bg, d.ID))
		})},
		{name: "Key", run: enqueue(fresh)},
		{name: "Duplicate", run: enqueue(ready.with(func(m *Message, i int) { m.Key = existing(i) }))},
		{name: "Replace", run: enqueue(farFuture.with(func(m *Message, i int) { m.Key, m.Replace = existing(i), true }))},
		{name: "DelayHeader", run: enqueue(ready.with(func(m *Message, _ int) { m.Headers = map[string]string{"x-delay": "1"} }))},
		{name: "CancelKey", run: afterLoading(fresh, call(func(b *bench, i int) error { return errorOf(b.queue.CancelKey(bg, fresh(i).Key)) }))},
		{name: "Get, Reschedule and Cancel", run: func(b *bench) {
			first, err := b.queue.Enqueue(bg, ready(0))
			b.check(err)
			afterLoading(ready, call(func(b *bench, i int) error {
				id := first.ID + ID(i)
				return errors.Join(errorOf(b.queue.Get(bg, id)), b.queue.Reschedule(bg, id, time.Now()), errorOf(b.queue.Cancel(bg, id)))
			}))(b)
		}},
		{name: "Bind and Unbind", run: call(func(b *bench, i int) error {
			binding := Binding{"topic", "q", strconv.Itoa(i)}
			return errors.Join(b.store.Bind(bg, binding), b.store.Unbind(bg, binding))
		})},
		{name: "RescheduleKey", run: call(func(b *bench, i int) error {
			return b.queue.RescheduleKey(bg, existing(i), time.Now().Add(farFuture(i).Delay))
		})},
		{name: "Evict", config: QueueConfig{MaxLength: backlog + 1}, run: enqueue(ready)},
		{name: "Enqueue and expire", run: func(b *bench) { b.timed(func() { expire(b) }) }},
		{name: "RedriveAll", run: func(b *bench) {
			expire(b)
			b.timed(func() { b.check(errorOf(b.queue.Dead().RedriveAll(bg, nil))) })
		}},
		{name: "Publish to 1 of 10000", run: publish("topic")},
		{name: "Publish to 10", run: publish("ten")},
		{name: "GetKey", run: call(func(b *bench, i int) error { return errorOf(b.queue.GetKey(bg, existing(i))) })},
		{name: "List", run: func(b *bench) {
			b.timed(func() {
				for left := b.N; left > 0; {
					for _, err := range b.queue.List(bg, nil) {
						if left--; left == 0 {
							break
						}
						b.check(err)
					}
				}
			})
		}},
		{name: "Stats", run: call(func(b *bench, _ int) error {
			b.queue.Stats()
			return nil
		})},
		{name: "PauseFor", run: func(b *bench) {
			call(func(b *bench, _ int) error { return b.queue.PauseFor(bg, time.Hour) })(b)
			b.check(b.queue.Resume(bg))
		}},
	}
}

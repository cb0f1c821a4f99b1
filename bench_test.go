package dueq

import (
	"context"
	"errors"
	"fmt"
	"io"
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
func uniqueKey(m *Message, i int)   { m.Key = "order-" + strconv.Itoa(i) }

var (
	ready     = dueNow(benchBody)
	farFuture = ready.with(randomDelay)
	headers   = map[string]string{"content-type": "application/json", "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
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

func (b *bench) enqueueEach(callers int, message maker) {
	b.each(b.N, callers, func(i int) error { return errorOf(b.queue.Enqueue(bg, message(i))) })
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

func eachBody(b *testing.B, run func(b *testing.B, message maker)) {
	for _, size := range bodySizes {
		b.Run(fmt.Sprintf("%dB", size), func(b *testing.B) { run(b, dueNow(size)) })
	}
	b.Run("headers", func(b *testing.B) { run(b, ready.with(func(m *Message, _ int) { m.Headers = headers })) })
}

func BenchmarkEnqueue(b *testing.B) {
	for _, callers := range []int{1, benchCallers} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			eachBody(b, func(b *testing.B, message maker) {
				bb := newBench(b, Options{}, nil)
				bb.timed(func() { bb.enqueueEach(callers, message.with(randomDelay)) })
			})
		})
		b.Run(fmt.Sprint("SyncEvery/callers=", callers), func(b *testing.B) {
			bb := newBench(b, Options{Sync: SyncEvery(100 * time.Millisecond)}, nil)
			bb.timed(func() { bb.enqueueEach(callers, farFuture) })
		})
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

// steppedClock returns options whose wall clock the returned function moves on.
func steppedClock() (Options, func(time.Duration)) {
	var offset atomic.Int64
	return Options{Now: func() time.Time { return time.Now().Add(time.Duration(offset.Load())) }},
		func(d time.Duration) { offset.Add(int64(d)) }
}

// BenchmarkDrainBacklog drains a whole large backlog, in the log's order and in one unrelated to it.
func BenchmarkDrainBacklog(b *testing.B) {
	for name, message := range map[string]maker{"in order": ready, "random": farFuture} {
		b.Run(name, func(b *testing.B) {
			n := backlogs()[1]
			for b.Loop() {
				b.StopTimer()
				opts, step := steppedClock()
				bb := newBench(b, opts, nil)
				bb.load(bb.queue, n, message)
				step(48 * time.Hour)
				b.StartTimer()
				bb.drain(bb.queue, n, benchCallers)
			}
			b.ReportMetric(float64(n*b.N)/b.Elapsed().Seconds(), "msg/s")
		})
	}
}

func BenchmarkEndToEnd(b *testing.B) {
	for _, n := range []int{1, 1000} {
		b.Run(fmt.Sprint("queues=", n), func(b *testing.B) {
			bb, queues := newBench(b, Options{}, nil), make([]*Queue, min(n, b.N))
			bb.each(len(queues), benchCallers, func(i int) error {
				queues[i] = bb.declare(fmt.Sprint(i), nil)
				return nil
			})
			bb.timed(func() {
				var wg sync.WaitGroup
				for i, q := range queues {
					wg.Go(func() { bb.drain(q, (b.N-i+len(queues)-1)/len(queues), benchCallers) })
				}
				bb.each(b.N, benchCallers, func(i int) error { return errorOf(queues[i%len(queues)].Enqueue(bg, ready(i))) })
				wg.Wait()
			})
		})
	}
}

// BenchmarkOperations times each operation, from 64 callers, beside a small and
// a large backlog of keyed messages in the same queue.
func BenchmarkOperations(b *testing.B) {
	for _, backlog := range backlogs() {
		b.Run(fmt.Sprint("backlog=", backlog), func(b *testing.B) {
			shared := newBench(b, Options{}, nil)
			shared.load(shared.queue, backlog, farFuture.with(uniqueKey))
			shared.setUpExchanges()
			for _, op := range operations(backlog) {
				b.Run(op.name, func(b *testing.B) {
					bb := &bench{b, shared.store, shared.declare("q", &op.config)}
					op.run(bb)
					bb.restore(backlog)
				})
			}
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

func operations(backlog int) []benchOperation {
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
			d, err := b.queue.Receive(bg)
			if err != nil {
				return err
			}
			return how(b, d)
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

// eachBacklog runs a benchmark whose operation handles a whole store.
func eachBacklog(b *testing.B, run func(b *bench, n int)) {
	for _, n := range backlogs() {
		b.Run(fmt.Sprint("backlog=", n), func(b *testing.B) {
			bb := newBench(b, Options{}, nil)
			bb.load(bb.queue, n, farFuture)
			b.ReportAllocs()
			run(bb, n)
			b.ReportMetric(float64(n*b.N)/b.Elapsed().Seconds(), "msg/s")
		})
	}
}

// BenchmarkReopen times Open up to the first delivery.
func BenchmarkReopen(b *testing.B) {
	eachBacklog(b, func(b *bench, _ int) {
		b.load(b.queue, 1, ready)
		for b.Loop() {
			b.StopTimer()
			b.check(b.store.Close())
			b.StartTimer()
			s, err := Open(b.store.dir, nil)
			require.NoError(b, err)
			b.store = s
			b.check(errorOf(b.declare("q", nil).TryReceive(bg)))
		}
	})
}

func BenchmarkBackup(b *testing.B) {
	eachBacklog(b, func(b *bench, _ int) {
		for b.Loop() {
			b.check(b.store.Backup(bg, io.Discard))
		}
	})
}

// once reports figures that were measured a single time, because setting up takes far longer.
func once(b *testing.B, name string, figures map[string]float64) {
	b.Run(name, func(b *testing.B) {
		b.ReportMetric(0, "ns/op")
		for unit, figure := range figures {
			b.ReportMetric(figure, unit)
		}
	})
}

func BenchmarkPurgeAndDelete(b *testing.B) {
	for _, n := range backlogs() {
		bb, figures := newBench(b, Options{}, nil), map[string]float64{}
		for unit, remove := range map[string]func(*Queue) error{
			"purge-ms":  func(q *Queue) error { return errorOf(q.Purge(bg)) },
			"delete-ms": func(q *Queue) error { return bb.store.DeleteQueue(bg, q.Name()) },
		} {
			q := bb.declare(unit, nil)
			bb.load(q, n, farFuture)
			start := time.Now()
			bb.check(remove(q))
			figures[unit] = time.Since(start).Seconds() * 1e3
		}
		once(b, fmt.Sprint("backlog=", n), figures)
	}
}

// BenchmarkDisk reports the most that the directory holds while three million
// messages come and go behind long delays, one in a hundred of them for good.
func BenchmarkDisk(b *testing.B) {
	for _, n := range []int{1, 1_000_000} {
		bb, peak := newBench(b, Options{}, nil), int64(0)
		bb.load(bb.queue, n, farFuture)
		for range 600 {
			bb.load(bb.queue, 5000, ready.with(func(m *Message, i int) {
				if i%100 == 0 {
					randomDelay(m, i)
				}
			}))
			bb.drain(bb.queue, 4950, benchCallers)
			peak = max(peak, dirSize(b, bb.store.dir))
		}
		once(b, fmt.Sprint("backlog=", n), map[string]float64{"peak-MB": float64(peak) / 1e6, "live-MB": float64(bb.queue.Stats().Bytes) / 1e6})
	}
}

func liveHeap() (bytes uint64, collection time.Duration) {
	runtime.GC()
	start := time.Now()
	runtime.GC()
	collection = time.Since(start)
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc, collection
}

// BenchmarkMemory reports the live heap of a waiting message, and the time that a whole collection takes.
func BenchmarkMemory(b *testing.B) {
	for _, c := range []struct {
		name    string
		message maker
	}{
		{"sorted", ready}, {"random", farFuture}, {"Key", farFuture.with(uniqueKey)},
		{"TTL", farFuture.with(func(m *Message, _ int) { m.TTL = time.Hour })},
	} {
		b.Run(c.name, func(b *testing.B) {
			for n := backlogs()[1]; b.Loop(); {
				before, _ := liveHeap()
				bb := newBench(b, Options{}, nil)
				bb.load(bb.queue, n, c.message)
				after, collection := liveHeap()
				b.ReportMetric(float64(after-before)/float64(n), "B/msg")
				b.ReportMetric(float64(collection.Microseconds()), "gc-µs")
			}
		})
	}
}

// BenchmarkStalls reports the latency of another queue's Enqueue while a million messages do something at once.
func BenchmarkStalls(b *testing.B) {
	const n = 1_000_000
	opts, step := steppedClock()
	shared := newBench(b, opts, &QueueConfig{TTL: 48 * time.Hour})
	q, other := shared.queue, shared.declare("other", nil)
	until := func(done func() bool) {
		for !done() {
			time.Sleep(time.Millisecond)
		}
	}
	for _, phase := range []struct {
		name string
		run  func()
	}{
		{"load and checkpoint", func() { shared.load(q, n, farFuture) }},
		{"fall due", func() {
			step(25 * time.Hour)
			until(func() bool { return q.Stats().Ready == n })
			time.Sleep(100 * time.Millisecond)
		}},
		{"expire", func() {
			step(100 * time.Hour)
			until(func() bool { return q.Dead().Stats().Total == n })
		}},
		{"redrive", func() { shared.check(errorOf(q.Dead().RedriveAll(bg, nil))) }},
		{"drain and compact", func() { shared.drain(q, n/2, benchCallers) }},
		{"purge", func() {
			shared.load(q, n/2, farFuture)
			shared.check(errorOf(q.Purge(bg)))
			until(func() bool { return dirSize(b, shared.store.dir) < 64e6 })
		}},
	} {
		var done atomic.Bool
		go func() {
			phase.run()
			done.Store(true)
		}()
		var waits []time.Duration
		for start := time.Now(); !done.Load(); start = time.Now() {
			shared.check(errorOf(other.Enqueue(bg, Message{})))
			waits = append(waits, time.Since(start))
			time.Sleep(time.Millisecond)
		}
		slices.Sort(waits)
		once(b, phase.name, map[string]float64{"p99-ms": waits[len(waits)*99/100].Seconds() * 1e3, "worst-ms": waits[len(waits)-1].Seconds() * 1e3})
	}
}

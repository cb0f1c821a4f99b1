package dueq

import (
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// These benchmarks show what a store's size and history cost.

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

// BenchmarkQueues sets a thousand queues beside one.
func BenchmarkQueues(b *testing.B) {
	for _, n := range []int{1, 1000} {
		run := func(name string, work func(*bench, []*Queue)) {
			b.Run(fmt.Sprintf("%s/queues=%d", name, n), func(b *testing.B) {
				bb, queues := newBench(b, Options{}, nil), make([]*Queue, n)
				bb.each(n, benchCallers, func(i int) error {
					queues[i] = bb.declare(fmt.Sprint(i), nil)
					return nil
				})
				work(bb, queues)
			})
		}
		run("enqueue", func(b *bench, queues []*Queue) { b.timed(func() { b.enqueueInto(queues, benchCallers, farFuture) }) })
		run("all busy", func(b *bench, queues []*Queue) { b.timed(func() { b.exchangeThrough(queues, ready) }) })
		run("one busy", func(b *bench, queues []*Queue) {
			for _, q := range queues[1:] {
				testQueue{q, b}.consumeToTheEnd(bg, benchCallers, ackAll)
			}
			b.timed(func() { b.exchangeThrough(queues[:1], ready) })
		})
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
	eachBacklog(b, func(b *bench, _ int) { b.reopen() })
	for _, c := range []struct {
		name        string
		body, acked int
	}{{"16B", 16, 0}, {"4096B", 4 << 10, 0}, {"16B after a million acks", 16, 1_000_000}} {
		b.Run("backlog=100000/"+c.name, func(b *testing.B) {
			bb := newBench(b, Options{}, nil)
			bb.load(bb.queue, 100_000, dueNow(c.body).with(randomDelay))
			if c.acked > 0 {
				bb.load(bb.queue, c.acked, ready)
				bb.drain(bb.queue, c.acked, benchCallers)
			}
			bb.reopen()
		})
	}
}

func (b *bench) reopen() {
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
}

func BenchmarkBackup(b *testing.B) {
	eachBacklog(b, func(b *bench, _ int) { b.backUp() })
	eachBody(b, func(b *testing.B, message maker) {
		bb := newBench(b, Options{}, nil)
		bb.load(bb.queue, min(100_000, 64<<20/len(message(0).Body)), message)
		b.SetBytes(bb.queue.Stats().Bytes)
		bb.backUp()
	})
}

func (b *bench) backUp() {
	for b.Loop() {
		b.check(b.store.Backup(bg, io.Discard))
	}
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

// BenchmarkDisk reports the most that the directory holds during churn, and the bodies that are live at the end.
func BenchmarkDisk(b *testing.B) {
	measure := func(name string, bb *bench, step func()) {
		var peak int64
		for range 600 {
			step()
			peak = max(peak, dirSize(b, bb.store.dir))
		}
		once(b, name, map[string]float64{"peak-MB": float64(peak) / 1e6, "live-MB": float64(bb.queue.Stats().Bytes) / 1e6})
	}
	// Three million messages come and go behind long delays, and one in a hundred of them stays.
	for _, n := range []int{1, 1_000_000} {
		bb := newBench(b, Options{}, nil)
		bb.load(bb.queue, n, farFuture)
		measure(fmt.Sprint("backlog=", n), bb, func() {
			bb.load(bb.queue, 5000, ready.with(func(m *Message, i int) {
				if i%100 == 0 {
					randomDelay(m, i)
				}
			}))
			bb.drain(bb.queue, 4950, benchCallers)
		})
	}
	// Three million failures of one message. Waiting for each one's fsync would only make that take longer.
	bb := newBench(b, Options{Sync: SyncEvery(time.Second)}, &QueueConfig{MaxAttempts: Unlimited, Backoff: Steps(0)})
	bb.load(bb.queue, 1, ready)
	measure("one retried for ever", bb, func() {
		bb.each(5000, 1, func(int) error { return bb.settleNext(func(d *Delivery) error { return d.Nack(bg, errBoom) }) })
	})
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
		{"16B", dueNow(16).with(randomDelay)}, {"1024B", dueNow(1 << 10).with(randomDelay)},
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
	fill := func() { shared.load(q, n-q.Stats().Total, farFuture) }
	for _, phase := range []struct {
		name       string
		setUp, run func()
	}{
		{name: "load and checkpoint", run: fill},
		{name: "fall due", run: func() {
			step(25 * time.Hour)
			until(func() bool { return q.Stats().Ready == n })
			time.Sleep(100 * time.Millisecond)
		}},
		{name: "expire", run: func() {
			step(100 * time.Hour)
			until(func() bool { return q.Dead().Stats().Total == n })
		}},
		{name: "redrive", run: func() { shared.check(errorOf(q.Dead().RedriveAll(bg, nil))) }},
		{name: "drain and compact", run: func() { shared.drain(q, n/2, benchCallers) }},
		{name: "purge", setUp: fill, run: func() {
			shared.check(errorOf(q.Purge(bg)))
			until(func() bool { return dirSize(b, shared.store.dir) < 64e6 })
		}},
		{name: "evict", setUp: fill, run: func() { shared.load(shared.declare("q", &QueueConfig{MaxLength: 1}), 1, ready) }},
	} {
		if phase.setUp != nil {
			phase.setUp()
		}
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

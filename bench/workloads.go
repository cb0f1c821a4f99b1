package main

import (
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/dueq/dueq/bench/peers"
)

const (
	concurrency = 64
	batchSize   = 1000
	runFor      = 3 * time.Second  // timed workloads, at scale 1
	maxMsgs     = 1_000_000        // or this many messages, whichever comes first
	window      = 2000             // end-to-end: most messages enqueued but not yet delivered
	patience    = 30 * time.Second // without a delivery for this long, the rest count as lost
)

type workload struct {
	name string
	run  func(*bench)
}

var workloads = []workload{
	{"enqueue-1", func(b *bench) { b.enqueue(1, 1) }},
	{"enqueue-64", func(b *bench) { b.enqueue(concurrency, 1) }},
	{"enqueue-batch", func(b *bench) { b.enqueue(1, batchSize) }},
	{"drain", (*bench).drain},
	{"end-to-end", (*bench).endToEnd},
	{"lateness", (*bench).lateness},
	{"backlog", (*bench).backlog},
}

func workloadNames() (names []string) {
	for _, w := range workloads {
		names = append(names, w.name)
	}
	return names
}

// bench is the state of one child process.
type bench struct {
	Spec
	tracker
	peer peers.Peer
	q    peers.Queue
	res  Result
}

func runChild(spec string) {
	b := &bench{}
	must(json.Unmarshal([]byte(spec), &b.Spec))
	b.peer = peers.All()[slices.Index(peerNames(), b.Peer)]
	b.res = Result{Peer: b.Peer, Workload: b.Workload, Metrics: map[string]float64{}}
	workloads[slices.Index(workloadNames(), b.Workload)].run(b)
	b.report()
}

func (b *bench) report() {
	b.set("early", float64(b.early))
	b.set("duplicates", float64(b.dups))
	if b.wrong > 0 {
		b.res.Error = fmt.Sprintf("%d corrupt bodies", b.wrong)
	}
	must(json.NewEncoder(os.Stdout).Encode(b.res))
}

func (b *bench) set(metric string, v float64) { b.res.Metrics[metric] = v }

func scaled[T int | time.Duration](b *bench, v T) T { return max(1, T(float64(v)*b.Scale)) }

func (b *bench) open() {
	q, err := b.peer.Open(b.Dir)
	must(err)
	b.q = q
}

func (b *bench) setRate() {
	b.set("n", float64(b.count()))
	b.set("msg_per_s", float64(b.count())/b.res.End.Sub(b.res.Start).Seconds())
}

func farFuture() time.Time { return time.Now().Add(time.Hour + rand.N(23*time.Hour)) }
func noDelay() time.Time   { return time.Time{} }

func (b *bench) newBatch(n int, due func() time.Time) []peers.Msg {
	ms := make([]peers.Msg, n)
	for i := range ms {
		ms[i] = b.newMsg(due())
	}
	return ms
}

// load enqueues in batches until it has stored n messages or run out of time.
func (b *bench) load(n int, limit time.Duration, due func() time.Time) {
	for start := time.Now(); b.count() < n && time.Since(start) < limit; {
		must(b.q.EnqueueBatch(b.newBatch(min(batchSize, n-b.count()), due)))
	}
}

func parallel(n int, f func(worker int)) {
	var wg sync.WaitGroup
	for i := range n {
		wg.Go(func() { f(i) })
	}
	wg.Wait()
}

// awaitDelivered waits until n distinct messages have reached a handler.
func (b *bench) awaitDelivered(n int) {
	for got, progress := 0, time.Now(); got < n; time.Sleep(time.Millisecond) {
		if now := b.delivered(); now > got {
			got, progress = now, time.Now()
		} else if time.Since(progress) > patience+b.Lead {
			must(fmt.Errorf("only %d of %d messages arrived", got, n))
		}
	}
}

// awaitPending waits until the store holds n unacked messages and returns when that was.
func (b *bench) awaitPending(n int) time.Time {
	for start := time.Now(); ; time.Sleep(2 * time.Millisecond) {
		asked := time.Now() // counting can be slow, and is not the peer's cost
		got, err := b.q.Pending()
		must(err)
		if got == n {
			return asked
		}
		if got < n || time.Since(start) > patience {
			must(fmt.Errorf("store holds %d messages, want %d", got, n))
		}
	}
}

// finish stops the clock once everything has arrived and the store has applied
// every ack, so a peer gains nothing by queueing acks in memory.
func (b *bench) finish() {
	b.awaitDelivered(b.count())
	b.res.End = b.awaitPending(0)
	must(b.q.Close())
}

// enqueue times enqueues due in 1-24 h. Those cannot be waited for, so it checks
// that a reopened store holds them all and that a consumer is given none.
func (b *bench) enqueue(producers, batch int) {
	b.open()
	fastest := slices.Repeat([]time.Duration{math.MaxInt64}, producers)
	limit, most := scaled(b, runFor), scaled(b, maxMsgs)
	b.res.Start = time.Now()
	parallel(producers, func(w int) {
		for time.Since(b.res.Start) < limit && b.count() < most {
			ms := b.newBatch(batch, farFuture)
			start := time.Now()
			if batch == 1 {
				must(b.q.Enqueue(ms[0]))
			} else {
				must(b.q.EnqueueBatch(ms))
			}
			fastest[w] = min(fastest[w], time.Since(start))
		}
	})
	b.res.End = time.Now()
	b.setRate()
	b.set("min_call_ms", millis(slices.Min(fastest)))

	must(b.q.Close())
	b.open()
	b.awaitPending(b.count())
	must(b.q.Consume(concurrency, b.handle))
	time.Sleep(300 * time.Millisecond)
	must(b.q.Close())
}

// drain preloads messages with no delay, the best case for the peers that must
// first move a delayed message to a ready list.
func (b *bench) drain() {
	b.open()
	b.load(scaled(b, b.peer.DrainN), scaled(b, runFor), noDelay)
	b.res.Start = time.Now()
	must(b.q.Consume(concurrency, b.handle))
	b.finish()
	b.setRate()
}

// endToEnd holds producers back when consumers fall behind, so the rate is one that can be kept up.
func (b *bench) endToEnd() {
	b.open()
	slots := make(chan struct{}, window)
	must(b.q.Consume(concurrency, func(body []byte) {
		if b.deliver(body) {
			<-slots
		}
	}))
	limit, most := scaled(b, runFor), scaled(b, maxMsgs)
	b.res.Start = time.Now()
	parallel(concurrency, func(int) {
		for time.Since(b.res.Start) < limit && b.count() < most {
			slots <- struct{}{}
			must(b.q.Enqueue(b.newMsg(noDelay())))
		}
	})
	b.finish()
	b.setRate()
}

// lateness offers 1,000 msg/s for 2 s, each due 0-3 s ahead. The timetable is
// fixed beforehand, so a peer that cannot keep up is not given an easier one.
func (b *bench) lateness() {
	b.open()
	must(b.q.Consume(concurrency, b.handle))
	time.Sleep(200 * time.Millisecond)
	n := scaled(b, 2000)
	b.res.Start = time.Now()
	parallel(concurrency, func(w int) {
		for i := w; i < n; i += concurrency {
			at := b.res.Start.Add(time.Duration(i) * time.Millisecond)
			time.Sleep(time.Until(at))
			must(b.q.Enqueue(b.newMsg(at.Add(b.Lead + rand.N(3*time.Second)))))
		}
	})
	b.set("offered_per_s", float64(n)/time.Since(b.res.Start).Seconds())
	b.finish()
	slices.Sort(b.late)
	b.set("n", float64(n))
	for metric, i := range map[string]int{"min_ms": 0, "p50_ms": n / 2, "p99_ms": n * 99 / 100, "max_ms": n - 1} {
		b.set(metric, millis(b.late[i]))
	}
}

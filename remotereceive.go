package dueq

import (
	"cmp"
	"context"
	"sync"
	"time"
)

// Receive is [Queue.Receive]. It can take half a second to notice that ctx has ended.
func (q *RemoteQueue) Receive(ctx context.Context) (*Delivery, error) {
	return q.receive(ctx, fetchWait)
}

// TryReceive is [Queue.TryReceive]. It can return [ErrEmpty] for a moment after an enqueue.
func (q *RemoteQueue) TryReceive(ctx context.Context) (*Delivery, error) { return q.receive(ctx, 0) }

func (q *RemoteQueue) receive(ctx context.Context, wait time.Duration) (*Delivery, error) {
	for ctx.Err() == nil {
		if q.life.stopping.reached() {
			return nil, ErrClosed
		}
		var got *remoteClaim
		switch fetched, err := q.fetch(1, wait, func(c *remoteClaim) { got = c }); {
		case got != nil:
			d := new(Delivery)
			if err := got.load(d); err != nil {
				return nil, err
			}
			return d, nil
		case err != nil && wait == 0:
			return nil, err
		case err != nil:
			q.life.pause("Receive", err)
		case fetched == 0 && wait == 0:
			return nil, ErrEmpty
		}
	}
	return nil, ctx.Err()
}

// Consume is [Queue.Consume].
func (q *RemoteQueue) Consume(ctx context.Context, h Handler, opts *ConsumeOptions) error {
	src := &remoteSource{queue: q, arrived: make(chan struct{}, 1), settling: make(chan struct{}, mostUnconfirmed)}
	return q.consume(ctx, src, h, opts)
}

// mostUnconfirmed bounds the results of one Consume that are on their way to the server.
const mostUnconfirmed = 256

// A remoteSource feeds Consume from fetches that together ask for as many messages as there are free workers.
type remoteSource struct {
	queue    *RemoteQueue
	arrived  chan struct{}
	fetching sync.WaitGroup
	settling chan struct{} // has a token for each result on its way

	mu     sync.Mutex
	inbox  []*remoteClaim
	asked  int   // of the server, and not yet answered
	broken error // of a fetch, until it is reported
}

func (src *remoteSource) ready() <-chan struct{} { return src.arrived }

func (src *remoteSource) failure() error { return nil }

func (src *remoteSource) exchange(_, taken []claim, want int) (_ []claim, none, err error) {
	src.mu.Lock()
	defer src.mu.Unlock()
	for ; len(taken) < want && len(src.inbox) > 0; src.inbox = src.inbox[1:] {
		taken = append(taken, src.inbox[0])
	}
	switch missing := want - len(taken); {
	case missing == 0:
		return taken, nil, nil
	case src.broken != nil && src.asked == 0: // Consume pauses now, and nothing must wait for it meanwhile
		none, src.broken = src.broken, nil
		return taken, none, nil
	case src.broken == nil && missing >= 2*src.asked: // so that round trips overlap, and still each is for many
		n := missing - src.asked
		src.asked += n
		src.fetching.Go(func() { src.fetch(n) })
	}
	return taken, ErrEmpty, nil
}

func (src *remoteSource) fetch(n int) {
	report := func(change func()) {
		src.mu.Lock()
		defer src.mu.Unlock()
		change()
		signal(src.arrived)
	}
	_, err := src.queue.fetch(n, fetchWait, func(c *remoteClaim) {
		c.source, n = src, n-1
		report(func() { src.inbox, src.asked = append(src.inbox, c), src.asked-1 })
	})
	report(func() { src.asked, src.broken = src.asked-n, cmp.Or(src.broken, err) })
}

func (src *remoteSource) finish(done []claim) error {
	src.fetching.Wait()
	left := src.inbox
	for _, c := range left {
		c.finish(outcome{kind: unstarted})
	}
	for _, c := range done {
		left = append(left, c.(*remoteClaim)) // they come from exchange
	}
	for range mostUnconfirmed { // take every token, and so wait for every result
		src.settling <- struct{}{}
		defer func() { <-src.settling }() // a handler that hangs on may yet want one
	}
	return releaseClaims(left)
}

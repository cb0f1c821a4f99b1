package dueq

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

// Consume runs h on the queue's messages until ctx ends, and takes a message
// only when a worker is free for it.
//
// When ctx ends no new handler starts. Running ones get the ShutdownGrace; then
// their contexts end, their messages go back at no cost of an attempt, and
// Consume returns nil even if a handler hangs. It returns [ErrClosed] if the
// store is shut down or closed first, [ErrNotFound] if the queue is deleted,
// and the store's Err after a failed fsync.
//
// A handler's result is written before its worker gets the next message, and is
// fsynced within about 10 ms and before Consume returns.
func (q *Queue) Consume(ctx context.Context, h Handler, opts *ConsumeOptions) error {
	o, err := opts.withDefaults()
	if err != nil {
		return err
	}
	if h == nil {
		return errorf(ErrInvalid, "the handler is nil")
	}
	s := q.store
	if err := s.addConsumer(); err != nil {
		return err
	}
	defer s.removeConsumer()
	c := &consumer{
		ConsumeOptions: o, queue: q, handler: h, ctx: ctx, base: context.WithoutCancel(ctx),
		finished: make(chan *worker, o.Workers),
	}
	defer c.dismiss()
	err = c.dispatch()
	q.wake() // in case this call used up the token
	windErr := c.windDown()
	if failure := s.Err(); failure != nil {
		return failure
	}
	if ctx.Err() != nil && (err == nil || errors.Is(err, ErrClosed)) {
		return windErr
	}
	return cmp.Or(err, windErr)
}

func (s *Store) addConsumer() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.failure != nil && !s.closed:
		return s.outcomeUnknown()
	case s.stopped:
		return ErrClosed
	case s.opts.ReadOnly:
		return s.refusal()
	}
	s.consumers++
	s.watchers++
	return nil
}

func (s *Store) removeConsumer() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.consumers--
	s.watchers--
	s.noteIdle()
}

// A consumer is one call of Consume. Its goroutine does the store's side for
// all the workers, so that one write covers many results and many takes.
type consumer struct {
	ConsumeOptions
	queue     *Queue
	handler   Handler
	ctx, base context.Context // base has ctx's values, and outlives it

	workers  []*worker    // started when first needed
	idle     []*worker    //
	done     []*worker    // whose results are still to be stored
	finished chan *worker // on their way to done
	taken    []*lease
	starting atomic.Int32 // jobs that their workers have not yet picked up
}

type worker struct {
	jobs  chan *lease
	lease *lease // its job, until the result is stored; only the consumer's goroutine uses this
}

func (c *consumer) busy() int { return len(c.workers) - len(c.idle) - len(c.done) }

func (c *consumer) dispatch() error {
	s := c.queue.store
	for c.ctx.Err() == nil {
		var none error
		if err := c.exchange(ownWritten, func(tx *txn) error {
			for c.taken, none = c.taken[:0], nil; len(c.taken) < c.Workers-c.busy() && none == nil; {
				var l *lease
				if l, none = tx.take(c.queue); l != nil {
					c.taken = append(c.taken, l)
				}
			}
			return nil
		}); err != nil {
			none, c.taken = err, c.taken[:0]
		}
		c.handOut()

		var ready <-chan struct{}
		var retry <-chan time.Time
		switch {
		case none == nil: // every worker is busy
		case errors.Is(none, ErrEmpty), errors.Is(none, errNotYet):
			ready = c.queue.signal
		case errors.Is(none, ErrClosed), errors.Is(none, ErrNotFound), s.Err() != nil:
			return none
		default:
			s.opts.Logger.Error("dueq: Consume cannot go on; trying again", "queue", c.queue.name, "error", none)
			retry = time.After(retryPause)
		}
		select {
		case w := <-c.finished:
			c.done = append(c.done, w)
		case <-ready:
		case <-retry:
		case <-c.ctx.Done():
		case <-s.stopping:
			return ErrClosed
		}
		c.collect()
	}
	return nil
}

// collect gathers finished workers. It first lets those that are about to run
// have their turn, or quick handlers would get a write each.
func (c *consumer) collect() {
	if c.starting.Load() > 0 {
		runtime.Gosched()
	}
	for range len(c.finished) {
		c.done = append(c.done, <-c.finished)
	}
}

// exchange stores the results that are in, and runs op in the same commit.
func (c *consumer) exchange(needs durability, op operation) error {
	c.queue.store.easeTightness()
	err := c.queue.store.transact(needs, func(tx *txn) error {
		for _, w := range c.done {
			// If this fails, the ack deadline brings the message back.
			if err := tx.try(func() error { return tx.release(w.lease) }); err != nil {
				tx.logLater(slog.LevelError, "dueq: cannot settle a delivery", append(w.lease.logAttrs(), slog.Any("error", err))...)
			}
		}
		return op(tx)
	})
	if err == nil {
		for _, w := range c.done {
			w.lease = nil
		}
		c.idle, c.done = append(c.idle, c.done...), c.done[:0]
	}
	return err
}

func (c *consumer) handOut() {
	shareReads(c.taken)
	c.starting.Add(int32(len(c.taken)))
	for len(c.idle) < len(c.taken) {
		w := &worker{jobs: make(chan *lease, 1)}
		c.workers, c.idle = append(c.workers, w), append(c.idle, w)
		go c.work(w)
	}
	rest := len(c.idle) - len(c.taken)
	for i, w := range c.idle[rest:] {
		w.lease = c.taken[i]
		w.jobs <- w.lease
	}
	c.idle = c.idle[:rest]
	clear(c.taken)
}

var errGraceOver = errors.New("dueq: the shutdown grace ran out")

// windDown waits for the running handlers, and settles every lease.
func (c *consumer) windDown() error {
	s := c.queue.store
	stop, graceOver := c.ctx.Done(), (<-chan time.Time)(nil)
	for waiting := true; waiting && c.busy() > 0; {
		select {
		case w := <-c.finished:
			c.done = append(c.done, w)
			c.collect()
			_ = c.exchange(ownWritten, func(*txn) error { return nil }) // the last exchange tries again
		case <-stop:
			stop, graceOver = nil, time.After(c.ShutdownGrace)
		case <-graceOver:
			waiting = false
		case <-s.released:
			c.interrupt(cmp.Or(s.Err(), ErrClosed))
			return nil
		}
	}
	// The results are fixed before the handlers hear of it, or an error
	// that the interruption causes would count as a failed attempt.
	c.done = slices.DeleteFunc(slices.Clone(c.workers), func(w *worker) bool { return w.lease == nil })
	for _, w := range c.done {
		if w.lease.handler.abandon() {
			s.opts.Logger.LogAttrs(c.base, slog.LevelWarn, "dueq: a handler outlasted the shutdown grace", w.lease.logAttrs()...)
			defer w.lease.handler.end(errGraceOver)
		}
	}
	err := c.exchange(synced, func(*txn) error { return nil })
	if errors.Is(err, ErrClosed) {
		<-s.released // Close stores the results
		return nil
	}
	return err
}

func (c *consumer) interrupt(cause error) {
	for _, w := range c.workers {
		if w.lease != nil {
			w.lease.handler.end(cause)
		}
	}
}

func (c *consumer) dismiss() {
	for _, w := range c.workers {
		close(w.jobs)
	}
}

package dueq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"runtime/debug"
	"sync/atomic"
	"time"
)

// A source is a queue's side of one call of Consume.
type source interface {
	// exchange stores the results of done, and appends up to want new claims to
	// taken. none says why there are fewer. If err is not nil, nothing has changed.
	exchange(done, taken []claim, want int) (_ []claim, none, err error)
	// ready signals that an exchange may now take more.
	ready() <-chan struct{}
	// finish stores the last results, and returns once all are durable.
	finish(done []claim) error
	// failure returns what has stopped the store for good, if anything.
	failure() error
}

// A consumer is one call of Consume. Its goroutine deals with the source for
// all the workers, so that one write can cover many results and many takes.
type consumer struct {
	ConsumeOptions
	*queueIdentity
	source    source
	handler   Handler
	ctx, base context.Context // base has ctx's values, and outlives it

	workers, idle []*worker // started when first needed
	done          []*worker // whose results are still to be stored
	finished      chan *worker
	starting      atomic.Int32 // jobs that their workers have not yet picked up

	results, taken []claim // reused
}

type worker struct {
	jobs  chan claim
	claim claim // its job, until the result is stored; only the consumer's goroutine uses this
}

func (q *queueIdentity) consume(ctx context.Context, src source, h Handler, opts *ConsumeOptions) error {
	o, err := opts.withDefaults()
	if err != nil {
		return err
	}
	if h == nil {
		return errorf(ErrInvalid, "the handler is nil")
	}
	defer q.life.addConsumers(-1)
	if !q.life.addConsumers(+1) {
		return cmp.Or(src.failure(), ErrClosed)
	}
	c := &consumer{
		ConsumeOptions: o, queueIdentity: q, source: src, handler: h, ctx: ctx, base: context.WithoutCancel(ctx),
		finished: make(chan *worker, o.Workers),
	}
	defer c.dismiss()
	if err = c.dispatch(); ctx.Err() != nil && errors.Is(err, ErrClosed) {
		err = nil
	}
	windErr := c.windDown()
	<-q.life.logs.drained()
	return cmp.Or(src.failure(), err, windErr)
}

func (c *consumer) busy() int { return len(c.workers) - len(c.idle) - len(c.done) }

func (c *consumer) dispatch() error {
	for c.ctx.Err() == nil {
		var ready <-chan struct{}
		var retry <-chan time.Time
		switch none := c.exchange(c.Workers - c.busy()); {
		case none == nil: // every worker is busy
		case errors.Is(none, ErrEmpty), errors.Is(none, errNotYet):
			ready = c.source.ready()
		case errors.Is(none, ErrClosed), errors.Is(none, ErrNotFound), errors.Is(none, ErrInvalid), c.source.failure() != nil:
			return none
		default:
			c.life.logger.Warn("dueq: Consume was interrupted; trying again", "queue", c.name, "error", none)
			retry = time.After(retryPause)
		}
		select {
		case w := <-c.finished:
			c.done = append(c.done, w)
		case <-ready:
		case <-retry:
		case <-c.ctx.Done():
		case <-c.life.stopping.done:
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

// exchange stores the results that are in, and hands out up to want messages. It returns why it handed out fewer.
func (c *consumer) exchange(want int) error {
	c.results = c.results[:0]
	for _, w := range c.done {
		c.results = append(c.results, w.claim)
	}
	taken, none, err := c.source.exchange(c.results, c.taken[:0], want)
	if err != nil {
		return err
	}
	for _, w := range c.done {
		w.claim = nil
	}
	c.idle, c.done, c.taken = append(c.idle, c.done...), c.done[:0], taken
	c.handOut()
	return none
}

func (c *consumer) handOut() {
	c.starting.Add(int32(len(c.taken)))
	for len(c.idle) < len(c.taken) {
		w := &worker{jobs: make(chan claim, 1)}
		c.workers, c.idle = append(c.workers, w), append(c.idle, w)
		go c.work(w)
	}
	rest := len(c.idle) - len(c.taken)
	for i, w := range c.idle[rest:] {
		w.claim = c.taken[i]
		w.jobs <- w.claim
	}
	c.idle = c.idle[:rest]
}

// windDown waits for the running handlers, and settles every claim.
func (c *consumer) windDown() error {
	stop, graceOver, cause := c.ctx.Done(), (<-chan time.Time)(nil), error(nil)
	for cause == nil && c.busy() > 0 {
		_ = c.exchange(0) // finish tries again
		select {
		case w := <-c.finished:
			c.done = append(c.done, w)
			c.collect()
		case <-stop:
			stop, graceOver = nil, time.After(c.ShutdownGrace)
		case <-graceOver:
			cause = errGraceOver
		case <-c.life.released.done:
			cause = cmp.Or(c.source.failure(), ErrClosed)
		}
	}
	var last []claim
	for _, w := range c.workers {
		if w.claim == nil {
			continue
		}
		// The result is fixed before the handler hears of it, or the error that
		// the interruption causes would count as a failed attempt.
		link := w.claim.link()
		if _, running := link.result(); running && errors.Is(cause, errGraceOver) {
			link.log(slog.LevelWarn, "a handler outlasted the shutdown grace")
		}
		link.end(cause)
		last = append(last, w.claim)
	}
	err := c.source.finish(last)
	if errors.Is(err, ErrClosed) {
		<-c.life.released.done // Close stores the results
		return nil
	}
	return err
}

func (c *consumer) dismiss() {
	for _, w := range c.workers {
		close(w.jobs)
	}
}

// work runs one worker's jobs.
func (c *consumer) work(w *worker) {
	exited := true
	defer func() {
		if exited { // by runtime.Goexit
			go c.work(w)
		}
	}()
	for held := range w.jobs {
		c.starting.Add(-1)
		c.run(w, held)
	}
	exited = false
}

func (c *consumer) run(w *worker, held claim) {
	ctx, cancel := context.WithCancelCause(c.base)
	j, o := &job{Context: ctx, link: held.link()}, outcome{kind: failure, cause: "the handler called runtime.Goexit"}
	defer func() {
		if v := recover(); v != nil {
			o = outcomeOf(failure, fmt.Errorf("panic: %v", v))
			j.link.log(slog.LevelError, "a handler panicked", slog.String("panic", fmt.Sprint(v)), slog.String("stack", string(debug.Stack())))
		}
		j.link.finish(o)
		cancel(nil)
		held.handled()
		c.finished <- w
	}()

	err := held.load(&j.delivery)
	if err != nil && !errors.Is(err, ErrStale) && !errors.Is(err, ErrClosed) {
		j.link.log(slog.LevelError, "cannot read a message", slog.Any("error", err))
	}
	if err != nil || isClosed(c.ctx.Done()) || c.life.stopping.reached() || !j.link.begin(cancel, j.delivery.Key) {
		o = outcome{kind: unstarted}
		return
	}
	switch err := c.handler(j, &j.delivery); {
	case err == nil:
		o = outcome{kind: ack}
	case c.ctx.Err() != nil && errors.Is(err, context.Canceled), c.life.closing.reached() && errors.Is(err, ErrClosed):
		o = outcome{kind: requeue} // the shutdown cut it off
	default:
		o = outcomeOf(failure, err)
	}
}

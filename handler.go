package dueq

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"
)

// A Handler deals with one delivery. Returning nil acks it. An error, a panic
// or [runtime.Goexit] is a failed attempt, as with Nack. If the handler has
// settled the delivery itself, what it returns does not matter.
//
// Its context has the values of Consume's. It ends at the ack deadline, when
// the message is cancelled, when the store is closed and when the shutdown grace
// runs out; [context.Cause] says which. Enqueueing the delivery's own Key with
// that context means Replace, so a handler can schedule its next run.
type Handler func(ctx context.Context, d *Delivery) error

// JSON returns a Handler that decodes each body into a T for h. A body that
// does not decode is rejected at once, since no retry could mend it.
func JSON[T any](h func(ctx context.Context, d *Delivery, body T) error) Handler {
	return func(ctx context.Context, d *Delivery) error {
		var body T
		if err := json.Unmarshal(d.Body, &body); err != nil {
			return d.Reject(ctx, fmt.Errorf("decoding the body as %T: %w", body, err))
		}
		return h(ctx, d, body)
	}
}

// A handlerLink joins a lease to the handler that works on it, if there is one.
type handlerLink struct {
	mu      sync.Mutex
	cancel  context.CancelCauseFunc // nil until the handler starts
	ended   bool                    // too late to start
	running bool
	fixed   bool // outcome is final
	outcome outcome
	key     string // the delivery's, as it was handed over
}

// begin reports whether the handler may start.
func (h *handlerLink) begin(cancel context.CancelCauseFunc, key string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cancel, h.key, h.running = cancel, key, !h.ended && !h.fixed
	return h.running
}

func (h *handlerLink) finish(o outcome) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.running = false; !h.fixed {
		h.outcome, h.fixed = o, true
	}
}

// abandon fixes the outcome, and reports whether the handler is still running.
func (h *handlerLink) abandon() bool {
	h.result()
	return h.isRunning()
}

// result returns the handler's outcome. If there is none yet, it becomes a requeue for good.
func (h *handlerLink) result() outcome {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.fixed {
		h.outcome, h.fixed = outcome{kind: requeue}, true
	}
	return h.outcome
}

func (h *handlerLink) isRunning() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.running
}

// end ends the handler's context, or keeps it from starting.
func (h *handlerLink) end(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended = true; h.cancel != nil {
		h.cancel(cause)
	}
}

// hangAfter is how long a handler may ignore the end of its context before that is logged.
const hangAfter = 5 * time.Second

// interrupt ends the handler's context, and watches that it returns.
func (l *lease) interrupt(cause error) {
	l.handler.end(cause)
	if !l.handler.isRunning() {
		return
	}
	s := l.queue.store
	time.AfterFunc(hangAfter, func() {
		if l.handler.isRunning() && !isClosed(s.closing) {
			s.logLater(slog.LevelError, "dueq: a handler hangs on after its context ended, and keeps its worker",
				append(l.logAttrs(), slog.Any("cause", cause))...)
		}
	})
}

// A job is a handler's context and its delivery, in one allocation.
type job struct {
	context.Context
	delivery Delivery
	lease    *lease
}

type leaseKey struct{}

func (j *job) Value(key any) any {
	if key == (leaseKey{}) {
		return j.lease
	}
	return j.Context.Value(key)
}

// leaseOf returns the lease of the handler whose context this is, or nil.
func leaseOf(ctx context.Context) *lease {
	l, _ := ctx.Value(leaseKey{}).(*lease)
	return l
}

// delivers reports whether l is the delivery, from q, of a message with this key.
func (l *lease) delivers(q *Queue, key string) bool {
	return l != nil && l.queue == q && l.handler.key == key
}

// work runs one worker's jobs.
func (c *consumer) work(w *worker) {
	exited := true
	defer func() {
		if exited {
			go c.work(w)
		}
	}()
	for l := range w.jobs {
		c.starting.Add(-1)
		c.run(w, l)
	}
	exited = false
}

func (c *consumer) run(w *worker, l *lease) {
	s := c.queue.store
	ctx, cancel := context.WithCancelCause(c.base)
	o := outcome{kind: failure, cause: "the handler called runtime.Goexit"}
	defer func() {
		if v := recover(); v != nil {
			o = outcomeOf(failure, fmt.Errorf("panic: %v", v))
			s.opts.Logger.LogAttrs(c.base, slog.LevelError, "dueq: a handler panicked",
				append(l.logAttrs(), slog.Any("panic", v), slog.String("stack", string(debug.Stack())))...)
		}
		l.handler.finish(o)
		cancel(nil)
		c.finished <- w
	}()

	j := &job{Context: ctx, lease: l}
	err := s.deliver(l, &j.delivery)
	if err != nil && !errors.Is(err, ErrStale) && !errors.Is(err, ErrClosed) {
		s.opts.Logger.LogAttrs(c.base, slog.LevelError, "dueq: cannot read a message", append(l.logAttrs(), slog.Any("error", err))...)
	}
	if err != nil || isClosed(c.ctx.Done()) || isClosed(s.stopping) || !l.handler.begin(cancel, j.delivery.Key) {
		o = outcome{kind: unstarted}
		return
	}
	switch err := c.handler(j, &j.delivery); {
	case err == nil:
		o = outcome{kind: ack}
	case c.ctx.Err() != nil && errors.Is(err, context.Canceled), isClosed(s.closing) && errors.Is(err, ErrClosed):
		o = outcome{kind: requeue} // the shutdown cut it off
	default:
		o = outcomeOf(failure, err)
	}
}

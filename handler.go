package dueq

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"
)

// A Handler deals with one delivery. Returning nil acks it. An error, a panic
// or [runtime.Goexit] is a failed attempt, as with Nack. If the handler has
// settled the delivery itself, what it returns does not matter. Returning
// [context.Canceled] once Consume's context has ended costs no attempt.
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

// A claim is a consumer's hold on a message, in a queue of either kind.
type claim interface {
	link() *handlerLink
	// load reads the message into d. If it cannot, it settles the claim, and
	// returns ErrStale where the consumer should just go on to the next.
	load(d *Delivery) error
	// handled runs on the worker, once the link has the handler's result.
	handled()
	settle(outcome) error
	extend(by time.Duration) error
}

// A queueIdentity is the part of a queue that a handler's link needs.
type queueIdentity struct {
	name string
	life *lifecycle
}

// A handlerLink joins a claim to the handler that works on it, if there is one.
type handlerLink struct {
	from *queueIdentity
	id   ID

	mu      sync.Mutex
	cancel  context.CancelCauseFunc // nil until the handler starts
	watch   *time.Timer             // stopped when it returns
	ended   bool                    // too late to start
	running bool
	fixed   bool // outcome is final
	outcome outcome
	key     string // the delivery's, as it was handed over
}

func (h *handlerLink) link() *handlerLink { return h }

func (h *handlerLink) log(level slog.Level, msg string, attrs ...slog.Attr) {
	h.from.life.logLater(level, "dueq: "+msg, append(attrs, slog.String("queue", h.from.name), slog.Uint64("id", uint64(h.id)))...)
}

func (h *handlerLink) errStale() error {
	return errorf(ErrStale, "message %d was settled, cancelled or kept past its ack deadline", h.id)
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
	if h.watch != nil {
		h.watch.Stop()
	}
}

// result returns the handler's outcome, and whether it is still running. If
// there is no outcome yet, it becomes a requeue for good.
func (h *handlerLink) result() (o outcome, running bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.fixed {
		h.outcome, h.fixed = outcome{kind: requeue}, true
	}
	return h.outcome, h.running
}

// end ends the handler's context, or keeps it from starting.
func (h *handlerLink) end(cause error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended = true; h.cancel != nil {
		h.cancel(cause)
	}
}

// unlessReturned calls f after a time, if the handler is running now and still is then.
func (h *handlerLink) unlessReturned(wait time.Duration, f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.watch != nil {
		h.watch.Stop()
	}
	if h.running {
		h.watch = time.AfterFunc(wait, f)
	}
}

// The causes with which a handler's context ends, beside ErrClosed.
var (
	errAckDeadline = errors.New("dueq: the ack deadline passed")
	errCancelled   = errors.New("dueq: the message was cancelled")
	errGraceOver   = errors.New("dueq: the shutdown grace ran out")
)

// hangAfter is how long a handler may ignore the end of its context before that is logged.
const hangAfter = 5 * time.Second

// interrupt ends the handler's context, and watches that it returns.
func (h *handlerLink) interrupt(cause error) {
	h.end(cause)
	h.unlessReturned(hangAfter, func() {
		if !h.from.life.closing.reached() {
			h.log(slog.LevelError, "a handler hangs on after its context ended, and keeps its worker", slog.Any("cause", cause))
		}
	})
}

func (h *handlerLink) missedDeadline() {
	h.log(slog.LevelWarn, "a consumer kept a message past its ack deadline")
	h.interrupt(errAckDeadline)
}

// keepDeadline holds a handler to its ack deadline after its claim has ended early.
func (h *handlerLink) keepDeadline(left time.Duration) {
	h.unlessReturned(left, func() { h.interrupt(errAckDeadline) })
}

// A job is a handler's context and its delivery, in one allocation.
type job struct {
	context.Context
	delivery Delivery
	link     *handlerLink
}

type linkKey struct{}

func (j *job) Value(key any) any {
	if key == (linkKey{}) {
		return j.link
	}
	return j.Context.Value(key)
}

// handlerOf returns the link of the handler whose context this is, or nil.
func handlerOf(ctx context.Context) *handlerLink {
	h, _ := ctx.Value(linkKey{}).(*handlerLink)
	return h
}

// replaces reports whether m, sent to q by this handler or by none, takes the place of its key's holder.
func (h *handlerLink) replaces(q *queueIdentity, m *draft) bool {
	return m.Replace || h != nil && h.from == q && h.key == m.Key
}

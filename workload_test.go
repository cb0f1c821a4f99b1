package dueq

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"
)

// A workload does random operations one at a time, each of them one atomic change.
type workload struct {
	*Store
	rng  *rand.Rand
	sent int
	held []*Delivery
}

func (w *workload) setUp() []func() error {
	declare := func(name string, cfg QueueConfig) func() error {
		return func() error {
			_, err := w.Queue(name, &cfg)
			return err
		}
	}
	return []func() error{
		declare("a", QueueConfig{MaxLength: 6, MaxAttempts: 2, Backoff: Steps(0), DedupWindow: time.Hour}),
		declare("b", QueueConfig{MaxLength: 4, Overflow: RejectPublishDLX, TTL: time.Hour}),
		declare("a.dead", QueueConfig{MaxLength: 5}),
		declare("b.dead", QueueConfig{MaxLength: 5}),
		func() error { return w.DeclareExchange(bg, "all", Fanout) },
		func() error { return w.Bind(bg, Binding{"all", "a", ""}) },
		func() error { return w.Bind(bg, Binding{"all", "b", ""}) },
		declare("c", QueueConfig{MaxLength: 1, DeadLetter: Route{Exchange: "all"}}),
	}
}

func (w *workload) message() Message {
	w.sent++
	m := Message{
		Body:  fmt.Appendf(nil, "message %d%s", w.sent, strings.Repeat(".", pick(w.rng, 0, 20, 300))),
		Delay: pick(w.rng, 0, 0, time.Minute), Key: pick(w.rng, "", "", "k1", "k2"),
	}
	m.Replace = m.Key != "" && w.rng.IntN(2) == 0
	if w.rng.IntN(4) == 0 {
		m.Headers = map[string]string{"n": fmt.Sprint(w.sent)}
	}
	return m
}

// next returns an operation, and whether its success means that it is durable.
func (w *workload) next() (op func() error, confirms bool) {
	q, _ := w.Lookup(pick(w.rng, "a", "a", "b", "c", "a.dead"))
	var id ID
	for m, err := range q.List(bg, &ListOptions{OmitBodies: true}) {
		if err == nil && (id == 0 || w.rng.IntN(2) == 0) {
			id = m.ID
		}
	}
	ms := []Message{w.message(), w.message(), w.message()}
	switch choice := w.rng.IntN(20); {
	case choice < 4:
		return func() error { return errorOf(q.Enqueue(bg, ms[0])) }, true
	case choice < 6:
		return func() error { return errorOf(q.EnqueueBatch(bg, ms)) }, true
	case choice < 8:
		return func() error { return errorOf(w.Publish(bg, "all", ms[0])) }, true
	case choice < 12:
		return func() error {
			d, err := q.TryReceive(bg)
			if err == nil {
				w.held = append(w.held, d)
			}
			return err
		}, false
	case choice < 16 && len(w.held) > 0:
		d := w.held[0]
		w.held = w.held[1:]
		return pick(w.rng,
			func() error { return d.Ack(bg) }, func() error { return d.Nack(bg, errBoom) },
			func() error { return d.Requeue(bg, time.Minute) }, func() error { return d.Reject(bg, errBoom) },
		), true
	}
	return pick(w.rng,
		func() error { return errorOf(q.Cancel(bg, id)) }, func() error { return q.Reschedule(bg, id, time.Time{}) },
		func() error { return q.Redrive(bg, id) }, func() error { return errorOf(q.Purge(bg)) },
		func() error { return q.Pause(bg) }, func() error { return q.Resume(bg) }, func() error { return q.Resume(bg) },
	), true
}

func errorOf[T any](_ T, err error) error { return err }

// isAnswer reports whether err is the queue's answer rather than the storage's failure.
func isAnswer(err error) bool {
	for _, kind := range []error{ErrEmpty, ErrStale, ErrNotFound, ErrQueueFull, ErrKeyTaken} {
		if errors.Is(err, kind) {
			return true
		}
	}
	return err == nil
}

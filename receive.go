package dueq

import (
	"context"
	"errors"
	"log/slog"
)

// Receive waits until a message is due and returns it. The caller must settle it.
func (q *Queue) Receive(ctx context.Context) (*Delivery, error) {
	return q.receive(ctx, true)
}

// TryReceive is Receive that returns [ErrEmpty] instead of waiting.
func (q *Queue) TryReceive(ctx context.Context) (*Delivery, error) {
	return q.receive(ctx, false)
}

func (q *Queue) receive(ctx context.Context, block bool) (*Delivery, error) {
	s, watching := q.store, false
	defer func() {
		if watching {
			s.addWatchers(-1)
		}
	}()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for needs := ownWritten; ; {
		var l *lease
		var none error
		err := s.transact(needs, func(tx *txn) error {
			if l, none = tx.take(q); l == nil && block && !watching {
				watching = true
				tx.watchers++
			}
			return nil
		})
		needs = ownWritten
		switch {
		case err != nil:
			q.wake() // in case this call used up the token
		case l != nil:
			d := new(Delivery)
			if err = l.load(d); err == nil {
				return d, nil
			} else if errors.Is(err, ErrStale) {
				continue
			}
		case errors.Is(none, errNotYet) && !block:
			needs = confirmed
		case block && (errors.Is(none, errNotYet) || errors.Is(none, ErrEmpty)):
			err = q.awaitSignal(ctx)
		default:
			err = none
		}
		if err != nil {
			return nil, err
		}
	}
}

func (q *Queue) awaitSignal(ctx context.Context) error {
	select {
	case <-q.signal:
	case <-q.store.stopping.done:
	case <-ctx.Done():
		return ctx.Err()
	}
	return nil
}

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
	q.store.addWatchers(+1)
	defer q.store.addWatchers(-1)
	defer q.wake() // in case this call used up the token
	return q.consume(ctx, &leaseSource{queue: q}, h, opts)
}

func (s *Store) addWatchers(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.watchers += n
}

// A leaseSource feeds Consume from an embedded queue. Results and takes share a commit.
type leaseSource struct {
	queue *Queue
	taken []*lease
}

func (src *leaseSource) ready() <-chan struct{} { return src.queue.signal }

func (src *leaseSource) failure() error { return src.queue.store.Err() }

// mostTakes bounds one exchange, so that workers read their messages while the next are being taken.
const mostTakes = 32

func (src *leaseSource) exchange(done, taken []claim, want int) (_ []claim, none, err error) {
	if want == 0 {
		src.queue.wake() // in case this call used up the token
	}
	err = src.store(unhurried, done, func(tx *txn) {
		for src.taken, none = src.taken[:0], nil; len(src.taken) < min(want, mostTakes) && none == nil; {
			var l *lease
			if l, none = tx.take(src.queue); l != nil {
				src.taken = append(src.taken, l)
			}
		}
	})
	if err != nil {
		return nil, nil, err
	}
	if none == nil && len(src.taken) < want {
		none = errNotYet // the last take has woken the queue, if it has more
	}
	shareReads(src.taken)
	for _, l := range src.taken {
		taken = append(taken, l)
	}
	return taken, none, nil
}

func (src *leaseSource) finish(done []claim) error { return src.store(synced, done, func(*txn) {}) }

func (src *leaseSource) store(needs durability, done []claim, then func(*txn)) error {
	src.queue.store.easeTightness()
	return src.queue.store.transact(needs, func(tx *txn) error {
		for _, held := range done {
			l := held.(*lease) // they come from exchange
			// If this fails, the ack deadline brings the message back.
			if err := tx.try(func() error { return tx.release(l) }); err != nil {
				l.log(slog.LevelError, "cannot settle a delivery", slog.Any("error", err))
			}
		}
		then(tx)
		return nil
	})
}

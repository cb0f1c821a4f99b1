package dueqnats

import (
	"context"
	"errors"
	"fmt"
	"reflect"

	"github.com/dueq/dueq"
)

// Move empties an embedded store into the cluster, and returns how many
// messages it moved. They keep their due times, keys, attempts and history, and
// get new IDs. A queue that the cluster does not have is declared with its config.
// Stop the embedded store's producers and consumers first. A paused queue is refused.
//
// Each message leaves only once the cluster has it, so Move can be interrupted
// and run again. It stops at a message that the cluster cannot take, such as one
// whose Key another holds there; that one stays, with those behind it.
func Move(ctx context.Context, from *dueq.Store, to *dueq.RemoteStore) (moved int, err error) {
	var pairs []pair // all declared first, so that what is unsupported is refused before anything has moved
	for _, q := range from.Queues() {
		more, err := declare(q, to)
		if err != nil {
			return 0, fmt.Errorf("queue %q: %w", q.Name(), err)
		}
		pairs = append(pairs, more...)
	}
	for _, p := range pairs {
		for m, err := range p.from.List(ctx, nil) {
			if err == nil {
				err = p.move(ctx, m)
			}
			if err != nil {
				return moved, fmt.Errorf("queue %q: %w", p.from.Name(), err)
			}
			moved++
		}
	}
	return moved, nil
}

type pair struct {
	from *dueq.Queue
	to   *dueq.RemoteQueue
}

func declare(q *dueq.Queue, to *dueq.RemoteStore) (pairs []pair, err error) {
	for _, from := range []*dueq.Queue{q, q.Dead()} {
		if from.Stats().Paused {
			return nil, fmt.Errorf("%w: it is paused, and the cluster would deliver; resume it first", errors.ErrUnsupported)
		}
		remote, err := to.Lookup(from.Name())
		if errors.Is(err, dueq.ErrNotFound) || err == nil && from != q && isDefault(remote.Config()) {
			remote, err = to.Queue(from.Name(), new(from.Config()))
		}
		if err != nil {
			return nil, err
		}
		pairs = append(pairs, pair{from, remote})
	}
	return pairs, nil
}

func isDefault(cfg dueq.QueueConfig) bool { return reflect.ValueOf(cfg).IsZero() }

func (p pair) move(ctx context.Context, m *dueq.StoredMessage) error {
	if !m.Replaced {
		receipt, err := p.to.Import(ctx, m)
		if err != nil {
			return fmt.Errorf("message %d: %w", m.ID, err)
		}
		if receipt.Duplicate {
			return fmt.Errorf("%w: message %d has the key %.100q, as has message %d in the cluster", dueq.ErrKeyTaken, m.ID, m.Key, receipt.ID)
		}
	}
	_, err := p.from.Cancel(context.WithoutCancel(ctx), m.ID)
	if errors.Is(err, dueq.ErrNotFound) { // it has expired meanwhile, and will in the cluster
		return nil
	}
	return err
}

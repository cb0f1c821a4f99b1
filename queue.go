package dueq

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
)

// A Queue delivers its messages in order of due time, then of arrival.
type Queue struct {
	queueIdentity
	store  *Store
	dead   *Queue
	signal chan struct{} // holds a token when there may be something to deliver

	// Guarded by store.mu.
	queueSettings
	bin      *bin
	counters [eventCount]int64
	taken    timeline // the leases, by when they began
	lateness Histogram
	deleted  bool
	unseen   bool // it is in index.unseen
}

const deadSuffix = ".dead"

func newQueue(s *Store, name string) *Queue {
	q := &Queue{queueIdentity: queueIdentity{name, &s.lifecycle}, store: s, signal: make(chan struct{}, 1)}
	if q.isDead() {
		q.dead = q
	}
	return q
}

// Queue declares a queue and returns it. A nil config means the stored one, or
// the defaults for a new queue. Another config updates the queue in place and
// keeps its messages.
//
// A name is any text of up to 1,024 bytes. The suffix ".dead" is reserved: it
// names the dead queue of a queue that exists, and gives that a config.
func (s *Store) Queue(name string, cfg *QueueConfig) (*Queue, error) {
	if s.opts.ReadOnly && cfg == nil {
		return s.Lookup(name)
	}
	err := checkDeclaration(name, cfg)
	if err != nil {
		return nil, err
	}
	var q *Queue
	err = s.transact(confirmed, func(tx *txn) (err error) {
		q, err = tx.declare(name, cfg)
		return err
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

func checkDeclaration(name string, cfg *QueueConfig) error {
	if err := checkName("the queue's name", name); err != nil || cfg == nil {
		return err
	}
	return cfg.validate()
}

func errNoParent(name string) error {
	return errorf(ErrInvalid, "the suffix %q is for dead queues, and %q has none: %w", deadSuffix, strings.TrimSuffix(name, deadSuffix), ErrNotFound)
}

func (tx *txn) declare(name string, cfg *QueueConfig) (*Queue, error) {
	if tx.queues[name] == nil {
		if strings.HasSuffix(name, deadSuffix) {
			return nil, errNoParent(name)
		}
		tx.catalog(recordQueue, queueItem(name, queueSettings{binNumber: tx.topBin + 1}))
		tx.catalog(recordQueue, queueItem(name+deadSuffix, queueSettings{binNumber: tx.topBin + 1}))
	}
	q := tx.queues[name]
	if cfg == nil || cfg.equal(q.config) {
		return q, nil
	}
	if err := cmp.Or(cfg.checkStorable(tx.now), tx.checkRoute(cfg.DeadLetter)); err != nil {
		return nil, err
	}
	tx.change(q, func(s *queueSettings) { s.config = *cfg })
	return q, nil
}

func (tx *txn) change(q *Queue, edit func(*queueSettings)) {
	settings := q.queueSettings
	edit(&settings)
	tx.catalog(recordQueue, queueItem(q.name, settings))
}

// Lookup returns a queue that exists, or [ErrNotFound].
func (s *Store) Lookup(name string) (*Queue, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, ErrClosed
	}
	return s.queue(name)
}

func (st *state) queue(name string) (*Queue, error) {
	if q := st.queues[name]; q != nil {
		return q, nil
	}
	return nil, errNoQueue(name)
}

func errNoQueue(name string) error { return errorf(ErrNotFound, "there is no queue %.100q", name) }

// Queues returns every queue but the dead queues, by name. [Queue.Dead] leads to those.
func (s *Store) Queues() []*Queue {
	s.mu.Lock()
	queues := slices.DeleteFunc(slices.Collect(maps.Values(s.queues)), (*Queue).isDead)
	s.mu.Unlock()
	slices.SortFunc(queues, func(a, b *Queue) int { return strings.Compare(a.name, b.name) })
	return queues
}

// DeleteQueue deletes a queue with its messages, bindings and dead queue.
// Its deliveries become stale, and its methods return [ErrNotFound].
func (s *Store) DeleteQueue(ctx context.Context, name string) error {
	return s.update(ctx, func(tx *txn) error {
		q, err := tx.queue(name)
		if err != nil {
			return err
		}
		if q.isDead() {
			return errorf(ErrInvalid, "%q goes with its queue; purge it instead", name)
		}
		tx.deleteQueue(q.dead)
		tx.deleteQueue(q)
		return nil
	})
}

func (tx *txn) deleteQueue(q *Queue) {
	for _, m := range slices.Collect(q.bin.unacked.ascend(firstMark)) {
		tx.cancel(m.id())
	}
	tx.catalog(recordDeleteQueue, catalogItem{Binding: Binding{Queue: q.name}})
}

// Name returns the queue's name.
func (q *Queue) Name() string { return q.name }

// Dead returns the queue's dead queue, "<name>.dead". It is an ordinary queue,
// with no limit and no TTL unless it is declared with them; a TTL there is the
// retention of dead letters. A dead queue's Dead is itself, and what dies in it
// is discarded and counted.
func (q *Queue) Dead() *Queue { return q.dead }

// Config returns the queue's config as it was declared, with zero for defaults.
func (q *Queue) Config() QueueConfig {
	q.store.mu.Lock()
	defer q.store.mu.Unlock()
	return q.config
}

func (q *queueIdentity) isDead() bool { return strings.HasSuffix(q.name, deadSuffix) }

func (q *Queue) wake() { signal(q.signal) }

// update is Store.update for a queue that must still exist.
func (q *Queue) update(ctx context.Context, op operation) error {
	return q.store.update(ctx, func(tx *txn) error {
		if err := q.gone(); err != nil {
			return err
		}
		return op(tx)
	})
}

func (q *Queue) gone() error {
	if q.deleted {
		return errorf(ErrNotFound, "queue %q has been deleted", q.name)
	}
	return nil
}

// find returns the entry of a message in this queue.
func (q *Queue) find(id ID) (e entry, err error) {
	if !q.store.messages.get(id, &e) || e.bin != q.binNumber || e.is(remembered) || q.deleted {
		return e, errorf(ErrNotFound, "queue %q has no message %d", q.name, id)
	}
	return e, nil
}

// holder returns the entry that has a key in this queue. It may be a remembered one.
func (q *Queue) holder(key digest) (e entry, ok bool) {
	if key.isZero() || q.bin.keys.len == 0 {
		return e, false
	}
	for m := range q.bin.keys.ascend(mark{at: key[0]}) {
		if m.at != key[0] {
			break
		}
		if q.store.messages.get(m.id(), &e); e.key == key {
			return e, true
		}
	}
	return e, false
}

// findKey returns the entry of the message that holds a key in this queue.
func (q *Queue) findKey(key string, sum digest) (entry, error) {
	e, ok := q.holder(sum)
	if !ok || e.is(remembered) || q.deleted {
		return e, errorf(ErrNotFound, "queue %q has no message with key %.100q", q.name, key)
	}
	return e, nil
}

// fits reports whether the limits would hold with so many more messages and bytes.
func (q *Queue) fits(messages int, bytes int64) bool {
	return (q.config.MaxLength == 0 || q.bin.waiting+messages <= q.config.MaxLength) && q.fitsBytes(bytes)
}

func (q *Queue) fitsBytes(bytes int64) bool {
	return q.config.MaxBytes == 0 || q.bin.bytes+bytes <= q.config.MaxBytes
}

func (q *Queue) neverFits(bodySize int64) error {
	if limit := q.config.MaxBytes; limit != 0 && bodySize > limit {
		return errorf(ErrTooLarge, "the body has %d bytes; MaxBytes of queue %q is %d", bodySize, q.name, limit)
	}
	return nil
}

func (q *Queue) errFull() error {
	return errorf(ErrQueueFull, "%q has MaxLength %d and MaxBytes %d", q.name, q.config.MaxLength, q.config.MaxBytes)
}

func (q *Queue) policy() policy { return policy{&q.config, q.isDead()} }

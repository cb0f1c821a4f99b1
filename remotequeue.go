package dueq

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/dueq/dueq/internal/codec"
	"github.com/dueq/dueq/internal/driver"
)

// A RemoteQueue is a queue of a [RemoteStore]. Its methods mean what those of [Queue] do.
//
// A server has no transactions, so each change writes the message's next
// version before it removes the last, and only the writer of a replacement
// removes what that replaces. A fault or a race repeats a message, and never loses one.
type RemoteQueue struct {
	queueIdentity
	store     *RemoteStore
	records   driver.Queue
	dead      *RemoteQueue
	config    atomic.Pointer[QueueConfig]
	lastStats atomic.Pointer[Stats]
}

// Name returns the queue's name.
func (q *RemoteQueue) Name() string { return q.name }

// Dead is [Queue.Dead].
func (q *RemoteQueue) Dead() *RemoteQueue { return q.dead }

// Config is [Queue.Config].
func (q *RemoteQueue) Config() QueueConfig { return *q.config.Load() }

func (q *RemoteQueue) policy() policy { return policy{q.config.Load(), q.isDead()} }

// A parcel is one version of a message, whole.
type parcel struct {
	entry
	envelope envelope
	body     []byte
	seq      uint64 // of the record that it was read from
	delayed  bool   // that record has not been released for delivery
}

func (p *parcel) code(c *codec.Coder) {
	c.Fixed(&p.due)
	codec.Int(c, &p.expires)
	codec.Int(c, &p.failures)
	codec.Int(c, &p.flags)
	codec.Int(c, &p.letter)
	p.envelope.code(c)
	c.Blob(&p.body)
	c.Require(p.letter < reasonCount)
}

func (p *parcel) slot() driver.Slot { return driver.Slot{ID: uint64(p.id), Key: driver.Key(p.key)} }

// unwrap returns a record's parcel. One that cannot be read has the whole record as its body.
func unwrap(r driver.Record) (p *parcel, err error) {
	p = new(parcel)
	if err = decodeRemote(r.Data, p.code); err != nil {
		*p = parcel{envelope: envelope{partial: true}, body: r.Data}
	}
	p.id, p.key, p.seq, p.delayed, p.bodySize = ID(r.ID), digest(r.Key), r.Seq, r.Delayed, uint32(len(p.body))
	return p, err
}

func (q *RemoteQueue) wrap(p *parcel) driver.Record {
	r := driver.Record{Slot: p.slot(), Data: encodeRemote(p.code)}
	if p.due > q.store.now() {
		r.Due = time.Unix(0, p.due)
	}
	return r
}

// watchExpiry comes before the message is written: a timer too many is harmless.
func (q *RemoteQueue) watchExpiry(ctx context.Context, p *parcel) error {
	if p.expires == 0 {
		return nil
	}
	return q.store.setTimer(ctx, timer{q.name, p.id, p.expires})
}

// rewatchExpiry comes after, since a timer may have fired meanwhile and found nothing to do.
func (q *RemoteQueue) rewatchExpiry(ctx context.Context, p *parcel) {
	const clockSkew = time.Second
	if p.hasExpired(laterOrLatest(q.store.now(), clockSkew)) {
		if err := q.watchExpiry(ctx, p); err != nil {
			q.life.logger.Warn("dueq: a message may expire only when it comes to be delivered", "queue", q.name, "id", p.id, "error", err)
		}
	}
}

// Enqueue is [Queue.Enqueue].
func (q *RemoteQueue) Enqueue(ctx context.Context, m Message) (Receipt, error) {
	receipts, err := q.EnqueueBatch(ctx, []Message{m})
	if err != nil {
		return Receipt{}, err
	}
	return receipts[0], nil
}

// EnqueueBatch is [Queue.EnqueueBatch], for as many messages as the server can
// store atomically. Keys are not supported in a batch of more than one.
func (q *RemoteQueue) EnqueueBatch(ctx context.Context, ms []Message) ([]Receipt, error) {
	drafts, _, err := q.store.opts.prepare(nil, ms)
	if err != nil {
		return nil, err
	}
	return q.deposit(ctx, drafts)
}

// Import is [Queue.Import] for one message. If the message has an ID and an
// EnqueuedAt, and is here from an earlier Import, nothing more is stored.
func (q *RemoteQueue) Import(ctx context.Context, m *StoredMessage) (Receipt, error) {
	drafts, _, err := q.store.opts.prepareStored([]StoredMessage{*m})
	if err != nil {
		return Receipt{}, err
	}
	receipts, err := q.deposit(ctx, drafts)
	if err != nil {
		return Receipt{}, err
	}
	return receipts[0], nil
}

func (q *RemoteQueue) deposit(ctx context.Context, drafts []draft) ([]Receipt, error) {
	ctx, err := q.store.begin(ctx)
	if err != nil {
		return nil, err
	}
	receipts, records, parcels := make([]Receipt, len(drafts)), make([]driver.Record, len(drafts)), make([]*parcel, len(drafts))
	for i := range drafts {
		m := &drafts[i]
		if m.Key != "" && len(drafts) > 1 {
			return nil, errorf(errUnsupported, "a Key in a batch: the server cannot pass over a duplicate and store the rest")
		}
		p, err := q.address(m)
		if err == nil {
			records[i] = q.wrap(p)
			err = checkSize("with its keys and headers, the message", len(records[i].Data), q.store.driver.MaxData()-historyRoom/2)
		}
		if err == nil {
			err = q.watchExpiry(ctx, p)
		}
		if err != nil {
			return nil, blame(err, i, len(drafts))
		}
		parcels[i], receipts[i] = p, Receipt{ID: p.id, Queue: q.name, DeliverAt: time.Unix(0, p.due)}
	}
	if len(drafts) == 1 && (drafts[0].Key != "" || drafts[0].past != nil) {
		replace := handlerOf(ctx).replaces(&q.queueIdentity, &drafts[0])
		holder, err := q.occupy(ctx, parcels[0], func(*parcel) bool { return replace })
		if holder != nil {
			receipts[0] = Receipt{holder.id, q.name, time.Unix(0, holder.due), holder.id != receipts[0].ID}
		}
		return receipts, err
	}
	if err := q.records.Add(ctx, records...); err != nil {
		return nil, err
	}
	for _, p := range parcels {
		q.rewatchExpiry(ctx, p)
	}
	return receipts, nil
}

func (q *RemoteQueue) address(m *draft) (*parcel, error) {
	p, seed := &parcel{body: m.Body}, uint64(0)
	if m.past != nil && m.past.ID != 0 && !m.past.EnqueuedAt.IsZero() {
		seed = uint64(digestOf(fmt.Sprint(m.past.ID, m.past.EnqueuedAt.UnixNano()))[0])
	}
	p.id = ID(driver.NewSlot(driver.Key(digestOf(m.Key)), seed).ID)
	return p, m.address(&p.entry, &p.envelope, "", q.config.Load().TTL, q.store.now())
}

// occupy stores p if nothing has its key, or its ID if it has none, or if replace
// accepts the holder. If not, it returns the holder.
func (q *RemoteQueue) occupy(ctx context.Context, p *parcel, replace func(holder *parcel) bool) (*parcel, error) {
	for holder := new(parcel); ; {
		seq, err := q.records.Swap(ctx, q.wrap(p), p.slot(), holder.seq)
		if err == nil {
			q.rewatchExpiry(ctx, p)
			return nil, q.displace(ctx, holder, p, seq)
		}
		if !errors.Is(err, driver.ErrConflict) {
			return nil, err
		}
		switch holder, err = q.latestIn(ctx, p.slot()); {
		case errors.Is(err, ErrNotFound): // it has just gone, or is still being written
			holder = new(parcel)
			time.Sleep(rand.N(conflictPause))
		case err != nil:
			return nil, err
		case replace(holder):
		default:
			if expired, err := q.expire(ctx, holder); err != nil || !expired { // its timer may be late
				return holder, err
			}
			holder = new(parcel)
		}
	}
}

const conflictPause = 4 * time.Millisecond

// displace removes the holder, if any, whose place p has taken as record seq.
func (q *RemoteQueue) displace(ctx context.Context, holder, p *parcel, seq uint64) (err error) {
	switch holder.id {
	case 0:
	case p.id:
		q.broadcast(p.id, removedByMove)
		err = q.records.Trim(ctx, idSlot(p.id), seq)
	default:
		q.broadcast(holder.id, removedByReplace)
		if _, err = q.remove(ctx, holder); err == nil {
			err = q.records.Trim(ctx, p.slot(), seq) // any that an earlier fault has left
		}
	}
	if err != nil {
		return errorf(ErrOutcomeUnknown, "the message is stored, but the one that it replaces may be too: %w", err)
	}
	return nil
}

// latestIn returns the latest version in a scope.
func (q *RemoteQueue) latestIn(ctx context.Context, scope driver.Slot) (*parcel, error) {
	r, err := q.records.Latest(ctx, scope)
	if errors.Is(err, driver.ErrAbsent) {
		return nil, errorf(ErrNotFound, "queue %q has no such message", q.name)
	} else if err != nil {
		return nil, err
	}
	p, _ := unwrap(r) // a damaged one can still be cancelled or replaced
	return p, nil
}

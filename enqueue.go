package dueq

import (
	"cmp"
	"context"
	"sync"
	"time"
)

// Enqueue stores a message, and returns once it is durable. An error other
// than [ErrOutcomeUnknown] means that nothing was stored. The context is checked
// first and not again, so its end never leaves the outcome in doubt. The store
// keeps no reference to m's buffers.
func (q *Queue) Enqueue(ctx context.Context, m Message) (Receipt, error) {
	room := enqueueRooms.Get().(*enqueueRoom)
	defer room.release()
	room.message[0] = m
	if err := q.enqueue(ctx, room, room.message[:], room.receipt[:]); err != nil {
		return Receipt{}, err
	}
	return room.receipt[0], nil
}

// An enqueueRoom saves a single Enqueue from allocating.
type enqueueRoom struct {
	queue   [1]*Queue
	message [1]Message
	draft   [1]draft
	receipt [1]Receipt
}

var enqueueRooms = sync.Pool{New: func() any { return new(enqueueRoom) }}

func (r *enqueueRoom) release() {
	*r = enqueueRoom{}
	enqueueRooms.Put(r)
}

// EnqueueBatch is Enqueue for up to 1,048,576 messages and 1 GiB, stored all
// together or not at all. The receipts are in the order of the messages.
func (q *Queue) EnqueueBatch(ctx context.Context, ms []Message) ([]Receipt, error) {
	receipts := make([]Receipt, min(len(ms), maxBatchLength))
	if err := q.enqueue(ctx, new(enqueueRoom), ms, receipts); err != nil {
		return nil, err
	}
	return receipts, nil
}

func (q *Queue) enqueue(ctx context.Context, room *enqueueRoom, ms []Message, receipts []Receipt) error {
	drafts, size, err := q.store.opts.prepare(room.draft[:0], ms)
	if err != nil {
		return err
	}
	room.queue[0] = q
	d := deposit{queues: room.queue[:], drafts: drafts, receipts: receipts, sender: handlerOf(ctx)}
	err = q.store.admit(ctx, size, d.run)
	return cmp.Or(err, d.refused)
}

// A deposit puts each of some messages into each of some queues, all or nothing.
type deposit struct {
	queues   []*Queue
	exchange string
	drafts   []draft
	sender   *handlerLink // of the handler that is enqueueing, or nil
	receipts []Receipt    // queue by queue
	refused  error        // an answer that stands although dead letters were stored
}

// growth is how a deposit has changed one queue.
type growth struct {
	added    bool // a message that replaced none
	enlarged bool // a message that replaced a smaller one
}

func (d *deposit) run(tx *txn) error {
	d.refused = nil
	var refusing []int
	evicting := make([]*Queue, 0, 1)
	for i, q := range d.queues {
		g, err := d.add(tx, q, d.receiptsOf(i))
		switch {
		case err != nil:
			return err
		case tx.behind && q.bin.expiring > 0 && !q.fits(0, 0):
			return errBehind
		case g.added && q.config.Overflow == DropHead:
			evicting = append(evicting, q)
		case g.added && !q.fits(0, 0), g.enlarged && !q.fitsBytes(0):
			refusing = append(refusing, i)
		}
	}
	if len(refusing) > 0 {
		return d.refuse(tx, refusing)
	}
	return tx.trim(evicting...)
}

func (d *deposit) receiptsOf(queue int) []Receipt {
	return d.receipts[queue*len(d.drafts):][:len(d.drafts)]
}

func (d *deposit) add(tx *txn, q *Queue, receipts []Receipt) (g growth, err error) {
	if err := q.gone(); err != nil {
		return g, err
	}
	for i := range d.drafts {
		m := &d.drafts[i]
		if err := q.neverFits(int64(len(m.Body))); err != nil {
			return g, err
		}
		var e entry
		var env envelope
		if err := d.address(tx, q, m, &e, &env); err != nil {
			return g, err
		}
		holder, taken := q.holder(m.key)
		if taken && !holder.is(inFlight) && tx.hasExpired(&holder) { // and the scheduler has not got to it
			if err := tx.expire(holder.id); err != nil {
				return g, err
			}
			taken = false
		}
		switch {
		case !taken:
			g.added = true
		case !d.sender.replaces(&q.queueIdentity, m):
			receipts[i] = Receipt{holder.id, q.name, time.Unix(0, holder.due), true}
			continue
		default:
			g.added = g.added || holder.is(remembered)
			g.enlarged = g.enlarged || len(m.Body) > int(holder.bodySize)
			tx.supersede(&holder)
		}
		if err := tx.insert(&e, &env, &m.body, eventEnqueued); err != nil {
			return g, err
		}
		receipts[i] = Receipt{e.id, q.name, time.Unix(0, e.due), false}
	}
	return g, nil
}

// address fills in how a message would be stored in q, but for its ID and blocks.
func (d *deposit) address(tx *txn, q *Queue, m *draft, e *entry, env *envelope) error {
	err := m.address(e, env, d.exchange, q.config.TTL, tx.now)
	e.bin, e.turn = q.binNumber, q.bin.turnAt(e.due)
	return err
}

// address fills in the entry and envelope of a message that arrives now in a queue with this TTL.
func (m *draft) address(e *entry, env *envelope, exchange string, ttl time.Duration, now int64) (err error) {
	env.enqueuedAt, env.route, env.key, env.headers = now, Route{exchange, m.RoutingKey}, m.Key, m.headers
	env.ttl, env.lifetime = m.TTL, min(cmp.Or(m.TTL, ttl), cmp.Or(ttl, m.TTL))
	if e.due, err = m.when.resolve(now); err == nil {
		e.expires, err = env.expiry(e.due)
	}
	if e.key = m.key; m.past != nil {
		m.past.restore(e, env)
	}
	return err
}

// expiry returns when a message that first falls due at this time expires, or zero.
func (env *envelope) expiry(due int64) (int64, error) {
	if env.lifetime == 0 {
		return 0, nil
	}
	return later(due, env.lifetime, "a TTL")
}

// insert stores a message under a new ID.
func (tx *txn) insert(e *entry, env *envelope, b *body, counted event) (err error) {
	if e.id, err = tx.newID(); err == nil {
		tx.store(e, env, b)
		tx.put(e, counted)
	}
	return err
}

// supersede frees the key of its holder, which is going to be replaced.
func (tx *txn) supersede(holder *entry) {
	switch {
	case holder.is(remembered):
		tx.drop(holder.id, eventNone)
	case holder.is(inFlight):
		holder.flags |= superseded
		holder.key = digest{}
		tx.put(holder, eventNone)
	default:
		tx.drop(holder.id, eventCancelled)
	}
}

// refuse takes the deposit back, and keeps dead letters for the refusing queues that ask for them.
func (d *deposit) refuse(tx *txn, refusing []int) error {
	tx.rollBack(tx.start)
	d.refused = d.queues[refusing[0]].errFull()
	for _, at := range refusing {
		q := d.queues[at]
		if q.config.Overflow != RejectPublishDLX {
			continue
		}
		for i, receipt := range d.receiptsOf(at) {
			if receipt.Duplicate || d.drafts[i].past != nil {
				continue
			}
			var e entry
			var env envelope
			err := d.address(tx, q, &d.drafts[i], &e, &env)
			if e.key = (digest{}); err == nil {
				err = tx.insert(&e, &env, &d.drafts[i].body, eventNone)
			}
			if err == nil {
				err = tx.kill(q, e, reasonMaxLen, "")
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// trim evicts from the head of each queue until its limits hold. An eviction can
// overflow the queue that it is routed to; that waits its turn, or a loop of full
// queues would recurse once for each of their messages.
func (tx *txn) trim(queues ...*Queue) error {
	nested := len(tx.trimming) > 0
	if tx.trimming = append(tx.trimming, queues...); nested {
		return nil
	}
	defer func() { tx.trimming = tx.trimming[:0] }()
	for next := 0; next != len(tx.trimming); next++ { // which grows meanwhile
		for q := tx.trimming[next]; !q.fits(0, 0); {
			head, _ := q.bin.head()
			e, _ := tx.message(head.id())
			reason := reasonMaxLen
			if tx.hasExpired(&e) {
				reason = reasonExpired
			}
			if err := tx.kill(q, e, reason, ""); err != nil {
				return err
			}
		}
	}
	return nil
}

package dueq

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// state is everything that the log's records add up to. apply is the only way
// to change it, live and in replay, and does no I/O and reads no clock.
type state struct {
	owner     *Store // for the Queues that apply creates
	messages  table
	queues    map[string]*Queue
	exchanges map[string]*exchange
	idLimit   ID
	index
}

func newState(owner *Store) state {
	return state{
		owner:     owner,
		queues:    map[string]*Queue{},
		exchanges: map[string]*exchange{},
		idLimit:   1,
		index:     index{bins: map[uint32]*bin{}, era: 1},
	}
}

// An undo takes back one change that could not be written.
type undo struct {
	id      ID    // of a message to put back as it was
	was     entry // zero if it did not exist
	counter *int64
	lease   *lease // one to close if it is open, and the other way round
	restore func()
}

var errNoSuchMessage = errors.New("record for a message that is not there to change")

// apply changes the state as r says, and fills in how to take that back.
func (st *state) apply(r *record, u *undo) error {
	switch r.kind {
	case recordPad, recordBlocks:
	case recordPut, recordTake, recordDrop:
		return st.applyToMessage(r, u)
	case recordCount:
		if counter := st.counter(r.entry.bin, r.event); counter != nil {
			n := r.count
			*counter += n
			u.restore = func() { *counter -= n }
		}
	case recordIDs:
		was := st.idLimit
		st.idLimit, u.restore = r.entry.id, func() { st.idLimit = was }
	default:
		return st.applyToCatalog(r.kind, r.item, u)
	}
	return nil
}

func (st *state) applyToMessage(r *record, u *undo) error {
	u.id = r.entry.id
	existed := st.messages.get(u.id, &u.was)
	to, counted := &r.entry, r.event
	switch {
	case r.kind == recordPut:
	case !existed, r.kind == recordTake && !u.was.waiting():
		return errNoSuchMessage
	case r.kind == recordTake:
		r.entry = u.was
		r.entry.flags |= inFlight
		counted = eventDelivered
	default:
		to = &entry{}
	}
	where := to.bin
	if existed {
		where = u.was.bin
	}
	if u.counter = st.counter(where, counted); u.counter != nil {
		*u.counter++
	}
	st.replace(&u.was, to)
	return nil
}

// replace puts one entry in the place of another. Either may be zero.
func (st *state) replace(from, to *entry) {
	if to.id != 0 {
		st.messages.put(to)
	} else {
		st.messages.delete(from.id)
	}
	if st.indexed {
		st.reindex(from, to)
	}
}

// message returns an entry that exists, and its queue: nil if that was purged or deleted.
func (st *state) message(id ID) (e entry, q *Queue) {
	st.messages.get(id, &e)
	return e, st.bin(e.bin).queue
}

func (st *state) counter(binNumber uint32, e event) *int64 {
	if e == eventNone {
		return nil
	}
	if b := st.bin(binNumber); b.queue != nil {
		return &b.queue.counters[e]
	}
	return nil
}

func (st *state) revert(u *undo) {
	if u.id != 0 {
		var now entry
		st.messages.get(u.id, &now)
		st.replace(&now, &u.was)
	}
	if u.counter != nil {
		*u.counter--
	}
	if u.restore != nil {
		u.restore()
	}
}

func (st *state) applyToCatalog(kind recordKind, it *catalogItem, u *undo) error {
	q, x := st.queues[it.Queue], st.exchanges[it.Exchange]
	switch {
	case kind == recordQueue && !slices.Contains([]*Queue{nil, q}, st.bin(it.binNumber).queue):
		return fmt.Errorf("queue %q is given another queue's bin", it.Queue)
	case kind == recordQueue && q == nil:
		q = newQueue(st.owner, it.Queue)
		st.settle(q, it.queueSettings)
		st.addQueue(q)
		u.restore = func() { st.removeQueue(q) }
	case kind == recordQueue:
		was := q.queueSettings
		st.settle(q, it.queueSettings)
		u.restore = func() { st.settle(q, was) }
	case kind == recordDeleteQueue && q != nil:
		st.removeQueue(q)
		bindings := st.unbindAll(q.name)
		u.restore = func() {
			st.addQueue(q)
			for _, b := range bindings {
				st.exchanges[b.Exchange].bind(b)
			}
		}
	case kind == recordExchange && x == nil:
		st.exchanges[it.Exchange] = newExchange(it.exchangeKind)
		u.restore = func() { delete(st.exchanges, it.Exchange) }
	case kind == recordDeleteExchange && x != nil:
		delete(st.exchanges, it.Exchange)
		u.restore = func() { st.exchanges[it.Exchange] = x }
	case kind == recordBind && x != nil && q != nil && !x.bindings[it.Binding]:
		x.bind(it.Binding)
		u.restore = func() { x.unbind(it.Binding) }
	case kind == recordUnbind && x != nil && x.bindings[it.Binding]:
		x.unbind(it.Binding)
		u.restore = func() { x.bind(it.Binding) }
	default:
		return fmt.Errorf("record of kind %d does not fit queue %q or exchange %q", kind, it.Queue, it.Exchange)
	}
	return nil
}

// settle gives a queue its settings. A new bin number abandons the old bin's messages.
func (st *state) settle(q *Queue, settings queueSettings) {
	if q.bin != nil {
		st.assign(q.bin, nil)
	}
	q.queueSettings, q.bin = settings, st.bin(settings.binNumber)
	st.assign(q.bin, q)
	q.wake()
}

func (st *state) addQueue(q *Queue) {
	st.queues[q.name], q.deleted = q, false
	st.assign(q.bin, q)
	if parent := st.queues[strings.TrimSuffix(q.name, deadSuffix)]; q.isDead() && parent != nil && parent.dead == nil {
		parent.dead = q
	}
}

func (st *state) removeQueue(q *Queue) {
	delete(st.queues, q.name)
	q.deleted = true
	st.assign(q.bin, nil)
	q.wake()
}

package dueq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"
)

// A State is where a message stands in its queue.
type State string

// The states of a message.
const (
	// Delayed means that it is not due yet.
	Delayed State = "delayed"
	// Ready means that it is due, and no consumer has it.
	Ready State = "ready"
	// Unacked means that a consumer has it.
	Unacked State = "unacked"
)

// A StoredMessage is a look at a message that stays in its queue.
type StoredMessage struct {
	// Delivery is what a consumer would get. Nobody holds it, so settling it is [ErrStale].
	Delivery
	State State
	// DeadLetter says that it is here because it died. One that was redriven has Deaths, but is none.
	DeadLetter bool
	// Replaced says that it was replaced while in flight, and will not be delivered again.
	Replaced bool
	// Size is the body's length, also if the body was omitted.
	Size int
	// ExpiresAt is when its TTL runs out, or zero.
	ExpiresAt time.Time
	// Cursor resumes a listing after this message.
	Cursor Cursor
}

// A Cursor is a place in a queue's due order. It stays valid when its message
// is gone, and across restarts.
type Cursor string

const cursorFormat = "%x-%x"

// start returns the first mark after the cursor.
func (c Cursor) start() (m mark, err error) {
	if c == "" {
		return firstMark, nil
	}
	if _, err := fmt.Sscanf(string(c), cursorFormat, &m.at, &m.n); err != nil || cursorOf(m) != c {
		return m, errBadCursor(c)
	}
	return m.next(), nil
}

func errBadCursor(c Cursor) error { return errorf(ErrInvalid, "%.40q is not a cursor", c) }

func cursorOf(m mark) Cursor { return Cursor(fmt.Sprintf(cursorFormat, m.at, m.n)) }

// ListOptions narrow a listing. The zero value lists everything.
type ListOptions struct {
	// State keeps only messages in this state.
	State State
	// Reason keeps only dead letters that last died for this reason.
	Reason Reason
	// After starts after the message with this Cursor.
	After Cursor
	// OmitBodies saves reading the bodies.
	OmitBodies bool
}

// Get returns a message without consuming it, or [ErrNotFound].
func (q *Queue) Get(ctx context.Context, id ID) (*StoredMessage, error) {
	return q.get(ctx, q.byID(id))
}

// GetKey is Get for the message that holds a Key.
func (q *Queue) GetKey(ctx context.Context, key string) (*StoredMessage, error) {
	return q.get(ctx, q.byKey(key))
}

func (q *Queue) get(ctx context.Context, find finder) (*StoredMessage, error) {
	var seen sighting
	err := q.store.view(ctx, func() error {
		e, err := find()
		if err == nil {
			seen = q.sight(&e)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	m, err := q.readStored(&seen, true)
	if err != nil {
		return nil, err
	}
	return m, nil
}

// A sighting is a message as it was seen under the lock.
type sighting struct {
	entry
	state State
}

func (q *Queue) sight(e *entry) sighting {
	switch {
	case e.is(inFlight):
		return sighting{*e, Unacked}
	case e.due <= q.store.now || slices.ContainsFunc(q.bin.earlier, func(p pastEra) bool { return p.ready.has(e.place()) }):
		return sighting{*e, Ready}
	}
	return sighting{*e, Delayed}
}

func (q *Queue) readStored(seen *sighting, withBody bool) (*StoredMessage, error) {
	m := seen.stored(cursorOf(seen.place()))
	return m, q.store.read(&m.Delivery, q, seen.entry, withBody, nil)
}

// stored returns a StoredMessage with all but its Delivery.
func (seen *sighting) stored(cursor Cursor) *StoredMessage {
	m := &StoredMessage{
		State: seen.state, DeadLetter: seen.letter != alive, Replaced: seen.is(superseded), Size: int(seen.bodySize), Cursor: cursor,
	}
	if seen.expires != 0 {
		m.ExpiresAt = time.Unix(0, seen.expires)
	}
	return m
}

// List yields the queue's messages in due order without consuming them. It
// holds one in memory at a time and does not block the queue, so a message whose
// due time changes meanwhile may be missed or met twice.
//
// A damaged message is yielded, as far as it can be read, with [ErrCorrupt], and
// the listing goes on. Any other error comes with a nil message and ends it.
func (q *Queue) List(ctx context.Context, opts *ListOptions) iter.Seq2[*StoredMessage, error] {
	return q.list(ctx, *cmp.Or(opts, &ListOptions{}), false)
}

func (q *Queue) list(ctx context.Context, opts ListOptions, lettersOnly bool) iter.Seq2[*StoredMessage, error] {
	return func(yield func(*StoredMessage, error) bool) {
		from, err := opts.After.start()
		err = cmp.Or(opts.validate(), err)
		for size, more := firstListStep, true; more && err == nil; size = min(2*size, stepSize) {
			var step []sighting
			start := from
			err = q.store.view(ctx, func() error {
				step, from, more = q.listStep(&opts, start, size)
				return q.gone()
			})
			for i := 0; i < len(step) && err == nil; i++ {
				if lettersOnly && step[i].letter == alive {
					continue
				}
				switch m, readErr := q.readStored(&step[i], !opts.OmitBodies); {
				case errors.Is(readErr, ErrNotFound):
				case readErr != nil && !errors.Is(readErr, ErrCorrupt):
					err = readErr
				case !yield(m, readErr):
					return
				}
			}
		}
		if err != nil {
			yield(nil, err)
		}
	}
}

// firstListStep is small, since many listings stop after a page.
const firstListStep = 32

func (o *ListOptions) validate() error {
	if !slices.Contains([]State{"", Delayed, Ready, Unacked}, o.State) {
		return errorf(ErrInvalid, "%.40q is not a state; use %s, %s or %s", o.State, Delayed, Ready, Unacked)
	}
	if o.Reason.code() == reasonCount {
		return errorf(ErrInvalid, "%.40q is not a reason; use one of %s", o.Reason, reasons[1:])
	}
	return nil
}

func (o *ListOptions) keeps(seen *sighting) bool {
	return (o.State == "" || o.State == seen.state) && (o.Reason == "" || o.Reason == reasons[seen.letter])
}

// listStep looks at up to size messages from a mark on, and returns those that opts keep.
func (q *Queue) listStep(opts *ListOptions, from mark, size int) (step []sighting, next mark, more bool) {
	b, now, letter := q.bin, q.store.now, opts.Reason.code()
	if letter != alive && b.letters[letter] == 0 {
		return nil, from, false
	}
	var marks []mark
	gather := func(state State, t *timeline, least mark, lastDue int64) {
		if opts.State != "" && opts.State != state {
			return
		}
		if least.less(from) {
			least = from
		}
		limit := len(marks) + size
		for m := range t.ascend(least) {
			if m.at > lastDue || len(marks) == limit {
				break
			}
			marks = append(marks, m)
		}
	}
	gather(Unacked, &b.unacked, firstMark, never)
	for _, past := range b.earlier {
		gather(Ready, past.ready, firstMark, never)
	}
	gather(Ready, &b.timeline, firstMark, now)
	gather(Delayed, &b.timeline, after(now), never)
	slices.SortFunc(marks, mark.compare)
	for _, m := range marks[:min(size, len(marks))] {
		e, _ := q.store.message(m.id())
		if seen := q.sight(&e); opts.keeps(&seen) {
			step = append(step, seen)
		}
		next = m.next()
	}
	return step, next, len(marks) >= size
}

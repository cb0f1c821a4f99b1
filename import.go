package dueq

import (
	"cmp"
	"context"
	"math"
	"slices"
	"time"
)

// Import is EnqueueBatch for messages that have a past, such as those that List
// yields from another store. It keeps their due times, even past ones, and their
// EnqueuedAt, ExpiresAt, Exchange, Attempt, Redelivered and Deaths. A DeadLetter
// stays one, and does not hold its Key. They get new IDs.
//
// If EnqueuedAt is zero, a due time in the past means now, as for a new message.
// What a full queue refuses becomes no dead letter, even under RejectPublishDLX.
func (q *Queue) Import(ctx context.Context, stored []StoredMessage) ([]Receipt, error) {
	drafts, size, err := q.store.opts.prepareStored(stored)
	if err != nil {
		return nil, err
	}
	d := deposit{queues: []*Queue{q}, drafts: drafts, receipts: make([]Receipt, len(drafts))}
	if err := cmp.Or(q.store.admit(ctx, size, d.run), d.refused); err != nil {
		return nil, err
	}
	return d.receipts, nil
}

func (o *Options) prepareStored(stored []StoredMessage) ([]draft, int64, error) {
	ms := make([]Message, min(len(stored), maxBatchLength+1))
	for i := range ms {
		ms[i] = stored[i].Message
	}
	drafts, size, err := o.prepare(nil, ms)
	for i := 0; i < len(drafts) && err == nil; i++ {
		if drafts[i].past = &stored[i]; stored[i].DeadLetter {
			drafts[i].key = digest{}
		}
		err = blame(stored[i].checkPast(), i, len(stored))
	}
	return drafts, size, err
}

// maxDeaths bounds the history that Import takes.
const maxDeaths = 1 << 10

func (m *StoredMessage) checkPast() error {
	_, enqueuedErr := storable(m.EnqueuedAt)
	_, expiresErr := storable(m.ExpiresAt)
	switch {
	case m.DeadLetter && len(m.Deaths) == 0:
		return errorf(ErrInvalid, "a dead letter needs a death")
	case m.Attempt < 0 || m.Attempt >= math.MaxInt32:
		return errorf(ErrInvalid, "Attempt %d is out of range", m.Attempt)
	case len(m.Deaths) > maxDeaths:
		return errorf(ErrTooLarge, "the message has %d deaths; the limit is %d", len(m.Deaths), maxDeaths)
	}
	err := cmp.Or(enqueuedErr, expiresErr, (&ListOptions{State: m.State}).validate(), checkLength("Exchange", m.Exchange, maxNameLength))
	for _, d := range m.Deaths {
		err = cmp.Or(err, d.check())
	}
	return err
}

func (d *Death) check() error {
	if code := d.Reason.code(); code == alive || code == reasonCount {
		return errorf(ErrInvalid, "%.40q is not a reason of death; use one of %s", d.Reason, reasons[1:])
	}
	if len(d.RoutingKeys) > 1 {
		return errorf(ErrInvalid, "a death has %d routing keys; a message has one", len(d.RoutingKeys))
	}
	_, firstErr := storable(d.Time)
	_, lastErr := storable(d.LastTime)
	return cmp.Or(firstErr, lastErr, checkName("a death's queue", d.Queue), checkLength("a death's exchange", d.Exchange, maxNameLength),
		checkLength("a death's routing key", d.route().RoutingKey, maxRoutingKeyLength),
		checkLength("a death's cause", d.Cause, 3*maxCauseLength)) // JSON may have widened its invalid bytes
}

// route returns how the message had reached the queue in which it died.
func (d *Death) route() Route {
	r := Route{d.Exchange, cmp.Or(d.RoutingKeys...)}
	if r == (Route{RoutingKey: d.Queue}) {
		return Route{}
	}
	return r
}

// restore gives a new entry and envelope the message's past.
func (m *StoredMessage) restore(e *entry, env *envelope) {
	e.failures = uint32(max(m.Attempt, 1) - 1)
	if m.Redelivered || m.State == Unacked {
		e.flags |= redelivered
	}
	if env.route.Exchange = m.Exchange; len(m.Deaths) > 0 {
		env.history = history{deaths: m.Deaths, lastRoute: m.Deaths[0].route()}
		env.partial = slices.ContainsFunc(m.Deaths, func(d Death) bool { return d.Reason == Corrupt })
		for i, d := range slices.Backward(m.Deaths) {
			if d.Time.Before(m.Deaths[len(m.Deaths)-1-env.firstDeath].Time) {
				env.firstDeath = len(m.Deaths) - 1 - i
			}
		}
	}
	if m.DeadLetter {
		e.letter = m.Deaths[0].Reason.code()
	}
	if !m.EnqueuedAt.IsZero() {
		env.enqueuedAt = unixNanos(m.EnqueuedAt)
	}
	if !m.EnqueuedAt.IsZero() && !m.DeliverAt.IsZero() {
		e.due = unixNanos(m.DeliverAt)
	}
	if !m.ExpiresAt.IsZero() {
		e.expires = max(1, unixNanos(m.ExpiresAt))
		env.lifetime = cmp.Or(env.lifetime, max(1, time.Duration(e.expires-e.due)))
	}
}

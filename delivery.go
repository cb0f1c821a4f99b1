package dueq

import (
	"context"
	"time"
)

// A Delivery is a message in a consumer's hands. It is settled once, by Ack,
// Nack, Requeue or Reject. Settling it again, after its ack deadline or after
// the message was cancelled returns [ErrStale] and changes nothing.
//
// Settling ignores the context, so that a cancelled handler can still report
// what it did. The caller may keep and change all of a Delivery's data.
type Delivery struct {
	// Message is as it was sent, except that DeliverAt is when this delivery
	// fell due, and Delay, DelayLevel and Replace are zero.
	Message
	ID    ID
	Queue string
	// Exchange is the one that the message came through, if any.
	Exchange   string
	EnqueuedAt time.Time
	// Attempt is 1 plus the failed attempts in this queue.
	Attempt int
	// Redelivered says that this queue has handed the message out before.
	Redelivered bool
	// Deaths has an entry for each queue and reason of death, newest first.
	Deaths []Death

	claim        claim
	firstDeath   int    // its distance from the end of Deaths
	lastExchange string // that the message had come through at its latest death
}

// Ack says that the message is dealt with, and removes it.
func (d *Delivery) Ack(context.Context) error { return d.settle(outcome{kind: ack}) }

// Nack reports a failed attempt. The message waits by the queue's Backoff, or
// as [RetryAfter] in cause says, or becomes a dead letter if MaxAttempts have
// failed. With no wait it keeps its place. The cause may be nil.
func (d *Delivery) Nack(_ context.Context, cause error) error {
	return d.settle(outcomeOf(failure, cause))
}

// Requeue puts the message back for a time, at no cost of an attempt. With
// no wait it keeps its place.
func (d *Delivery) Requeue(_ context.Context, after time.Duration) error {
	return d.settle(outcome{kind: requeue, wait: after})
}

// Reject makes a dead letter of the message now. The cause may be nil.
func (d *Delivery) Reject(_ context.Context, cause error) error {
	return d.settle(outcomeOf(reject, cause))
}

// Extend sets the ack deadline to now plus by, which must be positive.
func (d *Delivery) Extend(_ context.Context, by time.Duration) error {
	if by <= 0 {
		return errorf(ErrInvalid, "Extend by %v would end the delivery at once", by)
	}
	if d.claim == nil {
		return errUnclaimed
	}
	return d.claim.extend(by)
}

// FirstDeath returns the entry of Deaths for the message's first death, if it has died.
func (d *Delivery) FirstDeath() (Death, bool) {
	if i := len(d.Deaths) - 1 - d.firstDeath; i >= 0 {
		return d.Deaths[i], true
	}
	return Death{}, false
}

var errUnclaimed = errorf(ErrStale, "it did not come from Receive or Consume")

func (d *Delivery) settle(o outcome) error {
	if d.claim == nil {
		return errUnclaimed
	}
	return d.claim.settle(o)
}

// describe fills in what the entry says of a message in the named queue.
func (d *Delivery) describe(queue string, e *entry) {
	d.ID, d.Queue, d.DeliverAt = e.id, queue, time.Unix(0, e.due)
	d.Attempt, d.Redelivered = int(e.failures)+1, e.is(redelivered)
}

// unpack fills in what the envelope says.
func (d *Delivery) unpack(env *envelope) (err error) {
	d.EnqueuedAt, d.Exchange, d.RoutingKey = time.Unix(0, env.enqueuedAt), env.route.Exchange, env.route.RoutingKey
	d.Key, d.TTL = env.key, env.ttl
	d.Deaths, d.firstDeath, d.lastExchange = env.deaths, env.firstDeath, env.lastRoute.Exchange
	d.Headers, err = decodeHeaders(env.headers)
	return err
}

package dueq

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"
)

// A Reason says why a message died.
type Reason string

// The first four reasons are RabbitMQ's.
const (
	// Rejected means that a consumer called Reject.
	Rejected Reason = "rejected"
	// Expired means that its TTL ran out.
	Expired Reason = "expired"
	// MaxLen means that MaxLength or MaxBytes evicted or refused it.
	MaxLen Reason = "maxlen"
	// DeliveryLimit means that MaxAttempts attempts failed.
	DeliveryLimit Reason = "delivery_limit"
	// Corrupt means that it was damaged on disk. The dead letter has only the parts that still check.
	Corrupt Reason = "corrupt"
)

// A reasonCode is a Reason as it is stored.
type reasonCode uint8

const (
	alive reasonCode = iota
	reasonRejected
	reasonExpired
	reasonMaxLen
	reasonDeliveryLimit
	reasonCorrupt
	reasonCount
)

var reasons = [reasonCount]Reason{"", Rejected, Expired, MaxLen, DeliveryLimit, Corrupt}

// code returns reasonCount for an unknown Reason.
func (r Reason) code() reasonCode {
	if i := slices.Index(reasons[:], r); i >= 0 {
		return reasonCode(i)
	}
	return reasonCount
}

// A Death records how often a message died in one queue for one reason, as an
// entry of RabbitMQ's x-death header does. Its JSON has that header's names.
type Death struct {
	Queue  string
	Reason Reason
	Count  int
	// Time is the first such death, and LastTime the latest.
	Time, LastTime time.Time
	// Exchange and RoutingKeys are how the message had reached Queue at the first
	// such death. If it was enqueued directly with no routing key, the key is the queue's name.
	Exchange    string
	RoutingKeys []string
	// OriginalTTL is the message's own TTL, which it lost by dying.
	OriginalTTL time.Duration
	// Attempts is how many attempts had failed at the latest such death.
	Attempts int
	// Cause is the text of the error behind the latest such death, cut to 1,024 bytes.
	Cause string
}

// A DeadLetter tells Options.OnDeadLetter of a death.
type DeadLetter struct {
	ID    ID
	Key   string
	Death Death
	// KeptIn names the queues that took the dead letter. It is empty if it was discarded.
	KeptIn []string
}

// add records a death, and moves an earlier one of the same queue and reason to the front.
func (h *history) add(d Death) {
	i := slices.IndexFunc(h.deaths, func(o Death) bool { return o.Queue == d.Queue && o.Reason == d.Reason })
	if i >= 0 {
		earlier := h.deaths[i]
		earlier.Count, earlier.LastTime, earlier.Attempts, earlier.Cause = earlier.Count+1, d.LastTime, d.Attempts, d.Cause
		d = earlier
		switch fromEnd := len(h.deaths) - 1 - i; {
		case fromEnd == h.firstDeath:
			h.firstDeath = len(h.deaths) - 1
		case fromEnd < h.firstDeath:
			h.firstDeath--
		}
		h.deaths = slices.Delete(h.deaths, i, i+1)
	}
	h.deaths = slices.Insert(h.deaths, 0, d)
}

// wouldLoop reports whether the message has died in the queue before, with no
// consumer involved since. Sending it back would make it go round for ever.
func (h *history) wouldLoop(queue string) bool {
	for _, d := range h.deaths {
		if d.Reason == Rejected || d.Attempts > 0 {
			return false
		}
		if d.Queue == queue {
			return true
		}
	}
	return false
}

func (tx *txn) expire(id ID) error {
	e, q := tx.message(id)
	if q == nil || e.is(remembered) {
		tx.drop(id, eventNone)
		return nil
	}
	return tx.kill(q, e, reasonExpired, "")
}

// kill makes a dead letter of a message in q. Its lease, if it has one, is closed.
func (tx *txn) kill(q *Queue, e entry, reason reasonCode, cause string) error {
	c := corpse{from: q, entry: e, reason: reason, cause: cause}
	var err error
	if c.envelope, err = tx.envelopeOf(&e); err != nil && !c.noteDamage(err) {
		return err
	}
	return tx.bury(&c)
}

// A corpse is a message on its way to becoming a dead letter.
type corpse struct {
	from     *Queue
	entry    entry
	envelope envelope
	reason   reasonCode
	cause    string
	body     *body // to store anew, or nil
}

// noteDamage reports whether err is damage, and then makes that the reason of death.
func (c *corpse) noteDamage(err error) bool {
	damage, ok := errors.AsType[*CorruptError](err)
	if ok {
		c.reason, c.cause, c.envelope.partial = reasonCorrupt, damage.describe(), true
	}
	return ok
}

// checkBody reads the body if it is sound, and otherwise gives it up.
func (tx *txn) checkBody(c *corpse) ([]byte, error) {
	content, err := tx.bodyOf(&c.entry)
	if c.noteDamage(err) {
		c.body, err = new(bodyOf(nil)), nil
	}
	return content, err
}

// recordDeath adds the death to the history, and returns the routing key that the message goes on with.
func (c *corpse) recordDeath(queue string, at int64) (key string) {
	env, now := &c.envelope, time.Unix(0, at)
	if key = env.route.RoutingKey; env.route == (Route{}) {
		key = queue
	}
	env.deaths, env.lastRoute = slices.Clone(env.deaths), env.route
	env.add(Death{
		Queue: queue, Reason: reasons[c.reason], Count: 1, Time: now, LastTime: now,
		Exchange: env.route.Exchange, RoutingKeys: []string{key}, OriginalTTL: env.ttl,
		Attempts: int(c.entry.failures), Cause: c.cause,
	})
	return key
}

func (c *corpse) notice() DeadLetter {
	return DeadLetter{ID: c.entry.id, Key: c.envelope.key, Death: c.envelope.deaths[0]}
}

func (tx *txn) bury(c *corpse) error {
	q, env := c.from, &c.envelope
	past := env.history
	key := c.recordDeath(q.name, tx.now)
	targets, route := tx.targets(c, key)
	var copied body
	if len(targets) > 1 {
		content, err := tx.checkBody(c)
		if err != nil {
			return err
		}
		if env.partial { // it dies of that instead
			env.history = past
			return tx.bury(c)
		}
		copied = bodyOf(content)
	}
	env.route = route
	tx.announce(c, targets)
	if len(targets) == 0 {
		tx.drop(c.entry.id, died(c.reason))
		tx.count(q, eventDiscarded, 1)
		return nil
	}

	e := tx.arrival(targets[0], &c.entry, env, c.reason)
	tx.move(targets[0], &e, env, c.body, died(c.reason))
	for _, target := range targets[1:] {
		e := tx.arrival(target, &c.entry, env, c.reason)
		if err := tx.insert(&e, env, &copied, eventEnqueued); err != nil {
			return err
		}
	}
	if err := tx.checkRoom(); err != nil {
		return err
	}
	return tx.trim(targets...)
}

// targets returns the queues that take a dead letter, and the route by which it reaches them.
func (tx *txn) targets(c *corpse, key string) ([]*Queue, Route) {
	q, size := c.from, int64(c.entry.bodySize)
	refuses := func(target *Queue) bool {
		return target.neverFits(size) != nil || target.config.Overflow != DropHead && !target.fits(1, size)
	}
	switch route := q.config.DeadLetter; {
	case c.reason == reasonCorrupt: // kept even under Discard, and never routed to where it could pass for whole
		if q.isDead() {
			return []*Queue{q}, c.envelope.route
		}
	case route.Exchange == discardExchange:
		return nil, c.envelope.route
	case route != Route{} && !c.envelope.partial:
		route.RoutingKey = cmp.Or(route.RoutingKey, key)
		targets, _ := tx.route(route) // none, if the exchange has been deleted
		targets = slices.DeleteFunc(targets, func(t *Queue) bool { return refuses(t) || c.envelope.wouldLoop(t.name) })
		if len(targets) > 0 {
			return targets, route
		}
	}
	if q.isDead() || refuses(q.dead) {
		return nil, c.envelope.route
	}
	return []*Queue{q.dead}, c.envelope.route
}

// arrive returns the entry for a message that comes from another queue into
// one with this TTL: due now, with fresh attempts and no TTL of its own.
func (env *envelope) arrive(id ID, letter reasonCode, ttl time.Duration, now int64) entry {
	e := entry{id: id, core: core{due: now, letter: letter}}
	if env.ttl, env.lifetime = 0, ttl; ttl != 0 {
		e.expires = laterOrLatest(now, ttl)
	}
	return e
}

// arrival is arrive for q, behind all else that is due now.
func (tx *txn) arrival(q *Queue, from *entry, env *envelope, letter reasonCode) entry {
	e := env.arrive(from.id, letter, q.config.TTL, tx.now)
	e.bodyAt, e.bodySize, e.bin = from.bodyAt, from.bodySize, q.binNumber
	e.turn, e.era = tx.nextTurn(q), tx.era
	return e
}

// nextTurn returns the turn that puts a message with an old ID behind all others due now.
func (tx *txn) nextTurn(q *Queue) uint16 { return min(q.bin.turnAt(tx.now), math.MaxUint16-1) + 1 }

// move stores a message's arrival in q. The event is counted where it comes from.
func (tx *txn) move(q *Queue, e *entry, env *envelope, b *body, counted event) {
	tx.store(e, env, b)
	tx.put(e, counted)
	tx.count(q, eventEnqueued, 1)
}

func (tx *txn) announce(c *corpse, targets []*Queue) {
	s, death := tx.Store, c.envelope.deaths[0]
	if c.reason == reasonCorrupt {
		attrs := []slog.Attr{slog.String("queue", death.Queue), slog.String("damage", c.cause)}
		tx.onceWritten(func() {
			s.damaged = true
			s.logLater(slog.LevelError, "dueq: a damaged message became a dead letter", attrs...)
		})
	}
	if s.opts.OnDeadLetter == nil {
		return
	}
	letter := c.notice()
	for _, q := range targets {
		letter.KeptIn = append(letter.KeptIn, q.name)
	}
	tx.onceWritten(func() { s.notify(s.tellOnceConfirmed, letter) })
}

func (s *Store) tellOnceConfirmed(letter DeadLetter) {
	if s.opts.Sync.interval > 0 || s.flush() == nil {
		s.opts.OnDeadLetter(letter)
	}
}

// quarantine makes a dead letter of a leased message that does not check.
func (s *Store) quarantine(l *lease, damage *CorruptError) error {
	if envelope, body, err := s.readBlocks(&l.entry, true, nil); err == nil {
		kept, _ := s.keepAside(fmt.Sprintf("message-%d", l.entry.id), slices.Concat(envelope, body))
		s.opts.Logger.Warn("dueq: set a damaged message's bytes aside", "id", l.entry.id, "kept_in", kept)
	}
	return l.whileHeld(confirmed, func(tx *txn) (err error) {
		tx.toggleLease(l)
		c := corpse{from: l.queue}
		c.entry, _ = tx.message(l.entry.id)
		if c.envelope, err = tx.envelopeOf(&c.entry); err != nil && !c.noteDamage(err) {
			return err
		}
		if _, err := decodeHeaders(c.envelope.headers); err != nil {
			c.envelope.headers = nil
		}
		c.noteDamage(damage)
		if _, err := tx.checkBody(&c); err != nil {
			return err
		}
		return tx.bury(&c)
	})
}

func (tx *txn) checkRoute(r Route) (err error) {
	switch {
	case r == Route{}, r.Exchange == discardExchange:
	case r.Exchange == "":
		_, err = tx.queue(r.RoutingKey)
	default:
		_, err = tx.exchange(r.Exchange)
	}
	if err != nil {
		return errorf(err, "it is the DeadLetter route")
	}
	return nil
}

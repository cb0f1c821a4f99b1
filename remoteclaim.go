package dueq

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dueq/dueq/internal/driver"
)

// fetchWait bounds one wait for messages. A wait is never abandoned, since a
// message on its way would lapse and lose an attempt; so this also bounds how
// long a call takes to notice that it should stop.
const fetchWait = 500 * time.Millisecond

// A remoteClaim is one delivery from a RemoteQueue.
type remoteClaim struct {
	handlerLink
	queue  *RemoteQueue
	held   driver.Held
	parcel *parcel
	source *remoteSource // if it is for Consume

	replaced atomic.Bool // a note has said so

	settling sync.Mutex // held throughout, so that whoever finds it closed knows that it is settled
	closed   bool
	deadline time.Time
	timer    *time.Timer
}

// fetch calls got with claims on up to n messages.
func (q *RemoteQueue) fetch(n int, wait time.Duration, got func(*remoteClaim)) (fetched int, err error) {
	for held, fetchErr := range q.records.Fetch(n, wait) {
		if fetchErr != nil {
			return fetched, cmp.Or(err, fetchErr)
		}
		fetched++
		c, claimErr := q.claim(held)
		if err = cmp.Or(err, claimErr); c != nil {
			got(c)
		}
	}
	return fetched, err
}

// claim returns a claim on a record, unless it must not be delivered as it is and has been dealt with.
func (q *RemoteQueue) claim(held driver.Held) (*remoteClaim, error) {
	s := q.store
	p, damage := unwrap(held.Record())
	c := &remoteClaim{handlerLink: handlerLink{from: &q.queueIdentity, id: p.id}, queue: q, held: held, parcel: p}
	switch {
	case damage != nil:
		return nil, q.kill(context.Background(), p, reasonCorrupt, damage.Error())
	case held.Lapses() > 0:
		p.failures += uint32(held.Lapses() - 1)
		return nil, ignoreStale(c.conclude(crashOutcome, false))
	case p.hasExpired(s.now()), p.due > s.now(): // the server's clock may be ahead
		return nil, ignoreStale(c.conclude(outcome{kind: unstarted}, false))
	}
	if !c.open() {
		return nil, cmp.Or(ignoreStale(c.conclude(outcome{kind: unstarted}, false)), ErrClosed)
	}
	// In this order, a note either finds the open claim or is found here.
	if !s.recent.has(messageName{q.name, p.id}) {
		return c, nil
	}
	current := false
	err := c.whileOpen(func() (_ bool, err error) {
		current, err = c.isCurrent(context.Background())
		return !current, err
	})
	if !current {
		return nil, ignoreStale(err) // if it is there after all, it lapses and comes again
	}
	return c, nil
}

// open starts the ack deadline and has the store look after the claim, unless it is closing.
func (c *remoteClaim) open() bool {
	s := c.queue.store
	c.settling.Lock()
	defer c.settling.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing.reached() {
		return false
	}
	timeout := c.queue.policy().ackTimeout()
	s.claims[c], c.deadline, c.timer = true, time.Now().Add(timeout), time.AfterFunc(timeout, c.timeOut)
	return true
}

func ignoreStale(err error) error {
	if errors.Is(err, ErrStale) {
		return nil
	}
	return err
}

func (c *remoteClaim) load(d *Delivery) error {
	d.claim = c
	err := c.parcel.fill(d, c.queue.name)
	d.Body, d.Deaths = bytes.Clone(d.Body), cloneDeaths(d.Deaths) // the parcel may be written again
	if err != nil {
		return errors.Join(err, c.settle(outcomeOf(failure, err)))
	}
	return nil
}

func cloneDeaths(deaths []Death) (clones []Death) {
	for _, d := range deaths {
		d.RoutingKeys = append([]string(nil), d.RoutingKeys...)
		clones = append(clones, d)
	}
	return clones
}

// whileOpen runs a step that may end the claim.
func (c *remoteClaim) whileOpen(step func() (ends bool, err error)) error {
	c.settling.Lock()
	defer c.settling.Unlock()
	if c.closed {
		return c.errStale()
	}
	ends, err := step()
	if ends {
		c.closed = true
		c.timer.Stop()
		c.queue.store.mu.Lock()
		defer c.queue.store.mu.Unlock()
		delete(c.queue.store.claims, c)
	}
	return err
}

func (c *remoteClaim) settle(o outcome) error {
	if c.from.life.closing.reached() {
		return ErrClosed
	}
	return c.whileOpen(func() (bool, error) {
		left := time.Until(c.deadline)
		if left <= 0 {
			return false, c.errStale()
		}
		err := c.conclude(o, true)
		if ignoreStale(err) != nil {
			return false, err
		}
		c.keepDeadline(left)
		return true, err
	})
}

// release ends the claim with its handler's result, or at no cost if there is
// none yet. If that cannot be stored, the lease lapses and the message comes back.
func (c *remoteClaim) release() error {
	return ignoreStale(c.whileOpen(func() (bool, error) {
		o, _ := c.result()
		if !time.Now().Before(c.deadline) {
			o = timeoutOutcome
		}
		return true, c.conclude(o, false)
	}))
}

// handled lets the worker go on while the server confirms, so that this overlaps with the next fetch.
func (c *remoteClaim) handled() {
	src := c.source
	src.settling <- struct{}{}
	go func() {
		defer func() { <-src.settling }()
		if err := c.release(); err != nil {
			c.log(slog.LevelError, "cannot settle a delivery", slog.Any("error", err))
		}
	}()
}

func releaseClaims(claims []*remoteClaim) error {
	errs := make([]error, len(claims))
	var releasing sync.WaitGroup
	for i, c := range claims {
		releasing.Go(func() {
			errs[i] = c.release()
			c.end(ErrClosed)
		})
	}
	releasing.Wait()
	return cmp.Or(errs...)
}

func (c *remoteClaim) timeOut() {
	_ = c.whileOpen(func() (bool, error) { // if it fails, the lease lapses to the same effect
		if time.Now().Before(c.deadline) {
			return false, nil // it has just been extended
		}
		c.missedDeadline()
		return true, c.conclude(timeoutOutcome, false)
	})
}

func (c *remoteClaim) extend(by time.Duration) error {
	if _, err := later(c.queue.store.now(), by, "an extension"); err != nil {
		return err
	}
	return c.whileOpen(func() (bool, error) {
		if !time.Now().Before(c.deadline) {
			return false, c.errStale()
		}
		if _, err := c.isCurrent(context.Background()); err != nil {
			return errors.Is(err, ErrStale), err
		}
		c.deadline = time.Now().Add(by)
		c.timer.Reset(by)
		return false, nil
	})
}

// isCurrent reports whether the claim's record is still its message's latest.
// If not, the message has been replaced, or else the error is ErrStale.
func (c *remoteClaim) isCurrent(ctx context.Context) (bool, error) {
	q, own := c.queue, c.parcel.seq
	latest, err := q.latestIn(ctx, idSlot(c.id))
	if errors.Is(err, ErrNotFound) || err == nil && latest.seq < own {
		if err = q.records.CatchUp(ctx, own); err == nil {
			latest, err = q.latestIn(ctx, idSlot(c.id))
		}
	}
	switch {
	case err != nil && !errors.Is(err, ErrNotFound):
		return false, err
	case err == nil && latest.seq == own:
		return true, nil
	case err == nil && latest.seq > own: // the message lives on in that one
		return false, cmp.Or(c.held.Done(ctx), c.errStale())
	case c.replaced.Load():
		return false, nil
	case !c.parcel.key.isZero():
		if _, err := q.latestIn(ctx, c.parcel.slot()); !errors.Is(err, ErrNotFound) {
			return false, err // another message has its key
		}
	}
	return false, c.errStale()
}

// conclude stores the outcome. Somebody who is told the result gets ErrStale where it is due.
func (c *remoteClaim) conclude(o outcome, told bool) error {
	ctx, q, p := context.Background(), c.queue, *c.parcel
	f, err := q.policy().decide(&p.entry, o, q.store.now())
	switch {
	case err != nil:
		return err
	case f.reason != alive:
		// A message that has been replaced dies only of a rejection.
		if current, err := c.isCurrent(ctx); err != nil || !current && f.reason != reasonRejected {
			return err
		}
		return q.kill(ctx, &p, f.reason, f.cause)
	case f.waits:
		return c.writeAgain(ctx, &p)
	case !told && p.key.isZero():
		return c.held.Done(ctx)
	}
	// This frees its key at once, and tells whether it was still there.
	if err = q.records.Delete(ctx, p.seq); errors.Is(err, driver.ErrAbsent) {
		_, err = c.isCurrent(ctx)
	}
	return err
}

// writeAgain is a retry. Telling the server to redeliver later would count as a
// lapse, and keep the message among the unacked ones meanwhile.
func (c *remoteClaim) writeAgain(ctx context.Context, p *parcel) error {
	q := c.queue
	for {
		_, err := q.records.Swap(ctx, q.wrap(p), idSlot(p.id), p.seq)
		if err == nil {
			break
		}
		if !errors.Is(err, driver.ErrConflict) {
			return err
		}
		if current, err := c.isCurrent(ctx); !current {
			return err
		}
		time.Sleep(conflictPause) // the server was behind, or had another write under way
	}
	q.rewatchExpiry(ctx, p)
	if err := q.records.Delete(ctx, p.seq); err != nil && !errors.Is(err, driver.ErrAbsent) {
		c.log(slog.LevelWarn, "cannot remove a retried message's last version; it is passed over when it lapses", slog.Any("error", err))
	}
	return nil
}

package dueq

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"strconv"

	"github.com/dueq/dueq/internal/driver"
)

// List is [Queue.List], but in the order in which messages were stored or fell due.
func (q *RemoteQueue) List(ctx context.Context, opts *ListOptions) iter.Seq2[*StoredMessage, error] {
	return func(yield func(*StoredMessage, error) bool) {
		if err := q.list(ctx, *cmp.Or(opts, &ListOptions{}), yield); err != nil {
			yield(nil, err)
		}
	}
}

func (q *RemoteQueue) list(ctx context.Context, opts ListOptions, yield func(*StoredMessage, error) bool) error {
	seq, err := strconv.ParseUint(string(cmp.Or(opts.After, "0")), 10, 64)
	if err != nil {
		return errBadCursor(opts.After)
	}
	if _, err := q.store.begin(ctx); err != nil {
		return err
	}
	counts, err := q.records.Counts(ctx)
	for err = cmp.Or(opts.validate(), err); err == nil; {
		var r driver.Record
		if r, err = q.records.Next(ctx, seq); err != nil {
			break
		}
		p, damage := unwrap(r)
		seen := sighting{p.entry, p.state(counts)}
		if seq = r.Seq; !opts.keeps(&seen) {
			continue
		}
		m := seen.stored(Cursor(strconv.FormatUint(seq, 10)))
		if damage = cmp.Or(damage, p.fill(&m.Delivery, q.name)); opts.OmitBodies {
			m.Body = nil
		}
		if !yield(m, damage) {
			return nil
		}
	}
	if errors.Is(err, driver.ErrAbsent) {
		return nil
	}
	return err
}

func (p *parcel) fill(d *Delivery, queue string) error {
	d.describe(queue, &p.entry)
	d.Body = p.body
	if d.unpack(&p.envelope) != nil {
		return errorf(ErrCorrupt, "the headers of message %d are malformed", p.id)
	}
	return nil
}

// FetchStats returns Delayed, Ready, Unacked and Total. A server keeps none of the other figures.
func (q *RemoteQueue) FetchStats(ctx context.Context) (Stats, error) {
	n, err := q.records.Counts(ctx)
	if err != nil {
		return Stats{}, err
	}
	stats := Stats{Delayed: n.Delayed, Ready: n.Ready, Unacked: n.Unacked, Total: n.Delayed + n.Ready + n.Unacked}
	q.lastStats.Store(&stats)
	return stats, nil
}

// Stats is FetchStats for a caller that takes no error. If the server cannot be
// reached, it logs that and returns the last figures.
func (q *RemoteQueue) Stats() Stats {
	stats, err := q.FetchStats(context.Background())
	if err == nil {
		return stats
	}
	q.life.logger.Error("dueq: cannot fetch a queue's stats", "queue", q.name, "error", err)
	return *cmp.Or(q.lastStats.Load(), &stats)
}

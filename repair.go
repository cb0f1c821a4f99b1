package dueq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
)

// Repair builds a sound store in the directory to, which must be new or empty,
// from all that can be read in from. It does not change from.
//
// A message that is damaged, or whose commit is, becomes a [Corrupt] dead letter
// with the parts that still check. One whose queue cannot be named goes to a
// queue "recovered-N". Where acks were lost, their messages are back. The report
// names each loss; the error is nil if the new store was built.
func Repair(ctx context.Context, from, to string) (*Report, error) {
	s, err := lockStore(from, &Options{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer s.closeFiles() //nolint:errcheck // only read from
	v := &salvage{Store: s, report: new(Report)}
	err = buildStore(to, func(scratch string) (string, error) { return scratch, v.buildIn(ctx, scratch) })
	if err != nil {
		return nil, err
	}
	slices.Sort(v.report.Damaged)
	return v.report, nil
}

func (v *salvage) buildIn(ctx context.Context, dir string) error {
	if err := v.load(ctx); err != nil {
		return diskError(err)
	}
	repaired, err := Open(dir, &Options{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return err
	}
	if err := errors.Join(v.copyTo(ctx, repaired), repaired.Close()); err != nil {
		return err
	}
	_, err = Verify(ctx, dir)
	return err
}

// remains is what could be read of one message.
type remains struct {
	entry    entry
	envelope envelope
	body     body
	damage   *CorruptError
}

func (v *salvage) copyTo(ctx context.Context, to *Store) error {
	if err := to.transact(ownWritten, v.copyCatalog); err != nil {
		return err
	}
	var step []remains
	var size int64
	store := func() error {
		defer func() { step, size = step[:0], 0 }()
		return to.update(ctx, func(tx *txn) error {
			for i := range step {
				if err := v.copyMessage(tx, &step[i]); err != nil {
					return err
				}
			}
			return nil
		})
	}
	for r, err := range v.allRemains {
		if err != nil {
			return diskError(err)
		}
		if r.damage != nil {
			v.report.Damaged = append(v.report.Damaged, r.entry.id)
			v.report.note(r.damage)
		} else if !r.entry.is(remembered) {
			v.report.Messages++
		}
		if step, size = append(step, r), size+r.entry.footprint(); size >= moveStepBytes {
			if err := store(); err != nil {
				return err
			}
		}
	}
	return store()
}

func (v *salvage) copyCatalog(tx *txn) error {
	if err := decodeRecords(v.catalogRecords(), func(r *record) error {
		tx.record(r)
		return nil
	}); err != nil {
		return err
	}
	for name := range v.queues { // damage may have taken one of a pair
		parent := strings.TrimSuffix(name, deadSuffix)
		for _, name := range []string{parent, parent + deadSuffix} {
			if tx.queues[name] == nil {
				tx.catalog(recordQueue, queueItem(name, queueSettings{binNumber: tx.topBin + 1}))
			}
		}
		tx.queues[parent].dead = tx.queues[parent+deadSuffix]
	}
	// Expiries and dead letters need new IDs from now on, and a lost commit may have set more aside.
	top := v.idLimit
	for e := range v.messages.all() {
		top = max(top, e.id)
	}
	tx.nextID = top + 2*idBlock + ID(len(v.doubtful))
	return nil
}

// allRemains yields every message that was not purged.
func (v *salvage) allRemains(yield func(remains, error) bool) {
	for e := range v.messages.all() {
		if v.bin(e.bin).queue == nil && v.namedBins[e.bin] {
			continue
		}
		r, err := v.readRemains(*e)
		if moved, ok := v.doubtful[e.id]; ok && err == nil && r.damage != nil {
			// The commit that does not check may be the one in which compaction moved it.
			other := *e
			other.bodyAt, other.envelopeAt, other.envelopeSize = moved.bodyAt, moved.envelopeAt, moved.envelopeSize
			if better, _ := v.readRemains(other); better.damage == nil {
				r = better
			}
		}
		if delete(v.doubtful, e.id); !yield(r, err) {
			return
		}
	}
	for _, id := range slices.Sorted(maps.Keys(v.doubtful)) {
		r, err := v.readRemains(v.doubtful[id])
		if r.damage != nil && r.envelope.enqueuedAt == 0 && r.body.bytes == nil {
			continue // nothing vouches even for the ID
		}
		r.damage = cmp.Or(r.damage, v.segments.damageAt(r.entry.bodyAt,
			fmt.Sprintf("message %d is whole, but the commit with its queue and due time does not check", id)))
		if !yield(r, err) {
			return
		}
	}
}

func (v *salvage) readRemains(e entry) (r remains, err error) {
	if r.entry = e; e.is(remembered) {
		return r, nil
	}
	var envelopeErr error
	r.envelope, envelopeErr = v.tx.envelopeOf(&e)
	content, bodyErr := v.tx.bodyOf(&e)
	r.body = bodyOf(content)
	for _, err := range []error{bodyErr, envelopeErr} {
		if damage, ok := errors.AsType[*CorruptError](err); ok {
			r.damage, r.envelope.partial = damage, true
		} else if err != nil {
			return r, err
		}
	}
	return r, nil
}

func (v *salvage) copyMessage(tx *txn, r *remains) error {
	e := r.entry
	var q *Queue
	if b := v.bins[e.bin]; b != nil && b.queue != nil {
		q = tx.queues[b.queue.name]
	} else {
		q, _ = tx.declare(fmt.Sprintf("recovered-%d", e.bin), nil) // fails only for a config or a dead queue
	}
	e.bin = q.binNumber
	if older, taken := q.holder(e.key); taken && older.is(remembered) {
		tx.drop(older.id, eventNone)
	} else if taken { // it is back because its ack was lost
		older.key = digest{}
		tx.put(&older, eventNone)
	}
	if !e.is(remembered) {
		tx.store(&e, &r.envelope, &r.body)
	}
	tx.put(&e, eventNone)
	if r.damage == nil {
		return nil
	}
	return tx.kill(q, e, reasonCorrupt, r.damage.describe())
}

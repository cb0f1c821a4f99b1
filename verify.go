package dueq

import (
	"context"
	"errors"
	"fmt"
)

// A Report is what [Verify] or [Repair] found.
type Report struct {
	// Messages counts those that are whole.
	Messages int
	// Damaged lists the messages that are not. Repair keeps what is left of each as a [Corrupt] dead letter.
	Damaged []ID
	// Problems says what is wrong, and where.
	Problems []*CorruptError
	// TornBytes is the size of an unconfirmed commit that a crash left. That is no damage: Open cuts it.
	TornBytes int
}

// Verify checks a store that is not open, and changes nothing. It reads all
// that the store depends on: the checkpoint, the commits after it, and every
// message. If anything is wrong, the error matches [ErrCorrupt] and the report
// has the details.
func Verify(ctx context.Context, dir string) (*Report, error) {
	report := new(Report)
	s, err := lockStore(dir, &Options{ReadOnly: true})
	if err != nil {
		return nil, err
	}
	defer s.closeFiles() //nolint:errcheck // only read from
	tail, err := s.load()
	if err == nil {
		report.TornBytes = len(tail.torn)
		err = s.verifyMessages(ctx, report)
	}
	if err != nil && !report.note(err) {
		return nil, diskError(err)
	}
	if n := len(report.Problems); n > 1 {
		return report, fmt.Errorf("%w, and %d more problems", report.Problems[0], n-1)
	} else if n == 1 {
		return report, report.Problems[0]
	}
	return report, nil
}

func (s *Store) verifyMessages(ctx context.Context, report *Report) error {
	for e := range s.messages.all() {
		if err := ctx.Err(); err != nil {
			return err
		}
		q := s.bin(e.bin).queue
		if q == nil || e.is(remembered) {
			continue
		}
		switch err := s.read(new(Delivery), q, *e, true, nil); {
		case err == nil:
			report.Messages++
		case report.note(err):
			report.Damaged = append(report.Damaged, e.id)
		default:
			return err
		}
	}
	return nil
}

// note adds err to the problems, if it is damage.
func (r *Report) note(err error) bool {
	damage, ok := errors.AsType[*CorruptError](err)
	if ok {
		r.Problems = append(r.Problems, damage)
	}
	return ok
}

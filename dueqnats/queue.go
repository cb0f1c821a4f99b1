package dueqnats

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nats-io/nuid"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/driver"
)

// A queue is one stream. Each record has a subject of its own, since a second
// schedule on a subject would replace the first:
//
//	prefix.state.bucket.key.id.version
//
// The bucket and the id are the upper and the lower half of the message's ID.
// All of those are dueq's own numbers. What users choose is in the payload, so
// it can never act as a wildcard or as a header.
type queue struct {
	*store
	stream       jetstream.Stream
	consumer     jetstream.Consumer
	name, prefix string
}

// The states. When a delayed record is due, the server moves it to its ready subject.
const (
	delayed = "delayed"
	ready   = "ready"
)

const noKey = "-"

func hex(n uint64) string { return strconv.FormatUint(n, 16) }

func keyToken(key driver.Key) string {
	if key == (driver.Key{}) {
		return noKey
	}
	return hex(uint64(key[0])) + "-" + hex(uint64(key[1]))
}

func (q *queue) subject(state string, slot driver.Slot, version string) string {
	return q.prefix + state + "." + hex(slot.ID>>32) + "." + keyToken(slot.Key) + "." + hex(slot.ID&math.MaxUint32) + "." + version
}

func (q *queue) filter(scope driver.Slot) string {
	if scope.Key != (driver.Key{}) {
		return q.prefix + "*." + hex(uint64(scope.Key.Bucket())) + "." + keyToken(scope.Key) + ".*.*"
	}
	return q.prefix + "*." + hex(scope.ID>>32) + ".*." + hex(scope.ID&math.MaxUint32) + ".*"
}

// record reads a stored message. One that dueq did not publish keeps its sequence as its ID.
func (q *queue) record(subject string, seq uint64, data []byte) driver.Record {
	r := driver.Record{Slot: driver.Slot{ID: seq}, Data: data, Seq: seq}
	tokens := strings.Split(strings.TrimPrefix(subject, q.prefix), ".")
	if r.Delayed = tokens[0] == delayed; len(tokens) != 5 {
		return r
	}
	number := func(token string) uint64 {
		n, _ := strconv.ParseUint(token, 16, 64) // zero, for noKey
		return n
	}
	first, second, _ := strings.Cut(tokens[2], "-")
	r.ID, r.Key = number(tokens[1])<<32|number(tokens[3]), driver.Key{int64(number(first)), int64(number(second))}
	return r
}

// versionLength is the part of a nuid that counts up from a random start. Long subjects slow a server down.
const versionLength = 10

func (q *queue) message(r driver.Record) *nats.Msg {
	unique := nuid.Next()
	version := unique[len(unique)-versionLength:]
	m := &nats.Msg{Subject: q.subject(ready, r.Slot, version), Data: r.Data, Header: nats.Header{}}
	m.Header.Set(jetstream.MsgIDHeader, unique) // which makes it safe to send again
	if !r.Due.IsZero() {
		// By hand, because nats.go's option cuts the time to whole seconds, which is early.
		m.Header.Set(jetstream.ScheduleHeader, "@at "+r.Due.UTC().Format(time.RFC3339Nano))
		m.Header.Set(jetstream.ScheduleTargetHeader, m.Subject)
		m.Subject = q.subject(delayed, r.Slot, version)
	}
	return m
}

func (q *queue) publish(ctx context.Context, m *nats.Msg) (uint64, error) {
	ack, err := insist(ctx, func(ctx context.Context) (*jetstream.PubAck, error) {
		return q.js.PublishMsg(ctx, m, jetstream.WithRetryAttempts(0))
	})
	if hasCode(err, jetstream.JSErrCodeStreamWrongLastSequence, codeSlotInProcess) {
		return 0, driver.ErrConflict
	} else if err != nil {
		return 0, changed(err)
	}
	return ack.Sequence, nil
}

func (q *queue) Swap(ctx context.Context, r driver.Record, scope driver.Slot, latest uint64) (uint64, error) {
	m := q.message(r)
	m.Header.Set(jetstream.ExpectedLastSubjSeqHeader, strconv.FormatUint(latest, 10))
	m.Header.Set(jetstream.ExpectedLastSubjSeqSubjHeader, q.filter(scope))
	return q.publish(ctx, m)
}

// longestBatch is the server's default limit for an atomic batch.
const longestBatch = 1000

func (q *queue) Add(ctx context.Context, rs ...driver.Record) error {
	switch {
	case len(rs) == 0:
		return nil
	case len(rs) == 1:
		_, err := q.publish(ctx, q.message(rs[0]))
		return err
	case len(rs) > longestBatch:
		return fmt.Errorf("dueqnats: %w: a batch of %d; JetStream stores at most %d atomically", errors.ErrUnsupported, len(rs), longestBatch)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	batch := nuid.Next()
	for i, r := range rs {
		m := q.message(r)
		m.Header.Set("Nats-Batch-Id", batch)
		m.Header.Set("Nats-Batch-Sequence", strconv.Itoa(i+1))
		if i < len(rs)-1 {
			if err := q.conn.PublishMsg(m); err != nil {
				return fmt.Errorf("dueqnats: %w", err)
			}
			continue
		}
		m.Header.Set("Nats-Batch-Commit", "1")
		// It is not sent again: the server refuses a batch with messages that it has, and says no more.
		_, err := q.js.PublishMsg(ctx, m, jetstream.WithRetryAttempts(0))
		if _, refused := errors.AsType[*jetstream.APIError](err); refused || errors.Is(err, jetstream.ErrNoStreamResponse) {
			return fmt.Errorf("dueqnats: %w", err)
		} else if err != nil {
			return fmt.Errorf("%w: %w", dueq.ErrOutcomeUnknown, err)
		}
	}
	return nil
}

func (q *queue) Delete(ctx context.Context, seq uint64) error {
	unanswered := false
	remove := func() error {
		_, err := insist(ctx, func(ctx context.Context) (struct{}, error) {
			err := q.stream.DeleteMsg(ctx, seq)
			unanswered = unanswered || err != nil && mayPass(err)
			return struct{}{}, err
		})
		return changed(err)
	}
	// nats.go keeps only the text of the server's reason for a refusal, so it takes a look to learn it.
	for try := 1; ; try++ {
		err := remove()
		if !errors.Is(err, jetstream.ErrMsgDeleteUnsuccessful) {
			return err
		}
		if err := q.CatchUp(ctx, seq); err != nil {
			return err
		}
		_, getErr := q.get(ctx, func(ctx context.Context) (*jetstream.RawStreamMsg, error) { return q.stream.GetMsg(ctx, seq) })
		switch gone := errors.Is(getErr, driver.ErrAbsent); {
		case gone && unanswered:
			return nil // an earlier try did it
		case gone:
			return driver.ErrAbsent
		case try == 3:
			return err
		}
	}
}

func (q *queue) Trim(ctx context.Context, scope driver.Slot, seq uint64) error {
	_, err := insist(ctx, func(ctx context.Context) (struct{}, error) {
		return struct{}{}, q.stream.Purge(ctx, jetstream.WithPurgeSubject(q.filter(scope)), jetstream.WithPurgeSequence(seq))
	})
	return changed(err)
}

func (q *queue) get(ctx context.Context, request func(context.Context) (*jetstream.RawStreamMsg, error)) (driver.Record, error) {
	m, err := insist(ctx, request)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return driver.Record{}, driver.ErrAbsent
	} else if err != nil {
		return driver.Record{}, err
	}
	return q.record(m.Subject, m.Sequence, m.Data), nil
}

func (q *queue) Latest(ctx context.Context, scope driver.Slot) (driver.Record, error) {
	return q.get(ctx, func(ctx context.Context) (*jetstream.RawStreamMsg, error) {
		return q.stream.GetLastMsgForSubject(ctx, q.filter(scope))
	})
}

// CatchUp waits for the stream's leader. The consumer's may be another server, and apply a message sooner.
func (q *queue) CatchUp(ctx context.Context, seq uint64) error {
	_, err := insist(ctx, func(ctx context.Context) (jetstream.Stream, error) {
		stream, err := q.js.Stream(ctx, q.name)
		if err == nil && stream.CachedInfo().State.LastSeq < seq {
			err = errLagging
		}
		return stream, err
	})
	return err
}

func (q *queue) Next(ctx context.Context, seq uint64) (driver.Record, error) {
	return q.get(ctx, func(ctx context.Context) (*jetstream.RawStreamMsg, error) {
		return q.stream.GetMsg(ctx, seq+1, jetstream.WithGetMsgSubject(q.prefix+">"))
	})
}

// Counts asks for new handles, since Info on the shared ones would write to them unguarded.
func (q *queue) Counts(ctx context.Context) (driver.Counts, error) {
	return insist(ctx, func(ctx context.Context) (n driver.Counts, err error) {
		stream, err := q.js.Stream(ctx, q.name)
		if err != nil {
			return n, err
		}
		consumer, err := stream.Consumer(ctx, consumerName)
		if err != nil {
			return n, err
		}
		info := consumer.CachedInfo()
		n.Ready, n.Unacked, n.HandedOut = int(info.NumPending), info.NumAckPending, info.Delivered.Stream
		n.Delayed = max(0, int(stream.CachedInfo().State.Msgs)-n.Ready-n.Unacked)
		return n, nil
	})
}

func (q *queue) Fetch(n int, wait time.Duration) iter.Seq2[driver.Held, error] {
	return func(yield func(driver.Held, error) bool) {
		fetch := q.consumer.FetchNoWait
		if wait > 0 {
			fetch = func(n int) (jetstream.MessageBatch, error) { return q.consumer.Fetch(n, jetstream.FetchMaxWait(wait)) }
		}
		batch, err := fetch(n)
		if err == nil {
			for m := range batch.Messages() {
				meta, err := m.Metadata()
				if !yield(&held{q, m, meta}, err) {
					return
				}
			}
			err = batch.Error()
		}
		if err != nil {
			yield(nil, fmt.Errorf("dueqnats: %w", err))
		}
	}
}

type held struct {
	queue *queue
	msg   jetstream.Msg
	meta  *jetstream.MsgMetadata
}

func (h *held) Record() driver.Record {
	return h.queue.record(h.msg.Subject(), h.meta.Sequence.Stream, h.msg.Data())
}

func (h *held) Lapses() int { return int(h.meta.NumDelivered) - 1 }

func (h *held) Renew() error { return h.msg.InProgress() }

func (h *held) Done(ctx context.Context) error {
	_, err := insist(ctx, func(ctx context.Context) (struct{}, error) { return struct{}{}, h.msg.DoubleAck(ctx) })
	if errors.Is(err, jetstream.ErrMsgAlreadyAckd) {
		return nil
	}
	return changed(err)
}

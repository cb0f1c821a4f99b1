package dueq

import (
	"cmp"
	"time"
)

// A Message is what a producer sends. Say when to deliver it in at most one
// way: DeliverAt, Delay, DelayLevel or a delay header. With none it is due now,
// as it is when the time has passed.
type Message struct {
	Body []byte
	// Headers travel with the message, except for two that set its due time and
	// are used up: "x-opt-delivery-time" (Unix milliseconds) and "x-delay"
	// (milliseconds from now), in any letter case.
	Headers map[string]string

	DeliverAt time.Time
	Delay     time.Duration
	// DelayLevel picks one of Options.DelayLevels, counting from 1. Above the last is the last.
	DelayLevel int

	// TTL is how long the message may wait after it first falls due. The
	// queue's TTL applies instead if that is shorter. Zero means no limit.
	TTL time.Duration

	// Key is unique among the queue's live messages: enqueueing it again stores
	// nothing and reports a duplicate. It is freed when the message is acked,
	// cancelled, purged or dead.
	Key string
	// Replace puts this message in the place of the one that holds Key, if any.
	// A holder that is in flight may still be acked, but is not retried.
	Replace bool

	// RoutingKey is what exchanges route by.
	RoutingKey string
}

// An ID identifies a message. It is never reused in a store, and stays the same
// through retries, restarts, the move to the queue's own dead queue, and redrive.
type ID uint64

// A Receipt says that a queue holds a message.
type Receipt struct {
	ID        ID
	Queue     string
	DeliverAt time.Time
	// Duplicate means that the Key was taken and nothing was stored. ID and
	// DeliverAt are then the holder's.
	Duplicate bool
}

// Limits, all checked before anything is copied.
const (
	defaultMessageSize  = 16 << 20
	largestMessageSize  = 1 << 30
	maxBatchLength      = 1 << 20
	maxBatchSize        = 1 << 30 // also of all the copies that one Publish makes
	maxHeaders          = 1 << 16
	maxKeyLength        = 1 << 16
	maxRoutingKeyLength = 1 << 12
	maxNameLength       = 1 << 10
)

func checkLength(what, text string, limit int) error { return checkSize(what, len(text), limit) }

func checkSize(what string, size, limit int) error {
	if size > limit {
		return errorf(ErrTooLarge, "%s has %d bytes; the limit is %d", what, size, limit)
	}
	return nil
}

func checkName(what, name string) error {
	if name == "" {
		return errorf(ErrInvalid, "%s is empty", what)
	}
	if err := checkLength(what, name, maxNameLength); err != nil {
		return errorf(ErrInvalid, "%w", err)
	}
	return nil
}

func headerBytes(headers map[string]string) (n int) {
	for name, value := range headers {
		n += len(name) + len(value)
	}
	return n
}

// size returns the bytes that count towards MaxMessageSize, if m is within every limit.
func (m *Message) size(limit int) (int, error) {
	if len(m.Headers) > maxHeaders {
		return 0, errorf(ErrTooLarge, "the message has %d headers; the limit is %d", len(m.Headers), maxHeaders)
	}
	size := len(m.Body) + len(m.Key) + len(m.RoutingKey)
	if len(m.Headers) > 0 {
		size += headerBytes(m.Headers)
	}
	if size > limit {
		return 0, errorf(ErrTooLarge, "the message has %d bytes; MaxMessageSize, which on a cluster follows from max_payload, is %d", size, limit)
	}
	return size, cmp.Or(checkLength("Key", m.Key, maxKeyLength), checkLength("RoutingKey", m.RoutingKey, maxRoutingKeyLength))
}

// A draft is a message that has been checked, with all the work done on it that needs no lock.
type draft struct {
	*Message
	when    when
	body    body
	headers []byte
	key     digest
	past    *StoredMessage // if it is being imported
}

// prepare checks messages, and returns them as drafts with their total size.
func (o *Options) prepare(drafts []draft, ms []Message) (_ []draft, total int64, err error) {
	if len(ms) > maxBatchLength {
		return nil, 0, errorf(ErrTooLarge, "the batch has %d messages; the limit is %d", len(ms), maxBatchLength)
	}
	for i := range ms {
		size, err := ms[i].size(o.MaxMessageSize)
		if err != nil {
			return nil, 0, blame(err, i, len(ms))
		}
		total += int64(size)
	}
	if total > maxBatchSize {
		return nil, 0, errorf(ErrTooLarge, "the batch has %d bytes; the limit is %d", total, maxBatchSize)
	}
	drafts = append(drafts, make([]draft, len(ms))...)
	for i := range ms {
		if err := drafts[i].fill(&ms[i], o.DelayLevels); err != nil {
			return nil, 0, blame(err, i, len(ms))
		}
	}
	return drafts, total, nil
}

// blame adds to an error which of n messages it is about.
func blame(err error, i, n int) error {
	if err != nil && n > 1 {
		return errorf(err, "in message %d of the batch", i)
	}
	return err
}

func (d *draft) fill(m *Message, levels []time.Duration) error {
	if m.Replace && m.Key == "" {
		return errorf(ErrInvalid, "Replace needs a Key")
	}
	if err := checkPeriod("TTL", m.TTL); err != nil {
		return err
	}
	w, headers, err := m.timing(levels)
	d.Message, d.when, d.body, d.headers, d.key = m, w, bodyOf(m.Body), encodeHeaders(headers), digestOf(m.Key)
	return err
}

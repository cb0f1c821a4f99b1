package dueq

import (
	"math"

	"github.com/dueq/dueq/internal/codec"
)

// A record is one change to the state. Records say what the state becomes, not
// why, so replaying them needs no clock, no configuration and no message data.
// docs/format.md describes the bytes; the values of the constants are stored.
type record struct {
	kind  recordKind
	event event // what to count in the queue's statistics
	entry entry // all of it for recordPut; the ID for recordTake, recordDrop and recordIDs; the bin for recordCount
	count int64
	data  []byte
	item  *catalogItem
}

type recordKind uint8

const (
	recordPad            recordKind = iota // nothing
	recordBlocks                           // message blocks, which later records point into
	recordPut                              // a message is now as the entry says
	recordTake                             // a message is in flight
	recordDrop                             // a message is gone
	recordCount                            // add to one of a queue's counters
	recordIDs                              // IDs below this one may be in use
	recordQueue                            // a queue is now as the item says
	recordDeleteQueue                      //
	recordExchange                         // an exchange exists
	recordDeleteExchange                   //
	recordBind                             //
	recordUnbind                           //
)

// An event is something that a queue counts.
type event uint8

const (
	eventNone event = iota
	eventEnqueued
	eventDelivered
	eventAcked
	eventRetried
	eventCancelled
	eventRedriven
	eventDiscarded
	eventDied  // plus a reasonCode
	eventCount = eventDied + event(reasonCount)
)

func died(reason reasonCode) event { return eventDied + event(reason) }

// A catalogItem describes a queue, an exchange or a binding.
type catalogItem struct {
	Binding // Queue names a queue, Exchange an exchange
	queueSettings
	exchangeKind ExchangeKind
}

func queueItem(name string, settings queueSettings) catalogItem {
	return catalogItem{Binding: Binding{Queue: name}, queueSettings: settings}
}

// queueSettings is what is stored about a queue besides its name and counters.
type queueSettings struct {
	binNumber   uint32
	config      QueueConfig
	pausedUntil int64
}

func (r *record) code(c *codec.Coder) {
	codec.Int(c, &r.kind)
	switch r.kind {
	case recordPad:
	case recordBlocks:
		c.Blob(&r.data)
	case recordPut:
		r.event.code(c)
		r.entry.code(c)
	case recordTake, recordIDs:
		codec.Int(c, &r.entry.id)
		c.Require(r.entry.id > 0 && r.entry.id <= maxID+idBlock)
	case recordDrop:
		r.event.code(c)
		codec.Int(c, &r.entry.id)
	case recordCount:
		r.event.code(c)
		codec.Int(c, &r.entry.bin)
		codec.Int(c, &r.count)
	default:
		if c.Decoding() {
			r.item = new(catalogItem)
		}
		r.item.code(c, r.kind)
	}
}

func (r *record) appendTo(buf []byte) []byte {
	c := codec.Encoder(buf)
	r.code(&c)
	return c.Buffer()
}

// decodeRecords calls each with one record after another, in one variable.
func decodeRecords(buf []byte, each func(*record) error) error {
	var r record
	for c := codec.Decoder(buf); len(c.Buffer()) > 0; {
		r = record{}
		r.code(&c)
		if err := c.Err(); err != nil {
			return err
		}
		if err := each(&r); err != nil {
			return err
		}
	}
	return nil
}

func (e *event) code(c *codec.Coder) {
	codec.Int(c, e)
	c.Require(*e < eventCount)
}

func (e *entry) code(c *codec.Coder) {
	codec.Int(c, &e.id)
	codec.Int(c, &e.bin)
	c.Fixed(&e.due)
	codec.Int(c, &e.bodyAt)
	codec.Int(c, &e.bodySize)
	codec.Int(c, &e.envelopeSize)
	has := c.Optional(e.flags != 0, e.letter != alive, e.expires != 0, e.envelopeAt != 0,
		!e.key.isZero(), e.failures != 0, e.turn != 0)
	if has.Has(0) {
		codec.Int(c, &e.flags)
	}
	if has.Has(1) {
		codec.Int(c, &e.letter)
	}
	if has.Has(2) {
		c.Fixed(&e.expires)
	}
	if has.Has(3) {
		codec.Int(c, &e.envelopeAt)
	}
	if has.Has(4) {
		c.Fixed(&e.key[0])
		c.Fixed(&e.key[1])
	}
	if has.Has(5) {
		codec.Int(c, &e.failures)
	}
	if has.Has(6) {
		codec.Int(c, &e.turn)
	}
	if c.Decoding() {
		c.Require(e.valid())
	}
}

// valid reports whether the store could have written e.
func (e *entry) valid() bool {
	return e.id > 0 && e.id <= maxID && e.bin != 0 && e.letter < reasonCount &&
		(e.flags < remembered || e.flags == remembered && !e.key.isZero()) &&
		e.due >= 0 && e.due <= latest && e.expires >= 0 && e.expires <= latest && e.failures < math.MaxInt32 &&
		e.bodySize <= largestMessageSize && e.envelopeSize <= largestMessageSize*3/2
}

func (it *catalogItem) code(c *codec.Coder, kind recordKind) {
	switch kind {
	case recordQueue:
		c.String(&it.Queue)
		codec.Int(c, &it.binNumber)
		codec.Int(c, &it.pausedUntil)
		it.config.code(c)
		c.Require(it.binNumber != 0)
	case recordDeleteQueue:
		c.String(&it.Queue)
	case recordExchange:
		c.String(&it.Exchange)
		codec.Int(c, &it.exchangeKind)
		c.Require(it.exchangeKind.valid())
	case recordDeleteExchange:
		c.String(&it.Exchange)
	case recordBind, recordUnbind:
		c.String(&it.Exchange)
		c.String(&it.Queue)
		c.String(&it.Key)
	default:
		c.Require(false)
	}
}

func (cfg *QueueConfig) code(c *codec.Coder) {
	codec.Int(c, &cfg.MaxLength)
	codec.Int(c, &cfg.MaxBytes)
	codec.Int(c, &cfg.Overflow)
	codec.Int(c, &cfg.TTL)
	codec.Int(c, &cfg.MaxAttempts)
	codec.Int(c, &cfg.AckTimeout)
	codec.Int(c, &cfg.DedupWindow)
	c.String(&cfg.DeadLetter.Exchange)
	c.String(&cfg.DeadLetter.RoutingKey)
	codec.Int(c, &cfg.Backoff.kind)
	codec.Len(c, &cfg.Backoff.waits)
	for i := range cfg.Backoff.waits {
		codec.Int(c, &cfg.Backoff.waits[i])
	}
	c.Require(cfg.validate() == nil)
}

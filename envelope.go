package dueq

import (
	"maps"
	"slices"
	"time"

	"github.com/dueq/dueq/internal/codec"
)

// An envelope is all that is stored of a message beside its entry and its body.
// A death writes a new envelope and leaves the body where it is.
type envelope struct {
	enqueuedAt int64
	route      Route // how the message reached its queue
	key        string
	ttl        time.Duration // the message's own
	lifetime   time.Duration // the TTL that applies in its queue
	headers    []byte        // encoded
	history
	partial bool // damage took part of the message, which must never pass for whole
}

// history is what a message remembers of its deaths.
type history struct {
	deaths     []Death // newest first
	firstDeath int     // the first one's distance from the end of deaths
	lastRoute  Route   // how the message had reached the queue of its latest death
}

func (env *envelope) code(c *codec.Coder) {
	c.Fixed(&env.enqueuedAt)
	has := c.Optional(env.route != Route{}, env.key != "", env.lifetime != 0, len(env.headers) > 0,
		len(env.deaths) > 0, env.partial)
	if has.Has(0) {
		env.route.code(c)
	}
	if has.Has(1) {
		c.String(&env.key)
	}
	if has.Has(2) {
		codec.Int(c, &env.ttl)
		codec.Int(c, &env.lifetime)
	}
	if has.Has(3) {
		c.Blob(&env.headers)
	}
	if has.Has(4) {
		env.history.code(c)
	}
	env.partial = has.Has(5)
}

func (r *Route) code(c *codec.Coder) {
	c.String(&r.Exchange)
	c.String(&r.RoutingKey)
}

func (h *history) code(c *codec.Coder) {
	codec.Len(c, &h.deaths)
	for i := range h.deaths {
		h.deaths[i].code(c)
	}
	codec.Int(c, &h.firstDeath)
	h.lastRoute.code(c)
	c.Require(h.firstDeath >= 0 && h.firstDeath < len(h.deaths))
}

func (d *Death) code(c *codec.Coder) {
	reason, first, last := d.Reason.code(), unixNanos(d.Time), unixNanos(d.LastTime)
	c.String(&d.Queue)
	codec.Int(c, &reason)
	codec.Int(c, &d.Count)
	c.Fixed(&first)
	c.Fixed(&last)
	c.String(&d.Exchange)
	codec.Len(c, &d.RoutingKeys)
	for i := range d.RoutingKeys {
		c.String(&d.RoutingKeys[i])
	}
	codec.Int(c, &d.OriginalTTL)
	codec.Int(c, &d.Attempts)
	c.String(&d.Cause)
	if known := reason > alive && reason < reasonCount; !known {
		c.Require(false)
	} else if c.Decoding() {
		d.Reason, d.Time, d.LastTime = reasons[reason], time.Unix(0, first), time.Unix(0, last)
	}
}

func (env *envelope) appendTo(buf []byte) []byte {
	c := codec.Encoder(buf)
	env.code(&c)
	return c.Buffer()
}

func (env *envelope) decode(b []byte) error {
	c := codec.Decoder(b)
	env.code(&c)
	return c.Finish()
}

// encodeHeaders returns names and values in turn, sorted by name.
func encodeHeaders(headers map[string]string) []byte {
	if len(headers) == 0 {
		return nil
	}
	var room [8]string
	names := slices.AppendSeq(room[:0], maps.Keys(headers))
	slices.Sort(names)
	c := codec.Encoder(make([]byte, 0, headerBytes(headers)+4*len(headers)))
	for _, name := range names {
		value := headers[name]
		c.String(&name)
		c.String(&value)
	}
	return c.Buffer()
}

func decodeHeaders(b []byte) (map[string]string, error) {
	if len(b) == 0 {
		return nil, nil
	}
	headers := map[string]string{}
	c := codec.Decoder(b)
	for len(c.Buffer()) > 0 {
		var name, value string
		c.String(&name)
		c.String(&value)
		headers[name] = value
	}
	return headers, c.Err()
}

// appendBlock appends an envelope or a body behind its checksum. The checksum
// is mixed with the ID, so that a block read from the wrong place does not check.
func appendBlock(buf []byte, id ID, content []byte, sum uint32) []byte {
	return append(le.AppendUint32(buf, sum^uint32(id)), content...)
}

// openBlock returns the content of a block, if it checks.
func openBlock(block []byte, id ID) ([]byte, bool) {
	content := block[checksumSize:len(block):len(block)]
	return content, le.Uint32(block) == checksum(content)^uint32(id)
}

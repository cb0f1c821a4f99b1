package dueq

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"time"
)

// ConfigFromArguments returns the config that RabbitMQ's queue arguments
// describe, given as a Go map (such as an amqp.Table) or as decoded JSON. What
// is left out keeps dueq's default. An argument that is unknown, malformed or
// cannot be honoured is an [ErrInvalid] that names it.
//
// The arguments are x-message-ttl (0 becomes 1 ms), x-max-length,
// x-max-length-bytes, x-overflow, x-delivery-limit (N allows N+1 attempts),
// x-dead-letter-exchange, x-dead-letter-routing-key, x-delayed-retry-type,
// x-delayed-retry-min, x-delayed-retry-max, x-consumer-timeout and x-queue-type.
func ConfigFromArguments(args map[string]any) (*QueueConfig, error) {
	a := arguments{unread: maps.Clone(args)}
	var cfg QueueConfig
	if ms, ok := a.number("x-message-ttl", 0, longestArgument); ok {
		cfg.TTL = time.Duration(max(ms, 1)) * time.Millisecond
	}
	// A limit of zero, which RabbitMQ has, is refused: here it would mean no limit.
	length, _ := a.number("x-max-length", 1, math.MaxInt)
	cfg.MaxLength = int(length)
	cfg.MaxBytes, _ = a.number("x-max-length-bytes", 1, math.MaxInt64)
	cfg.Overflow = Overflow(max(0, slices.Index(overflowNames, a.choice("x-overflow", overflowNames...))))
	if limit, ok := a.number("x-delivery-limit", Unlimited, math.MaxInt32-1); limit == Unlimited {
		cfg.MaxAttempts = Unlimited
	} else if ok {
		cfg.MaxAttempts = int(limit) + 1
	}
	cfg.AckTimeout = a.duration("x-consumer-timeout")
	cfg.DeadLetter = a.route()
	cfg.Backoff = a.backoff()
	a.choice("x-queue-type", "classic", "quorum") // every queue here does what either does
	for _, name := range slices.Sorted(maps.Keys(a.unread)) {
		a.refuse(name, "is not an argument that dueq can honour")
	}
	if err := errors.Join(a.errs...); err != nil {
		return nil, err
	}
	return &cfg, nil
}

// longestArgument is RabbitMQ's bound on a TTL: ten years in milliseconds.
const longestArgument = 315_360_000_000

// arguments reads each argument once, so that those left over are the unknown ones.
type arguments struct {
	unread map[string]any
	errs   []error
}

func (a *arguments) refuse(name, format string, args ...any) {
	a.errs = append(a.errs, errorf(ErrInvalid, "%.100q "+format, append([]any{name}, args...)...))
}

func (a *arguments) take(name string) (any, bool) {
	v, ok := a.unread[name]
	delete(a.unread, name)
	return v, ok
}

func (a *arguments) number(name string, least, most int64) (int64, bool) {
	v, ok := a.take(name)
	if !ok {
		return 0, false
	}
	n, ok := integerOf(v)
	if !ok || n < least || n > most {
		a.refuse(name, "is %#v; it must be a whole number from %d to %d", v, least, most)
		return 0, false
	}
	return n, true
}

// integerOf takes every type that AMQP clients and JSON decoders use for a number.
func integerOf(v any) (int64, bool) {
	switch v := v.(type) {
	case time.Duration: // its nanoseconds would pass for milliseconds
		return 0, false
	case json.Number:
		if n, err := v.Int64(); err == nil {
			return n, true
		}
		f, err := v.Float64()
		n, ok := integerOf(f)
		return n, ok && err == nil
	}
	switch r := reflect.ValueOf(v); {
	case r.CanInt():
		return r.Int(), true
	case r.CanUint():
		return int64(r.Uint()), r.Uint() <= math.MaxInt64
	case r.CanFloat():
		f := r.Float()
		return int64(f), f == math.Trunc(f) && math.Abs(f) < math.MaxInt64
	}
	return 0, false
}

func (a *arguments) duration(name string) time.Duration {
	ms, _ := a.number(name, 1, longestArgument)
	return time.Duration(ms) * time.Millisecond
}

func (a *arguments) text(name string) (string, bool) {
	v, present := a.take(name)
	text, ok := v.(string)
	if present && !ok {
		a.refuse(name, "is %#v; it must be a string", v)
	}
	return text, ok
}

func (a *arguments) choice(name string, choices ...string) string {
	text, ok := a.text(name)
	if ok && !slices.Contains(choices, text) {
		a.refuse(name, "is %.100q; dueq can honour %q", text, choices)
	}
	return text
}

func (a *arguments) route() Route {
	const exchangeName, keyName = "x-dead-letter-exchange", "x-dead-letter-routing-key"
	exchange, hasExchange := a.text(exchangeName)
	key, hasKey := a.text(keyName)
	switch {
	case hasKey && !hasExchange:
		a.refuse(keyName, "needs %s", exchangeName)
	case hasKey && key == "":
		a.refuse(keyName, "is empty; leave it out to keep the message's key")
	case hasExchange && exchange == "" && !hasKey:
		a.refuse(exchangeName, "is the default exchange, so %s must name a queue", keyName)
	case exchange == discardExchange:
		a.refuse(exchangeName, "is a reserved name")
	}
	return Route{exchange, key}
}

func (a *arguments) backoff() Backoff {
	const typeName, minName, maxName = "x-delayed-retry-type", "x-delayed-retry-min", "x-delayed-retry-max"
	// "returned" would delay only the requeues that cost no attempt; here those name their own wait.
	kind := a.choice(typeName, "disabled", "all", "failed")
	step, limit := a.duration(minName), a.duration(maxName)
	switch {
	case kind == "disabled":
		return Steps(0)
	case kind == "" && step == 0 && limit == 0:
		return Backoff{}
	case kind == "":
		a.refuse(typeName, "must be given with %s and %s", minName, maxName)
	case step == 0:
		a.refuse(minName, "must be given with %s", typeName)
	}
	return Linear(step, cmp.Or(limit, step))
}

// DeathHeaders returns the message's history as RabbitMQ puts it in headers:
// x-death, and x-first-death and x-last-death with -queue, -reason and
// -exchange. It returns nil if the message has never died.
func (d *Delivery) DeathHeaders() map[string]any {
	first, ok := d.FirstDeath()
	if !ok {
		return nil
	}
	deaths := make([]any, len(d.Deaths))
	for i, death := range d.Deaths {
		keys := make([]any, len(death.RoutingKeys))
		for i, key := range death.RoutingKeys {
			keys[i] = key
		}
		table := map[string]any{
			"queue": death.Queue, "reason": string(death.Reason), "count": int64(death.Count),
			"time": death.Time, "exchange": death.Exchange, "routing-keys": keys,
		}
		if text := death.originalExpiration(); text != "" {
			table["original-expiration"] = text
		}
		deaths[i] = table
	}
	last := d.Deaths[0]
	return map[string]any{
		"x-death":             deaths,
		"x-first-death-queue": first.Queue, "x-first-death-reason": string(first.Reason), "x-first-death-exchange": first.Exchange,
		"x-last-death-queue": last.Queue, "x-last-death-reason": string(last.Reason), "x-last-death-exchange": d.lastExchange,
	}
}

func (d Death) originalExpiration() string {
	if d.OriginalTTL == 0 {
		return ""
	}
	return strconv.FormatInt(d.OriginalTTL.Milliseconds(), 10)
}

// deathJSON has the names of x-death, and three more in their style.
type deathJSON struct {
	Queue              string    `json:"queue"`
	Reason             Reason    `json:"reason"`
	Count              int       `json:"count"`
	Time               time.Time `json:"time"`
	LastTime           time.Time `json:"last-time"`
	Exchange           string    `json:"exchange"`
	RoutingKeys        []string  `json:"routing-keys"`
	OriginalExpiration string    `json:"original-expiration,omitempty"`
	Attempts           int       `json:"attempts"`
	Cause              string    `json:"cause,omitempty"`
}

// MarshalJSON writes d with the field names of x-death. OriginalTTL becomes
// "original-expiration", in milliseconds and as a string.
func (d Death) MarshalJSON() ([]byte, error) {
	return json.Marshal(deathJSON{
		d.Queue, d.Reason, d.Count, d.Time, d.LastTime, d.Exchange, d.RoutingKeys, d.originalExpiration(), d.Attempts, d.Cause,
	})
}

// UnmarshalJSON reads what MarshalJSON writes.
func (d *Death) UnmarshalJSON(b []byte) error {
	var j deathJSON
	if err := json.Unmarshal(b, &j); err != nil {
		return err
	}
	ttl, err := parseMilliseconds("original-expiration", cmp.Or(j.OriginalExpiration, "0"))
	*d = Death{j.Queue, j.Reason, j.Count, j.Time, j.LastTime, j.Exchange, j.RoutingKeys, ttl, j.Attempts, j.Cause}
	return err
}

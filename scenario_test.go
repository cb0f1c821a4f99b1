package dueq

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type fields = map[string]any

type scenario struct {
	About, Trap, Note, Broker string
	OtherType                 string `json:"other_type"`
	Exchanges                 []struct{ Name, Type string }
	Queues                    []struct {
		Name, Type string
		Args       fields
	}
	Bindings []Binding
	Steps    []step

	refused error               // declaring the first queue with its arguments
	kept    map[string][]string // in dueq's own dead queues at the end
}

type step struct {
	Op, Exchange, Key, Body, Queue, Type, As, Ref, Consumer string
	Headers, Args, Expect                                   fields
	Expiration                                              *string
	Mandatory, Requeue                                      bool
	Prefetch, Ms                                            int
	Inherited                                               []string
}

var empty = fields{"empty": true}

func outcomeIs(outcome string) fields { return fields{"outcome": outcome} }

func keeps(queue string, bodies ...string) func(*scenario) {
	return func(s *scenario) { s.kept = map[string][]string{queue: bodies} }
}

// gets returns steps that find these bodies in a queue, and no more.
func gets(queue string, bodies ...string) step {
	return step{Op: "drain", Queue: queue, Expect: fields{"bodies": append([]string{}, bodies...)}}
}

// then replaces the steps from the i'th on.
func (s *scenario) then(i int, steps ...step) { s.Steps = append(s.Steps[:i], steps...) }

func (s *scenario) death(i int) fields { return s.Steps[i].Expect["x-death"].([]any)[0].(fields) }

// differences turns a recording into what dueq does instead, on purpose.
var differences = map[string]func(*scenario){
	// What the broker drops, dueq keeps.
	"cycle-maxlen-dropped":            keeps("work", "a"),
	"cycle-self-expiry-dropped":       keeps("work", "a"),
	"cycle-two-queue-expiry-dropped":  keeps("b", "m"),
	"dead-letter-target-full-dropped": keeps("work", "b"),
	"dead-letter-unroutable-dropped":  keeps("work", "a"),
	"delivery-limit-default-drops":    keeps("work", "a"),
	"reject-without-dlx-discards":     keeps("work", "a"),
	"ttl-without-dlx-discards":        keeps("work", "a"),
	// Here another target takes the dead letter, so no second copy is kept.
	"cycle-cut-per-target":                keeps("work"),
	"cycle-old-rejection-does-not-excuse": keeps("loop"),

	"cycle-delivery-limit-retry-dropped": func(s *scenario) { s.then(6, gets("work", "a")) },
	"dead-letter-exchange-missing-dropped": func(s *scenario) {
		s.refused = ErrNotFound
		keeps("work", "a")(s)
	},
	"delay-headers-ignored": func(s *scenario) {
		s.then(2, gets("work"), step{Op: "sleep", Ms: 59_999}, gets("work"), step{Op: "sleep", Ms: 1}, gets("work", "a"))
	},
	"history-lost-on-republish": func(s *scenario) {
		for _, i := range []int{4, 9} {
			s.Steps[i].Op, s.Steps[i+1] = "redrive", gets("dead")
		}
		s.death(8)["count"], s.death(11)["count"], s.death(13)["count"] = 2, 2, 3
	},
	"invalid-queue-arguments": func(s *scenario) { // declaring again updates
		s.Steps[9].Expect, s.Steps[10].Expect = outcomeIs("accepted"), outcomeIs("accepted")
	},
	"maxbytes-oversized-flushes-queue": func(s *scenario) {
		s.Steps[2].Expect = outcomeIs("too_large")
		s.then(3, gets("work", "aaa", "bbb"), gets("dead"))
	},
	"maxlen-requeue-into-full-queue": func(s *scenario) { s.then(5, gets("work", "a", "b", "c"), gets("dead")) },
	"maxlen-zero": func(s *scenario) {
		s.refused = ErrInvalid
		s.then(0)
	},
	"overflow-partial-fanout": func(s *scenario) { s.then(4, gets("big", "a")) },
	"overflow-reject-publish-dlx-on-quorum": func(s *scenario) {
		s.Steps[2].Expect = outcomeIs("refused")
		s.then(3, gets("work", "a", "b"), gets("dead", "c"))
	},
	"overflow-reject-publish-quorum-overshoot": func(s *scenario) {
		s.Steps[5].Expect, s.Steps[7].Expect, s.Steps[9].Expect = outcomeIs("refused"), fields{"ready": 5}, outcomeIs("accepted")
	},
	"reject-leaks-delivery-count": func(s *scenario) {
		s.Steps[7].Inherited, s.Steps[7].Expect["redelivered"] = nil, false
		delete(s.Steps[7].Expect, "x-delivery-count")
	},
	"requeue-order-quorum": func(s *scenario) {
		s.Steps[10], s.Steps[11], s.Steps[12] = s.Steps[11], s.Steps[12], s.Steps[10]
	},
	"requeue-unlimited-goes-to-back": func(s *scenario) { s.then(5, s.Steps[7], s.Steps[5], s.Steps[6]) },
	"route-unroutable-silently-accepted": func(s *scenario) {
		s.Steps[0].Mandatory, s.Steps[0].Expect = true, outcomeIs("unroutable")
	},
	"ttl-expired-occupies-length": func(s *scenario) { s.then(5, gets("work", "live", "new"), s.Steps[8], s.Steps[9]) },
	"ttl-head-of-line-blocking": func(s *scenario) {
		s.Steps[3].Expect, s.Steps[4].Expect = fields{"ready": 1}, fields{"ready": 1}
		s.Steps[7], s.Steps[8] = s.Steps[8], s.Steps[7]
	},
	"ttl-zero-per-message": func(s *scenario) { s.death(3)["original-expiration"] = "1" },
}

func readJSON[T any](t *testing.T, path string) (v T) {
	t.Helper()
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&v))
	return v
}

func TestRabbitMQScenarios(t *testing.T) {
	paths, err := filepath.Glob("testdata/rabbitmq/scenarios/*.json")
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		name := strings.TrimSuffix(filepath.Base(path), ".json")
		t.Run(name, func(t *testing.T) {
			s := readJSON[scenario](t, path)
			if differ := differences[name]; differ != nil {
				differ(&s)
			}
			inBubble(t, func(t *testing.T, f *fixture) {
				r := &replay{fixture: f, types: map[string]string{}, refs: map[string]*Delivery{}}
				r.setUp(&s)
				for i, st := range s.Steps {
					got := r.run(st)
					r.push()
					for _, field := range st.Inherited {
						delete(got, field)
						delete(st.Expect, field)
					}
					require.JSONEq(t, toJSON(t, st.Expect), toJSON(t, got), "step %d: %s", i, st.Op)
				}
				for queue, bodies := range s.kept {
					assert.Equal(t, bodies, f.q(queue).letters().drain())
				}
			})
		})
	}
}

func toJSON(t testing.TB, v any) string {
	text, err := json.Marshal(v)
	require.NoError(t, err)
	return string(text)
}

// A replay plays the broker's client, through dueq's public API.
type replay struct {
	*fixture
	types       map[string]string // of the queues
	refs        map[string]*Delivery
	subscribers []*subscriber
}

type subscriber struct {
	name, queue      string
	prefetch         int
	inbox, unsettled []*Delivery
}

func (r *replay) setUp(s *scenario) {
	for _, x := range s.Exchanges {
		kind, ok := map[string]ExchangeKind{"direct": Direct, "fanout": Fanout, "topic": Topic}[x.Type]
		require.True(r.t, ok, x.Type)
		require.NoError(r.t, r.DeclareExchange(bg, x.Name, kind))
	}
	for _, q := range s.Queues {
		r.q(q.Name) // first, since a route must lead somewhere
	}
	refused := s.refused
	for _, q := range s.Queues {
		require.ErrorIs(r.t, r.declare(q.Name, q.Type, q.Args), refused)
		refused = nil
	}
	for _, b := range s.Bindings {
		require.NoError(r.t, r.Bind(bg, b))
	}
}

// declare spells out the broker's defaults, where dueq's are others.
func (r *replay) declare(name, queueType string, given fields) error {
	r.types[name] = queueType
	args := fields{"x-queue-type": queueType, "x-delayed-retry-type": "disabled", "x-delivery-limit": -1, "x-consumer-timeout": longestArgument}
	if queueType == "quorum" {
		args["x-delivery-limit"] = 20
	}
	if given["x-dead-letter-exchange"] == "" { // by its own key, a message comes back to this queue
		args["x-dead-letter-routing-key"] = name
	}
	maps.Copy(args, given)
	cfg, err := ConfigFromArguments(args)
	if err == nil {
		_, err = r.Queue(name, cfg)
	}
	return err
}

func (r *replay) run(st step) fields {
	d := r.refs[st.Ref]
	switch st.Op {
	case "publish":
		return r.publish(st, nil)
	case "republish":
		st.Body, st.Headers = string(d.Body), fields{}
		for name, value := range d.Headers {
			st.Headers[name] = json.RawMessage(value)
		}
		return r.publish(st, recordedHistory(d))
	case "redrive":
		return r.outcome(r.q(d.Queue).Redrive(bg, d.ID))
	case "declare":
		return r.outcome(r.declare(st.Queue, st.Type, st.Args))
	case "get":
		return r.describe(r.tryReceive(st.Queue), st.As)
	case "receive":
		sub := r.subscribers[slices.IndexFunc(r.subscribers, func(s *subscriber) bool { return s.name == st.Consumer })]
		if d = nil; len(sub.inbox) > 0 {
			d, sub.inbox = sub.inbox[0], sub.inbox[1:]
		}
		return r.describe(d, st.As)
	case "drain":
		return fields{"bodies": append([]string{}, r.q(st.Queue).drain()...)}
	case "count":
		return fields{"ready": r.q(st.Queue).Stats().Ready}
	case "purge":
		n, err := r.q(st.Queue).Purge(bg)
		require.NoError(r.t, err)
		return fields{"purged": n}
	case "subscribe":
		r.subscribers = slices.Insert(r.subscribers, 0, &subscriber{name: st.As, queue: st.Queue, prefetch: st.Prefetch})
	case "ack", "nack", "reject":
		r.settle(d, st)
	case "disconnect":
		r.subscribers = nil
		r.crash()
	case "sleep":
		for left := st.Ms; left > 0; r.push() {
			ms := left
			if len(r.subscribers) > 0 {
				ms = 1 // so that a message is pushed as soon as it arrives
			}
			pass(time.Duration(ms) * time.Millisecond)
			left -= ms
		}
	default:
		require.Fail(r.t, "unknown op", st.Op)
	}
	return nil
}

// publish keeps each header as JSON, since dueq's are strings and the broker's are typed.
func (r *replay) publish(st step, more fields) fields {
	m := Message{Body: []byte(st.Body), RoutingKey: st.Key, Headers: map[string]string{}}
	for _, headers := range []fields{st.Headers, more} {
		for name, value := range headers {
			m.Headers[name] = toJSON(r.t, value)
		}
	}
	if st.Expiration != nil { // it has the rules of x-message-ttl
		cfg, err := ConfigFromArguments(fields{"x-message-ttl": json.Number(*st.Expiration)})
		if err != nil {
			return r.outcome(err)
		}
		m.TTL = cfg.TTL
	}
	_, err := r.Publish(bg, st.Exchange, m)
	if errors.Is(err, ErrUnroutable) && !st.Mandatory { // dueq always tells; this publisher does not listen
		err = nil
	}
	return r.outcome(err)
}

func (r *replay) outcome(err error) fields {
	for kind, outcome := range map[error]fields{
		ErrQueueFull: outcomeIs("refused"), ErrUnroutable: outcomeIs("unroutable"), ErrTooLarge: outcomeIs("too_large"),
		ErrNotFound: {"outcome": "error", "error": "not_found"}, ErrInvalid: {"outcome": "error", "error": "precondition_failed"},
	} {
		if errors.Is(err, kind) {
			return outcome
		}
	}
	require.NoError(r.t, err)
	return outcomeIs("accepted")
}

func (r *replay) settle(d *Delivery, st step) {
	switch {
	case st.Op == "ack":
		require.NoError(r.t, d.Ack(bg))
	case st.Requeue:
		require.NoError(r.t, d.Nack(bg, nil))
	default:
		require.NoError(r.t, d.Reject(bg, nil))
	}
	for _, sub := range r.subscribers {
		sub.unsettled = slices.DeleteFunc(sub.unsettled, func(o *Delivery) bool { return o == d })
	}
}

func (r *replay) tryReceive(queue string) *Delivery {
	d, err := r.q(queue).TryReceive(bg)
	if !errors.Is(err, ErrEmpty) {
		require.NoError(r.t, err)
	}
	return d
}

// push hands messages to subscribers that have room, in turn.
func (r *replay) push() {
	for i := len(r.subscribers) - 1; i >= 0; i-- {
		sub := r.subscribers[i]
		if sub.prefetch > 0 && len(sub.unsettled) >= sub.prefetch {
			continue
		}
		if d := r.tryReceive(sub.queue); d != nil {
			sub.inbox, sub.unsettled = append(sub.inbox, d), append(sub.unsettled, d)
			r.subscribers = slices.Insert(slices.Delete(r.subscribers, i, i+1), 0, sub)
			i = len(r.subscribers)
		}
	}
}

// describe returns a delivery as it would have been recorded.
func (r *replay) describe(d *Delivery, as string) fields {
	if d == nil {
		return maps.Clone(empty)
	}
	r.refs[as] = d
	got := fields{"body": string(d.Body), "exchange": d.Exchange, "key": d.RoutingKey, "redelivered": d.Redelivered}
	if d.TTL != 0 {
		got["expiration"] = strconv.FormatInt(d.TTL.Milliseconds(), 10)
	}
	if d.Attempt > 1 && r.types[d.Queue] == "quorum" {
		got["x-delivery-count"] = d.Attempt - 1
	}
	headers := fields{}
	for name, value := range d.Headers {
		if headers[name] = json.RawMessage(value); strings.HasSuffix(name, "-death") { // republished
			got[name] = headers[name]
			delete(headers, name)
		}
	}
	if len(headers) > 0 {
		got["headers"] = headers
	}
	maps.Copy(got, recordedHistory(d))
	return got
}

// recordedHistory returns DeathHeaders in the recordings' shape.
func recordedHistory(d *Delivery) fields {
	headers := d.DeathHeaders()
	if headers == nil {
		return nil
	}
	got := fields{"x-death": headers["x-death"]}
	for _, death := range headers["x-death"].([]any) {
		delete(death.(fields), "time")
	}
	for _, prefix := range []string{"x-first-death", "x-last-death"} {
		got[prefix] = fields{"queue": headers[prefix+"-queue"], "reason": headers[prefix+"-reason"], "exchange": headers[prefix+"-exchange"]}
	}
	return got
}

func TestTopicMatchingAgreesWithRabbitMQ(t *testing.T) {
	recorded := readJSON[struct {
		About, Broker string
		Keys          []string
		Patterns      []struct {
			Pattern string
			Matches []string
		}
	}](t, "testdata/rabbitmq/topic-matching.json")
	f := newFixture(t)
	for i, p := range recorded.Patterns {
		f.bind("x", Topic, fmt.Sprint(i), p.Pattern)
	}
	cells := 0
	for _, key := range recorded.Keys {
		reached := f.routedTo("x", key)
		for i, p := range recorded.Patterns {
			assert.Equal(t, slices.Contains(p.Matches, key), slices.Contains(reached, fmt.Sprint(i)), "pattern %q, key %q", p.Pattern, key)
			cells++
		}
	}
	assert.Equal(t, 1008, cells)
}

func TestConfigFromArguments(t *testing.T) {
	cfg, err := ConfigFromArguments(fields{
		"x-message-ttl": 60000.0, "x-max-length": int32(5), "x-max-length-bytes": json.Number("1e6"), "x-overflow": "reject-publish-dlx",
		"x-delivery-limit": uint8(3), "x-dead-letter-exchange": "dlx", "x-dead-letter-routing-key": "k", "x-queue-type": "quorum",
		"x-delayed-retry-type": "all", "x-delayed-retry-min": 1000, "x-delayed-retry-max": 9000, "x-consumer-timeout": int64(5000),
	})
	require.NoError(t, err)
	assert.Equal(t, &QueueConfig{
		MaxLength: 5, MaxBytes: 1e6, Overflow: RejectPublishDLX, TTL: time.Minute, MaxAttempts: 4,
		Backoff: Linear(time.Second, 9*time.Second), AckTimeout: 5 * time.Second, DeadLetter: Route{"dlx", "k"},
	}, cfg)

	cfg, err = ConfigFromArguments(nil)
	require.NoError(t, err)
	assert.Zero(t, *cfg)

	for _, c := range []struct {
		name  string
		value any
		blame string
	}{
		{"x-max-priority", 5, ""}, {"x-queue-type", "stream", ""}, {"x-max-length", 0, ""}, {"x-max-length-bytes", 1.5, ""},
		{"x-message-ttl", time.Second, ""}, {"x-message-ttl", nil, ""}, {"x-overflow", 1, ""}, {"x-delivery-limit", -2, ""},
		{"x-dead-letter-exchange", "", ""}, {"x-delayed-retry-type", "returned", ""}, {"x-consumer-timeout", 0, ""},
		{"x-delayed-retry-type", "all", "x-delayed-retry-min"}, {"x-delayed-retry-min", 5, "x-delayed-retry-type"},
	} {
		_, err := ConfigFromArguments(fields{c.name: c.value})
		require.ErrorIs(t, err, ErrInvalid, c)
		require.ErrorContains(t, err, strconv.Quote(cmp.Or(c.blame, c.name)))
	}
}

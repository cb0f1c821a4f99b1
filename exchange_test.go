package dueq

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// routedTo publishes a message and returns the queues that took it.
func (f *fixture) routedTo(exchange, key string) (queues []string) {
	f.t.Helper()
	receipts, err := f.Publish(bg, exchange, Message{RoutingKey: key})
	if err != nil {
		require.ErrorIs(f.t, err, ErrUnroutable)
	}
	for _, r := range receipts {
		queues = append(queues, r.Queue)
	}
	return queues
}

func (f *fixture) bind(exchange string, kind ExchangeKind, queue, key string) {
	f.t.Helper()
	f.q(queue)
	require.NoError(f.t, f.DeclareExchange(bg, exchange, kind))
	require.NoError(f.t, f.Bind(bg, Binding{exchange, queue, key}))
}

func TestExchangeKinds(t *testing.T) {
	acrossRestarts(t, func(t *testing.T, f *fixture, restart func()) {
		f.bind("direct", Direct, "a", "#")
		f.bind("direct", Direct, "b", "x.y")
		f.bind("fanout", Fanout, "a", "ignored")
		f.bind("fanout", Fanout, "b", "")
		f.bind("tags", Tags, "a", " * ")
		f.bind("tags", Tags, "b", "paid ||refunded|| *")
		f.bind("tags", Tags, "b", "paid")
		restart()
		for route, want := range map[Route][]string{
			{"direct", "#"}: {"a"}, {"direct", "x.y"}: {"b"}, {"direct", "x"}: nil,
			{"fanout", "any"}: {"a", "b"},
			{"tags", "paid"}:  {"a", "b"}, {"tags", "*"}: {"a", "b"}, {"tags", "Paid"}: {"a"}, {"tags", ""}: {"a"},
			{"", "b"}: {"b"}, {"", "c"}: nil,
		} {
			assert.Equal(t, want, f.routedTo(route.Exchange, route.RoutingKey), route)
		}

		require.NoError(t, f.Unbind(bg, Binding{"tags", "b", "paid ||refunded|| *"}))
		require.NoError(t, f.DeleteExchange(bg, "fanout"))
		restart()
		assert.Equal(t, []string{"a", "b"}, f.routedTo("tags", "paid"))
		assert.Equal(t, []string{"a"}, f.routedTo("tags", "refunded"))
		_, err := f.Publish(bg, "fanout", Message{})
		require.ErrorIs(t, err, ErrNotFound)
		assert.Equal(t, Exchange{"direct", Direct, []Binding{{"direct", "a", "#"}, {"direct", "b", "x.y"}}}, f.Exchanges()[0])
	})
}

func TestBadExchangesAndBindings(t *testing.T) {
	f := newFixture(t)
	f.bind("x", Tags, "q", "a")
	require.ErrorIs(t, f.DeclareExchange(bg, "x", Topic), ErrInvalid)
	require.ErrorIs(t, f.DeclareExchange(bg, "", Topic), ErrInvalid)
	require.ErrorIs(t, f.DeclareExchange(bg, "y", 9), ErrInvalid)
	require.ErrorIs(t, f.DeclareExchange(bg, Discard.Exchange, Topic), ErrInvalid)
	require.ErrorIs(t, f.Bind(bg, Binding{"x", "q", " || "}), ErrInvalid)
	require.ErrorIs(t, f.Bind(bg, Binding{"x", "missing", "a"}), ErrNotFound)
	require.ErrorIs(t, f.Bind(bg, Binding{"missing", "q", "a"}), ErrNotFound)
	require.ErrorIs(t, f.Unbind(bg, Binding{"x", "q", "b"}), ErrNotFound)
	require.ErrorIs(t, f.DeleteExchange(bg, "missing"), ErrNotFound)
}

func TestPublishIsAllOrNothing(t *testing.T) {
	f := newFixture(t)
	f.q("a", QueueConfig{MaxLength: 1}).send("old")
	f.q("b", QueueConfig{MaxLength: 1, Overflow: RejectPublishDLX}).send("old")
	f.bind("x", Fanout, "a", "")
	f.bind("x", Fanout, "b", "")
	_, err := f.Publish(bg, "x", Message{Body: []byte("new")})
	require.ErrorIs(t, err, ErrQueueFull)
	assert.Equal(t, []string{"old"}, f.q("a").listed(nil))
	assert.Empty(t, f.q("a").letters().listed(nil))
	assert.Equal(t, "x", f.q("b").letters().expect("new").Exchange)
}

// A matcher that backtracks would not finish this.
func TestManyWildcardsDoNotBacktrack(t *testing.T) {
	f := newFixture(t)
	f.bind("x", Topic, "q", strings.Repeat("#.a.", 200)+"end")
	assert.Empty(t, f.routedTo("x", strings.Repeat("a.", 1000)+"b"))
	assert.Equal(t, []string{"q"}, f.routedTo("x", strings.Repeat("a.", 1000)+"end"))
}

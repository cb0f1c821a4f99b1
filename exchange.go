package dueq

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/dueq/dueq/internal/routing"
)

// An ExchangeKind says how an exchange matches a message's RoutingKey with a binding's Key.
type ExchangeKind int

const (
	// Direct matches a key that is equal.
	Direct ExchangeKind = iota
	// Fanout matches every message.
	Fanout
	// Topic matches a pattern of words joined by dots, in which the word "*"
	// stands for one word and "#" for any number.
	Topic
	// Tags matches a RocketMQ tag expression, with the RoutingKey as the tag: "*"
	// or nothing for every message, or tags joined by "||". A queue bound so is a consumer group.
	Tags
)

// String returns the kind's name in lower case.
func (k ExchangeKind) String() string {
	return nameOf([]string{"direct", "fanout", "topic", "tags"}, int(k))
}

func (k ExchangeKind) valid() bool { return k >= Direct && k <= Tags }

// A Binding sends an exchange's messages that match Key to a queue.
type Binding struct{ Exchange, Queue, Key string }

// An Exchange describes an exchange and its bindings.
type Exchange struct {
	Name     string
	Kind     ExchangeKind
	Bindings []Binding
}

type exchange struct {
	kind     ExchangeKind
	bindings map[Binding]bool
	table    routing.Table
}

func newExchange(kind ExchangeKind) *exchange {
	return &exchange{kind: kind, bindings: map[Binding]bool{}}
}

// patterns puts every kind of binding in the terms of a topic pattern.
func (x *exchange) patterns(key string) (patterns [][]routing.Word) {
	literals, all := []string{key}, x.kind == Fanout
	switch x.kind {
	case Topic:
		return [][]routing.Word{routing.Topic(key)}
	case Tags:
		literals, all = parseTags(key)
	}
	if all {
		return [][]routing.Word{{routing.Many}}
	}
	for _, text := range literals {
		patterns = append(patterns, []routing.Word{routing.Literal(text)})
	}
	return patterns
}

func (x *exchange) bind(b Binding) {
	x.bindings[b] = true
	for _, p := range x.patterns(b.Key) {
		x.table.Add(p, b.Queue)
	}
}

func (x *exchange) unbind(b Binding) {
	delete(x.bindings, b)
	for _, p := range x.patterns(b.Key) {
		x.table.Remove(p, b.Queue)
	}
}

// unbindAll removes a queue's bindings, and returns them.
func (st *state) unbindAll(queue string) (removed []Binding) {
	for _, x := range st.exchanges {
		for b := range x.bindings {
			if b.Queue == queue {
				x.unbind(b)
				removed = append(removed, b)
			}
		}
	}
	return removed
}

func (st *state) exchange(name string) (*exchange, error) {
	if x := st.exchanges[name]; x != nil {
		return x, nil
	}
	return nil, errorf(ErrNotFound, "there is no exchange %.100q", name)
}

// route returns the queues that a route leads to, by name.
func (st *state) route(r Route) ([]*Queue, error) {
	names := []string{r.RoutingKey}
	if r.Exchange != "" {
		x, err := st.exchange(r.Exchange)
		if err != nil {
			return nil, err
		}
		if x.kind == Topic {
			names = routing.Split(r.RoutingKey)
		}
		names = x.table.Match(names)
	}
	queues := make([]*Queue, 0, len(names))
	for _, name := range names {
		if q := st.queues[name]; q != nil {
			queues = append(queues, q)
		}
	}
	return queues, nil
}

// DeclareExchange creates an exchange, unless it exists. Its kind cannot change.
func (s *Store) DeclareExchange(ctx context.Context, name string, kind ExchangeKind) error {
	if err := checkName("the exchange's name", name); err != nil {
		return err
	}
	return s.update(ctx, func(tx *txn) error {
		switch x := tx.exchanges[name]; {
		case name == discardExchange:
			return errorf(ErrInvalid, "the name %q is reserved for Discard", name)
		case !kind.valid():
			return errorf(ErrInvalid, "ExchangeKind %d is not a known kind", kind)
		case x == nil:
			tx.catalog(recordExchange, catalogItem{Binding: Binding{Exchange: name}, exchangeKind: kind})
		case x.kind != kind:
			return errorf(ErrInvalid, "exchange %q is %v, not %v; delete it first", name, x.kind, kind)
		}
		return nil
	})
}

// DeleteExchange deletes an exchange and its bindings. Dead letters that were
// routed through it go to their own queue's dead queue from then on.
func (s *Store) DeleteExchange(ctx context.Context, name string) error {
	return s.update(ctx, func(tx *txn) error {
		_, err := tx.exchange(name)
		if err == nil {
			tx.catalog(recordDeleteExchange, catalogItem{Binding: Binding{Exchange: name}})
		}
		return err
	})
}

// Bind adds a binding, unless it exists. Its exchange and queue must.
func (s *Store) Bind(ctx context.Context, b Binding) error {
	if err := checkLength("the binding's Key", b.Key, maxRoutingKeyLength); err != nil {
		return err
	}
	return s.update(ctx, func(tx *txn) error {
		x, exchangeErr := tx.exchange(b.Exchange)
		_, queueErr := tx.queue(b.Queue)
		switch {
		case exchangeErr != nil || queueErr != nil:
			return cmp.Or(exchangeErr, queueErr)
		case len(x.patterns(b.Key)) == 0:
			return errorf(ErrInvalid, "the tag expression %q names no tag", b.Key)
		case !x.bindings[b]:
			tx.catalog(recordBind, catalogItem{Binding: b})
		}
		return nil
	})
}

// Unbind removes a binding, or returns [ErrNotFound].
func (s *Store) Unbind(ctx context.Context, b Binding) error {
	return s.update(ctx, func(tx *txn) error {
		if x := tx.exchanges[b.Exchange]; x == nil || !x.bindings[b] {
			return errorf(ErrNotFound, "exchange %.100q has no binding of %.100q to queue %.100q", b.Exchange, b.Key, b.Queue)
		}
		tx.catalog(recordUnbind, catalogItem{Binding: b})
		return nil
	})
}

// Exchanges returns every exchange, by name, with its bindings by queue and key.
func (s *Store) Exchanges() []Exchange {
	var all []Exchange
	s.mu.Lock()
	for name, x := range s.exchanges {
		all = append(all, Exchange{name, x.kind, slices.Collect(maps.Keys(x.bindings))})
	}
	s.mu.Unlock()
	slices.SortFunc(all, func(a, b Exchange) int { return strings.Compare(a.Name, b.Name) })
	for _, x := range all {
		slices.SortFunc(x.Bindings, func(a, b Binding) int {
			return cmp.Or(strings.Compare(a.Queue, b.Queue), strings.Compare(a.Key, b.Key))
		})
	}
	return all
}

// Publish enqueues a copy of m in every queue that the exchange routes its
// RoutingKey to, or in none: one queue's refusal is the answer for all. With no
// exchange, the key names a queue. The receipts are in order of queue name.
// If no queue matches, it returns [ErrUnroutable].
func (s *Store) Publish(ctx context.Context, exchange string, m Message) ([]Receipt, error) {
	drafts, size, err := s.opts.prepare(make([]draft, 0, 1), []Message{m})
	if err != nil {
		return nil, err
	}
	d := deposit{exchange: exchange, drafts: drafts, sender: handlerOf(ctx)}
	err = s.admit(ctx, size, func(tx *txn) (err error) {
		switch d.queues, err = tx.route(Route{exchange, m.RoutingKey}); {
		case err != nil:
			return err
		case len(d.queues) == 0:
			return errorf(ErrUnroutable, "exchange %q has no queue for the routing key %.100q", exchange, m.RoutingKey)
		case size*int64(len(d.queues)) > maxBatchSize:
			return errorf(ErrTooLarge, "%d copies of %d bytes are over the limit of %d", len(d.queues), size, maxBatchSize)
		}
		d.receipts = make([]Receipt, len(d.queues))
		return d.run(tx)
	})
	if err = cmp.Or(err, d.refused); err != nil {
		return nil, err
	}
	return d.receipts, nil
}

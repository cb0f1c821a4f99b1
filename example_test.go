package dueq_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
)

// orFatal keeps the examples short. A service would handle the error.
func orFatal(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func valueOf[T any](v T, err error) T {
	orFatal(err)
	return v
}

// scratchStore returns a store in a temporary directory, and a function that removes it.
func scratchStore(opts *dueq.Options) (*dueq.Store, func()) {
	dir := valueOf(os.MkdirTemp("", "dueq-example-"))
	store := valueOf(dueq.Open(dir, opts))
	return store, func() { orFatal(errors.Join(store.Shutdown(context.Background()), os.RemoveAll(dir))) }
}

func Example() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	orders := valueOf(store.Queue("orders", nil))

	valueOf(orders.Enqueue(ctx, dueq.Message{Body: []byte("in a while"), Delay: time.Second}))
	valueOf(orders.Enqueue(ctx, dueq.Message{Body: []byte("now")}))
	for range 2 {
		d := valueOf(orders.Receive(ctx))
		fmt.Println(string(d.Body))
		orFatal(d.Ack(ctx))
	}
	// Output:
	// now
	// in a while
}

func ExampleQueue_Consume() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	store, remove := scratchStore(nil)
	defer remove()
	hooks := valueOf(store.Queue("hooks", &dueq.QueueConfig{MaxAttempts: 5, Backoff: dueq.Steps(10 * time.Millisecond)}))
	valueOf(hooks.Enqueue(ctx, dueq.Message{}))

	orFatal(hooks.Consume(ctx, func(_ context.Context, d *dueq.Delivery) error {
		fmt.Println("attempt", d.Attempt)
		switch d.Attempt {
		case 1:
			return errors.New("502") // waits by Backoff
		case 2:
			return dueq.RetryAfter(errors.New("429"), 50*time.Millisecond)
		}
		stop()
		return nil
	}, &dueq.ConsumeOptions{Workers: 4}))
	// Output:
	// attempt 1
	// attempt 2
	// attempt 3
}

func ExampleJSON() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	store, remove := scratchStore(nil)
	defer remove()
	orders := valueOf(store.Queue("orders", nil))
	valueOf(orders.EnqueueBatch(ctx, []dueq.Message{{Body: []byte(`not JSON`)}, {Body: []byte(`{"id": 7}`)}}))

	type order struct{ ID int }
	orFatal(orders.Consume(ctx, dueq.JSON(func(_ context.Context, _ *dueq.Delivery, o order) error {
		fmt.Println("order", o.ID)
		stop()
		return nil
	}), nil))
	fmt.Println("rejected:", orders.Dead().Stats().DeadLetters.Rejected)
	// Output:
	// order 7
	// rejected: 1
}

func ExampleMessage_delayHeaders() {
	store, remove := scratchStore(nil)
	defer remove()
	q := valueOf(store.Queue("q", nil))
	for _, value := range []string{"4102444800000", "4102444800"} {
		r, err := q.Enqueue(context.Background(), dueq.Message{Headers: map[string]string{"x-opt-delivery-time": value}})
		fmt.Println(r.DeliverAt.UTC().Year(), errors.Is(err, dueq.ErrInvalid))
	}
	// Output:
	// 2100 false
	// 1 true
}

func ExampleMessage_key() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	q := valueOf(store.Queue("reminders", &dueq.QueueConfig{DedupWindow: time.Hour}))

	valueOf(q.Enqueue(ctx, dueq.Message{Key: "cart-7", Body: []byte("1 item"), Delay: time.Hour}))
	valueOf(q.Enqueue(ctx, dueq.Message{Key: "cart-7", Body: []byte("2 items"), Replace: true}))
	d := valueOf(q.Receive(ctx))
	orFatal(d.Ack(ctx))
	late := valueOf(q.Enqueue(ctx, dueq.Message{Key: "cart-7"}))
	fmt.Println(string(d.Body), late.Duplicate)
	// Output: 2 items true
}

func ExampleQueue_CancelKey() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	timeouts := valueOf(store.Queue("payment-timeouts", nil))
	valueOf(timeouts.Enqueue(ctx, dueq.Message{Key: "order-7", Delay: 30 * time.Minute}))

	orFatal(timeouts.RescheduleKey(ctx, "order-7", time.Now().Add(time.Hour))) // the customer asks for more time
	cancelled := valueOf(timeouts.CancelKey(ctx, "order-7"))                   // and pays
	fmt.Println("too late:", cancelled.InFlight)
	// Output: too late: false
}

func ExampleQueueConfig_maxLength() {
	ctx := context.Background()
	store, remove := scratchStore(&dueq.Options{OnDeadLetter: func(l dueq.DeadLetter) {
		fmt.Println(l.Key, "died as", l.Death.Reason, "and is in", l.KeptIn)
	}})
	defer remove()
	q := valueOf(store.Queue("latest", &dueq.QueueConfig{MaxLength: 2}))
	valueOf(q.EnqueueBatch(ctx, []dueq.Message{{Key: "a"}, {Key: "b"}, {Key: "c"}}))
	// Output: a died as maxlen and is in [latest.dead]
}

func ExampleConfigFromArguments() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	work := valueOf(store.Queue("work", nil))
	wait := valueOf(store.Queue("wait", valueOf(dueq.ConfigFromArguments(map[string]any{
		"x-message-ttl": 50, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work",
	}))))

	valueOf(wait.Enqueue(ctx, dueq.Message{}))
	headers := valueOf(work.Receive(ctx)).DeathHeaders()
	fmt.Println(headers["x-first-death-queue"], headers["x-first-death-reason"])
	// Output: wait expired
}

func ExampleParseDelayLevels() {
	levels := valueOf(dueq.ParseDelayLevels("1s 5s 10s 1m 1d"))
	store, remove := scratchStore(&dueq.Options{DelayLevels: levels})
	defer remove()
	q := valueOf(store.Queue("q", dueq.RocketMQRetries(levels)))

	r := valueOf(q.Enqueue(context.Background(), dueq.Message{DelayLevel: 5}))
	fmt.Println(time.Until(r.DeliverAt).Round(time.Hour), q.Config().Backoff)
	// Output: 24h0m0s Steps(10s, 1m0s, 24h0m0s)
}

func ExampleStore_Publish() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	orFatal(store.DeclareExchange(ctx, "events", dueq.Topic))
	for queue, pattern := range map[string]string{"audit": "#", "billing": "order.*.paid", "support": "ticket.#"} {
		valueOf(store.Queue(queue, nil))
		orFatal(store.Bind(ctx, dueq.Binding{Exchange: "events", Queue: queue, Key: pattern}))
	}
	for _, r := range valueOf(store.Publish(ctx, "events", dueq.Message{RoutingKey: "order.eu.paid"})) {
		fmt.Println(r.Queue)
	}
	// Output:
	// audit
	// billing
}

// Each consumer group is a queue, with its own retries and dead letters.
func ExampleStore_Bind_consumerGroups() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	orFatal(store.DeclareExchange(ctx, "orders", dueq.Tags))
	for group, tags := range map[string]string{"analytics": "*", "billing": "paid || refunded"} {
		valueOf(store.Queue(group, dueq.RocketMQRetries(nil)))
		orFatal(store.Bind(ctx, dueq.Binding{Exchange: "orders", Queue: group, Key: tags}))
	}
	for _, tag := range []string{"placed", "paid"} {
		valueOf(store.Publish(ctx, "orders", dueq.Message{RoutingKey: tag}))
	}
	for _, group := range store.Queues() {
		fmt.Println(group.Name(), group.Stats().Ready)
	}
	// Output:
	// analytics 2
	// billing 1
}

func ExampleQueue_PauseFor() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	q := valueOf(store.Queue("q", nil))
	valueOf(q.Enqueue(ctx, dueq.Message{}))

	d := valueOf(q.Receive(ctx)) // and the database turns out to be down
	orFatal(q.PauseFor(ctx, 30*time.Second))
	orFatal(d.Requeue(ctx, 0))
	_, err := q.TryReceive(ctx)
	fmt.Println(err)

	orFatal(q.Resume(ctx))
	fmt.Println("attempt", valueOf(q.Receive(ctx)).Attempt)
	// Output:
	// dueq: no message is due
	// attempt 1
}

func ExampleQueue_RedriveAll() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	mail := valueOf(store.Queue("mail", nil))
	for _, cause := range []string{"550 no such mailbox", "421 try later"} {
		valueOf(mail.Enqueue(ctx, dueq.Message{}))
		orFatal(valueOf(mail.Receive(ctx)).Reject(ctx, errors.New(cause)))
	}

	n := valueOf(mail.Dead().RedriveAll(ctx, &dueq.RedriveFilter{Match: func(m *dueq.StoredMessage) bool {
		return m.Deaths[0].Cause[0] == '4'
	}}))
	fmt.Println(n, "sent back")
	for letter, err := range mail.Dead().List(ctx, &dueq.ListOptions{Reason: dueq.Rejected}) {
		orFatal(err)
		fmt.Println("left:", letter.Deaths[0].Cause)
	}
	// Output:
	// 1 sent back
	// left: 550 no such mailbox
}

func ExampleQueue_Purge() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	q := valueOf(store.Queue("q", nil))
	receipts := valueOf(q.EnqueueBatch(ctx, []dueq.Message{{}, {}, {Delay: time.Hour}}))
	valueOf(q.Receive(ctx))

	fmt.Println(valueOf(q.Purge(ctx)), "purged; one is", valueOf(q.Get(ctx, receipts[0].ID)).State)
	orFatal(store.DeleteQueue(ctx, "q"))
	fmt.Println(len(store.Queues()), "queues")
	// Output:
	// 2 purged; one is unacked
	// 0 queues
}

func ExampleStore_Backup() {
	ctx := context.Background()
	store, remove := scratchStore(nil)
	defer remove()
	valueOf(valueOf(store.Queue("q", nil)).Enqueue(ctx, dueq.Message{Delay: time.Hour}))
	var archive bytes.Buffer
	orFatal(store.Backup(ctx, &archive))

	dir := valueOf(os.MkdirTemp("", "dueq-example-"))
	defer os.RemoveAll(dir)
	restored, repaired := filepath.Join(dir, "restored"), filepath.Join(dir, "repaired")
	orFatal(dueq.Restore(ctx, &archive, restored))
	fmt.Println(valueOf(dueq.Verify(ctx, restored)).Messages, valueOf(dueq.Repair(ctx, restored, repaired)).Messages)
	// Output: 1 1
}

// This is how a service tests a 30-minute delay at once.
func TestAServiceUnderSynctest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, remove := scratchStore(nil)
		defer remove()
		q, start := valueOf(store.Queue("q", nil)), time.Now()
		valueOf(q.Enqueue(t.Context(), dueq.Message{Delay: 30 * time.Minute}))
		valueOf(q.Receive(t.Context()))
		require.Equal(t, 30*time.Minute, time.Since(start))
	})
}

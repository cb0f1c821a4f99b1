// Webhooks delivers events to a flaky local server on a retry ladder. It honours
// Retry-After, gives up at once on a request that can never succeed, and
// redrives what ran out of attempts once the receiver is mended.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dueq/dueq"
)

// minute is scaled down, so that the whole ladder takes under four seconds.
const minute = 50 * time.Millisecond

var ladder = dueq.QueueConfig{MaxAttempts: 5, Backoff: dueq.Steps(1*minute, 3*minute, 10*minute, 60*minute)}

// post is the handler: it sends a message's body to the URL in its header.
func post(ctx context.Context, d *dueq.Delivery) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, d.Headers["url"], bytes.NewReader(d.Body))
	if err != nil {
		return d.Reject(ctx, err)
	}
	// Delivery is at least once, so the receiver needs a way to spot a repeat.
	request.Header.Set("Idempotency-Key", fmt.Sprint(d.ID))
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	say("%-9s attempt %d: %s", request.URL.Path, d.Attempt, response.Status)

	failure := errors.New(response.Status)
	switch status := response.StatusCode; {
	case status < 300:
		return nil
	case status < 500 && status != http.StatusTooManyRequests && status != http.StatusRequestTimeout:
		return d.Reject(ctx, failure)
	}
	if wait, ok := retryAfter(response.Header.Get("Retry-After")); ok {
		return dueq.RetryAfter(failure, min(wait, 24*time.Hour))
	}
	return failure
}

// retryAfter reads the header in both of its forms: seconds, or a date.
func retryAfter(value string) (time.Duration, bool) {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second, true
	}
	at, err := http.ParseTime(value)
	return time.Until(at), err == nil
}

// A receiver has one endpoint for each way of failing.
type receiver struct {
	flakyCalls, busyCalls atomic.Int32
	mended                atomic.Bool
}

func (r *receiver) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	switch path := request.URL.Path; {
	case path == "/flaky" && r.flakyCalls.Add(1) <= 2:
		w.WriteHeader(http.StatusBadGateway)
	case path == "/busy" && r.busyCalls.Add(1) == 1:
		w.Header().Set("Retry-After", "2")
		w.WriteHeader(http.StatusTooManyRequests)
	case path == "/down" && !r.mended.Load():
		w.WriteHeader(http.StatusServiceUnavailable)
	case path == "/gone":
		w.WriteHeader(http.StatusGone)
	}
}

var began = time.Now()

func say(format string, args ...any) {
	fmt.Printf("%5.2fs  %s\n", time.Since(began).Seconds(), fmt.Sprintf(format, args...))
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	dir, err := os.MkdirTemp("", "dueq-webhooks-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	store, err := dueq.Open(dir, &dueq.Options{OnDeadLetter: func(l dueq.DeadLetter) {
		say("message %d is a dead letter: %s (%s)", l.ID, l.Death.Reason, l.Death.Cause)
	}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Shutdown(ctx)) }()
	q, err := store.Queue("webhooks", &ladder)
	if err != nil {
		return err
	}

	var r receiver
	server := httptest.NewServer(&r)
	defer server.Close()
	for _, path := range []string{"/fine", "/flaky", "/busy", "/down", "/gone"} {
		m := dueq.Message{Body: []byte(`{"event": "order.paid"}`), Headers: map[string]string{"url": server.URL + path}}
		if _, err := q.Enqueue(ctx, m); err != nil {
			return err
		}
	}
	if err := deliverAll(ctx, q); err != nil {
		return err
	}

	r.mended.Store(true)
	n, err := q.Dead().RedriveAll(ctx, &dueq.RedriveFilter{Reason: dueq.DeliveryLimit})
	if err != nil {
		return err
	}
	say("/down is mended; redrove %d that had run out of attempts", n)
	err = deliverAll(ctx, q)
	say("%d delivered, %d left as a dead letter", q.Stats().Acked, q.Dead().Stats().Total)
	return err
}

// deliverAll consumes until the queue is empty. A service would call Consume once, for as long as it runs.
func deliverAll(ctx context.Context, q *dueq.Queue) error {
	ctx, stop := context.WithCancel(ctx)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer stop()
	watching.Go(func() {
		for ctx.Err() == nil && q.Stats().Total > 0 {
			time.Sleep(minute)
		}
		stop()
	})
	return q.Consume(ctx, post, &dueq.ConsumeOptions{Workers: 8})
}

package admin

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

// enqueue stores the JSON lines of the request's body, all or none, and creates the queue if need be.
func enqueue(r *request) (any, error) {
	lines, err := io.ReadAll(http.MaxBytesReader(r.w, r.Body, api.LongestLine))
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge {
		return nil, fmt.Errorf("%w: a request can have %d bytes", dueq.ErrTooLarge, api.LongestLine)
	} else if err != nil {
		return nil, err
	}
	var ms []dueq.StoredMessage
	for line := range bytes.Lines(lines) {
		if line = bytes.TrimSpace(line); len(line) > 0 {
			m, err := api.DecodeMessage(line)
			if err != nil {
				return nil, err
			}
			ms = append(ms, m)
		}
	}
	name, dead := strings.CutSuffix(r.params.Get("queue"), api.DeadSuffix)
	q, err := r.store.Queue(name, nil)
	if err != nil {
		return nil, err
	}
	if dead {
		q = q.Dead()
	}
	stored, err := q.Import(r.Context(), ms)
	receipts := make([]api.Receipt, len(stored))
	for i, receipt := range stored {
		receipts[i] = api.Receipt(receipt)
	}
	return receipts, err
}

func cancel(r *request) (any, error) {
	cancelled, err := onMessage(r, (*dueq.Queue).Cancel, (*dueq.Queue).CancelKey)
	return api.Done{Messages: 1, InFlight: cancelled.InFlight}, err
}

func reschedule(r *request) (any, error) {
	at, err := api.ParseTime(r.params.Get("at"), time.Now())
	if err != nil {
		return nil, err
	}
	done := api.Done{Messages: 1}
	return onMessage(r,
		func(q *dueq.Queue, ctx context.Context, id dueq.ID) (api.Done, error) {
			return done, q.Reschedule(ctx, id, at)
		},
		func(q *dueq.Queue, ctx context.Context, key string) (api.Done, error) {
			return done, q.RescheduleKey(ctx, key, at)
		})
}

func redrive(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	if r.params.Get("all") != "true" {
		id, err := r.id()
		if err != nil {
			return nil, err
		}
		return api.Done{Messages: 1}, q.Redrive(r.Context(), id)
	}
	filter := dueq.RedriveFilter{Reason: r.listOptions().Reason}
	if r.params.Get("cause") != "" {
		filter.Match = r.hasCause
	}
	n, err := q.RedriveAll(r.Context(), &filter)
	if err != nil {
		return nil, fmt.Errorf("redrove %d, but: %w", n, err)
	}
	return api.Done{Messages: n}, nil
}

func purge(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	n, err := q.Purge(r.Context())
	return api.Done{Messages: n}, err
}

func pause(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	if !r.params.Has("for") {
		return api.Done{}, q.Pause(r.Context())
	}
	d, err := api.ParseDuration(r.params.Get("for"))
	if err != nil {
		return nil, err
	}
	return api.Done{}, q.PauseFor(r.Context(), d)
}

func resume(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	return api.Done{}, q.Resume(r.Context())
}

const (
	longestWait = 20 // seconds; well within a proxy's patience
	// longestHold is when a client that has not settled is taken to be gone. That costs the message no attempt.
	longestHold = 5 * time.Minute
)

// holdings are the deliveries that clients have received and not yet settled.
type holdings struct {
	mu      sync.Mutex
	byToken map[string]holding
}

type holding struct {
	delivery *dueq.Delivery
	timer    *time.Timer
}

func (h *holdings) add(d *dueq.Delivery) (token string) {
	token = rand.Text()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.byToken == nil {
		h.byToken = map[string]holding{}
	}
	h.byToken[token] = holding{d, time.AfterFunc(longestHold, func() {
		_ = h.settle(token, giveBack) // it is stale or closed, and so back already
	})}
	return token
}

func giveBack(d *dueq.Delivery, ctx context.Context) error { return d.Requeue(ctx, 0) }

func (h *holdings) settle(token string, how func(*dueq.Delivery, context.Context) error) error {
	h.mu.Lock()
	held, ok := h.byToken[token]
	delete(h.byToken, token)
	h.mu.Unlock()
	if !ok {
		return fmt.Errorf("%w: it was settled, or held for over %v", dueq.ErrStale, longestHold)
	}
	held.timer.Stop()
	return how(held.delivery, context.Background())
}

func receive(r *request) (any, error) {
	q, queueErr := r.queue()
	wait, waitErr := r.number("wait_seconds", 0, longestWait)
	if err := cmp.Or(queueErr, waitErr); err != nil {
		return nil, err
	}
	d, err := q.TryReceive(r.Context())
	if errors.Is(err, dueq.ErrEmpty) && wait > 0 {
		ctx, stop := context.WithTimeout(r.Context(), time.Duration(wait)*time.Second)
		defer stop()
		if d, err = q.Receive(ctx); errors.Is(err, context.DeadlineExceeded) {
			err = dueq.ErrEmpty
		}
	}
	if err != nil {
		return nil, err
	}
	m := api.MessageOf(&dueq.StoredMessage{Delivery: *d, Size: len(d.Body)})
	return api.Received{Message: m, Token: r.held.add(d)}, nil
}

func ack(r *request) (any, error) {
	return api.Done{Messages: 1}, r.held.settle(r.params.Get("delivery"), (*dueq.Delivery).Ack)
}

func requeue(r *request) (any, error) {
	return api.Done{Messages: 1}, r.held.settle(r.params.Get("delivery"), giveBack)
}

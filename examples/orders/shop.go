package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/dueq/dueq"
)

// paymentTimeout stands in for the 30 minutes of a real shop.
const paymentTimeout = 6 * time.Second

type order struct {
	ID    int    `json:"id"`
	Email string `json:"email"`
}

func (o order) key() string { return fmt.Sprint("order-", o.ID) }

// A shop cancels orders that are not paid in time, and mails a receipt for those that are.
type shop struct {
	timeouts, receipts *dueq.Queue
	say                func(format string, args ...any)
}

func newShop(store *dueq.Store, say func(string, ...any)) (*shop, error) {
	timeouts, err := store.Queue("payment-timeouts", nil)
	if err != nil {
		return nil, err
	}
	receipts, err := store.Queue("receipts", &dueq.QueueConfig{
		MaxAttempts: 3,
		Backoff:     dueq.Steps(time.Second, 4*time.Second),
	})
	return &shop{timeouts, receipts, say}, err
}

// enqueue uses the order's key, so doing it twice is harmless and it can be cancelled.
func enqueue(ctx context.Context, q *dueq.Queue, o order, delay time.Duration) error {
	body, err := json.Marshal(o)
	if err == nil {
		_, err = q.Enqueue(ctx, dueq.Message{Body: body, Key: o.key(), Delay: delay})
	}
	return err
}

func (s *shop) place(ctx context.Context, o order) error {
	if err := enqueue(ctx, s.timeouts, o, paymentTimeout); err != nil {
		return err
	}
	s.say("order %d placed; it has %v to be paid", o.ID, paymentTimeout)
	return nil
}

func (s *shop) pay(ctx context.Context, o order) error {
	// This comes first: a crash between the two steps must not lose the receipt.
	if err := enqueue(ctx, s.receipts, o, 0); err != nil {
		return err
	}
	if _, err := s.timeouts.CancelKey(ctx, o.key()); err != nil && !errors.Is(err, dueq.ErrNotFound) {
		return err
	}
	s.say("order %d paid; its timeout is cancelled", o.ID)
	return nil
}

// cancelUnpaid would, in a real shop, first check in the database that the order is still unpaid.
func (s *shop) cancelUnpaid(_ context.Context, d *dueq.Delivery, o order) error {
	s.say("order %d cancelled: unpaid %v after it was placed", o.ID, time.Since(d.EnqueuedAt).Round(time.Millisecond))
	return nil
}

func (s *shop) mailReceipt(_ context.Context, d *dueq.Delivery, o order) error {
	if err := sendMail(o.Email, d.Attempt); err != nil {
		s.say("order %d receipt, attempt %d: %v", o.ID, d.Attempt, err)
		return err // dueq tries again, and keeps a dead letter after the last attempt
	}
	s.say("order %d receipt, attempt %d: sent", o.ID, d.Attempt)
	return nil
}

// sendMail is a mail server that is slow to warm up for one address, and does not know another.
func sendMail(to string, attempt int) error {
	switch {
	case to == "flaky@example.com" && attempt < 3:
		return errors.New("421 service not available")
	case to == "typo@example.invalid":
		return errors.New("550 no such mailbox")
	}
	return nil
}

// work runs both consumers until ctx ends.
func (s *shop) work(ctx context.Context) error {
	done := make(chan error)
	go func() { done <- s.timeouts.Consume(ctx, dueq.JSON(s.cancelUnpaid), nil) }()
	err := s.receipts.Consume(ctx, dueq.JSON(s.mailReceipt), &dueq.ConsumeOptions{Workers: 4})
	return errors.Join(err, <-done)
}

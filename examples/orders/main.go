// Orders is a small shop that is killed half-way and loses nothing. The part
// worth copying is shop.go; this file plays the customers and the killer.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"os"
	"os/exec"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/admin"
)

var (
	dashboard = flag.Bool("dashboard", false, "keep the shop running at the end, with the dashboard on")
	childDir  = flag.String("child-dir", "", "used by the example itself: be the first process, on this store")
	began     = flag.Int64("began", time.Now().UnixMilli(), "used by the example itself: when it began")
)

// The first three orders are paid before the crash, the fourth after it, and the rest never.
var orders = []order{
	{1, "prompt@example.com"}, {2, "flaky@example.com"}, {3, "typo@example.invalid"},
	{4, "late@example.com"}, {5, "gone@example.com"}, {6, "away@example.com"},
}

const (
	pace     = 400 * time.Millisecond
	lifespan = 4500 * time.Millisecond // of the first process
)

var quiet atomic.Bool

func say(format string, args ...any) {
	if quiet.Load() {
		return
	}
	elapsed := time.Since(time.UnixMilli(*began)).Seconds()
	fmt.Printf("%5.1fs  pid %-7d %s\n", elapsed, os.Getpid(), fmt.Sprintf(format, args...))
}

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if *childDir != "" {
		err = runShop(ctx, *childDir, beforeTheCrash)
	} else {
		err = runStory(ctx)
	}
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func runStory(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "dueq-orders-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	self, err := os.Executable()
	if err != nil {
		return err
	}
	deadline, cancel := context.WithTimeout(ctx, lifespan)
	defer cancel()
	child := exec.CommandContext(deadline, self, "-child-dir", dir, "-began", fmt.Sprint(*began)) // killed when that ends
	child.Stdout, child.Stderr = os.Stdout, os.Stderr
	if err := child.Run(); deadline.Err() == nil {
		return fmt.Errorf("the shop ended before it could be killed: %w", err)
	}
	fmt.Printf("\n        kill -9 %d: no Close, no flush, no warning\n\n", child.Process.Pid)
	return runShop(ctx, dir, afterTheCrash)
}

// runShop opens the store and plays one part of the story while the shop works.
func runShop(ctx context.Context, dir string, play func(context.Context, *dueq.Store, *shop) error) (err error) {
	store, err := dueq.Open(dir, nil)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	s, err := newShop(store, say)
	if err != nil {
		return err
	}
	say("shop open; waiting: %d payment timeouts, %d receipts", s.timeouts.Stats().Total, s.receipts.Stats().Total)

	working, stop := context.WithCancel(ctx)
	worked := make(chan error)
	go func() { worked <- s.work(working) }()
	err = play(ctx, store, s)
	stop()
	return errors.Join(err, <-worked)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func forEach(ctx context.Context, orders []order, do func(context.Context, order) error) error {
	for _, o := range orders {
		if err := errors.Join(do(ctx, o), sleep(ctx, pace)); err != nil {
			return err
		}
	}
	return nil
}

func beforeTheCrash(ctx context.Context, _ *dueq.Store, s *shop) error {
	if err := errors.Join(forEach(ctx, orders, s.place), forEach(ctx, orders[:3], s.pay)); err != nil {
		return err
	}
	return sleep(ctx, time.Minute)
}

func afterTheCrash(ctx context.Context, store *dueq.Store, s *shop) error {
	if err := s.pay(ctx, orders[3]); err != nil {
		return err
	}
	for s.timeouts.Stats().Total+s.receipts.Stats().Total > 0 {
		if err := sleep(ctx, pace); err != nil {
			return err
		}
	}
	for letter, err := range s.receipts.Dead().List(ctx, nil) {
		if err != nil {
			return err
		}
		deaths, err := json.MarshalIndent(letter.Deaths, "", "  ")
		if err != nil {
			return err
		}
		fmt.Printf("\nDead letter %d in %s: %s\nx-death: %s\n", letter.ID, letter.Queue, letter.Body, deaths)
	}
	timeouts, receipts := s.timeouts.Stats(), s.receipts.Stats()
	fmt.Printf("\n%d orders placed = %d paid + %d cancelled.\n", timeouts.Enqueued, timeouts.Cancelled, timeouts.Acked)
	fmt.Printf("%d receipts due = %d sent + %d kept as a dead letter.\n", receipts.Enqueued, receipts.Acked, receipts.Died.Total())
	if timeouts.Cancelled+timeouts.Acked != int64(len(orders)) || receipts.Acked+receipts.Died.Total() != timeouts.Cancelled {
		return errors.New("the books do not balance")
	}
	fmt.Println("Nothing was lost.")
	if *dashboard {
		return keepTrading(ctx, store, s)
	}
	return nil
}

// keepTrading plays customers until it is interrupted, so that the dashboard has something to show.
func keepTrading(ctx context.Context, store *dueq.Store, s *shop) error {
	server, err := admin.Listen(ctx, store, 0, admin.Anyone)
	if err != nil {
		return err
	}
	defer server.Close()
	fmt.Printf("\nThe dashboard is at %s\nThe dueq command takes that as --url. Press Ctrl-C to stop.\n", server.URL)
	quiet.Store(true)
	for id := len(orders) + 1; ; id++ {
		o := order{id, orders[rand.N(2)].Email}
		if rand.N(40) == 0 {
			o.Email = orders[2].Email
		}
		if err := errors.Join(s.place(ctx, o), sleep(ctx, rand.N(pace/2))); err != nil {
			return err
		}
		if rand.N(3) > 0 {
			if err := s.pay(ctx, o); err != nil {
				return err
			}
		}
	}
}

// Orders runs payment timeouts on two replicas of a shop, which share a
// three-node JetStream cluster that the example starts by itself. Half-way, one
// replica and one node are stopped, and every unpaid order is still cancelled.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/dueqnats"
	"github.com/dueq/dueq/dueqnats/internal/localcluster"
)

const (
	orders         = 8
	paymentTimeout = 3 * time.Second
)

// A shop knows nothing of clusters: the same code runs on an embedded queue.
type shop struct {
	name      string
	timeouts  dueq.DelayQueue
	cancelled chan<- string
}

func (s *shop) place(ctx context.Context, order string) error {
	say("%s: %s placed", s.name, order)
	_, err := s.timeouts.Enqueue(ctx, dueq.Message{Key: order, Delay: paymentTimeout})
	return err
}

func (s *shop) pay(ctx context.Context, order string) error {
	say("%s: %s paid", s.name, order)
	_, err := s.timeouts.CancelKey(ctx, order)
	return err
}

func (s *shop) cancelUnpaid(_ context.Context, d *dueq.Delivery) error {
	say("%s: %s cancelled, %v after it was due", s.name, d.Key, time.Since(d.DeliverAt).Round(time.Millisecond))
	s.cancelled <- d.Key
	return nil
}

// openShop starts one replica.
func openShop(ctx context.Context, cluster *localcluster.Cluster, name string, cancelled chan<- string) (*shop, func() error, error) {
	conn, err := cluster.Connect()
	if err != nil {
		return nil, nil, err
	}
	store, err := dueqnats.Open(conn, nil) // embedded, this would be dueq.Open(dir, nil)
	if err != nil {
		return nil, nil, err
	}
	timeouts, err := store.Queue("payment-timeouts", nil)
	if err != nil {
		return nil, nil, err
	}
	s := &shop{name, timeouts, cancelled}
	go func() {
		if err := timeouts.Consume(ctx, s.cancelUnpaid, nil); !errors.Is(err, dueq.ErrClosed) {
			log.Print(err)
		}
	}()
	return s, func() error {
		defer conn.Close()
		return store.Shutdown(ctx)
	}, nil
}

var began = time.Now()

func say(format string, args ...any) {
	fmt.Printf("%5.1fs  %s\n", time.Since(began).Seconds(), fmt.Sprintf(format, args...))
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "dueq-cluster-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	cluster, err := localcluster.Start(dir)
	if err != nil {
		return err
	}
	defer cluster.StopAll()
	say("three nodes are up")

	cancelled := make(chan string, 10*orders)
	east, stopEast, eastErr := openShop(ctx, cluster, "east", cancelled)
	west, stopWest, westErr := openShop(ctx, cluster, "west", cancelled)
	if err := errors.Join(eastErr, westErr); err != nil {
		return err
	}
	unpaid := map[string]bool{}
	for i := range orders {
		order, replicas := fmt.Sprint("order-", i+1), []*shop{east, west}
		if err = replicas[i%2].place(ctx, order); err == nil && i%3 == 0 {
			err = replicas[(i+1)%2].pay(ctx, order) // any replica can cancel what another enqueued
		} else {
			unpaid[order] = true
		}
		if err != nil {
			return err
		}
		time.Sleep(paymentTimeout / orders)
	}

	for total := len(unpaid); len(unpaid) > 0; {
		delete(unpaid, <-cancelled)
		if len(unpaid) == total/2 && east != nil {
			say("stopping the replica east, and one of the nodes")
			east, err = nil, stopEast()
			cluster.Stop(0)
		}
	}
	say("every unpaid order was cancelled")
	return errors.Join(err, stopWest())
}

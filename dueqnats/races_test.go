package dueqnats_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/dueqnats"
)

// These need no fault: a healthy cluster has the races.

func TestClusterRaces(t *testing.T) {
	c := join(t, startCluster(t), func(o *dueqnats.Options) { o.Lease = time.Minute })
	for name, test := range map[string]func(*testing.T, client, *dueq.RemoteQueue){
		"a delivery ahead of the stream's leader": deliveryAheadOfTheLeader,
		"a delivery behind the stream's leader":   deliveryBehindTheLeader,
		"a replacement at the due time":           replacementAtTheDueTime,
		"a timer ahead of its message":            timerAheadOfItsMessage,
		"a batch whose answer is lost":            batchWhoseAnswerIsLost,
	} {
		t.Run(name, func(t *testing.T) { test(t, c, c.queue(t, name, nil)) })
	}
}

// separateLeaders has deliveries come from a server that learns of each change after the stream's leader.
func separateLeaders(t *testing.T, c client, q *dueq.RemoteQueue) {
	js, err := jetstream.New(c.conn)
	require.NoError(t, err)
	stream := c.streamOf(t, q.Name())
	require.Eventually(t, func() bool {
		consumer, err := js.Consumer(bg, stream.Config.Name, "workers")
		if err != nil || consumer.CachedInfo().Cluster.Leader == "" {
			return false
		}
		apart := consumer.CachedInfo().Cluster.Leader != stream.Cluster.Leader
		if !apart {
			_, _ = c.conn.Request("$JS.API.CONSUMER.LEADER.STEPDOWN."+stream.Config.Name+".workers", nil, time.Second)
		}
		return apart
	}, patience, short)
}

func deliveryAheadOfTheLeader(t *testing.T, c client, q *dueq.RemoteQueue) {
	separateLeaders(t, c, q)
	const n = 16
	require.NoError(t, errorOf(q.EnqueueBatch(bg, make([]dueq.Message, n))))
	ctx, cancel := context.WithTimeout(bg, 4*time.Second)
	defer cancel()
	var running sync.WaitGroup
	for range 2 * n {
		running.Go(func() {
			for d, err := q.Receive(ctx); err == nil; d, err = q.Receive(ctx) {
				assert.NoError(t, d.Requeue(bg, 0))
			}
		})
	}
	delayed := 0
	for ; ctx.Err() == nil; <-time.After(short) { // which keeps the leader busy
		delayed += 200
		require.NoError(t, errorOf(q.EnqueueBatch(bg, slices.Repeat([]dueq.Message{{Delay: time.Hour}}, 200))))
	}
	running.Wait()
	subject{q, t}.settlesAt(delayed, n, 0)
}

func deliveryBehindTheLeader(t *testing.T, c client, q *dueq.RemoteQueue) {
	separateLeaders(t, c, q)
	ctx, cancel := context.WithTimeout(bg, 4*time.Second)
	defer cancel()
	var loading sync.WaitGroup
	defer loading.Wait()
	loading.Go(func() { // so that followers fall behind
		for ctx.Err() == nil {
			assert.NoError(t, errorOf(q.EnqueueBatch(bg, slices.Repeat([]dueq.Message{{Delay: time.Hour}}, 200))))
		}
	})
	for i := 0; ctx.Err() == nil; i++ {
		key := fmt.Sprint(i)
		subject{q, t}.send("old", dueq.Message{Key: key})
		switch i % 3 {
		case 0:
			require.NoError(t, errorOf(q.CancelKey(bg, key)))
		case 1:
			require.NoError(t, q.RescheduleKey(bg, key, time.Now().Add(time.Hour)))
		default:
			subject{q, t}.send("new", dueq.Message{Key: key, Replace: true, Delay: time.Hour})
		}
		require.ErrorIs(t, errorOf(q.TryReceive(bg)), dueq.ErrEmpty, "round %d", i)
	}
	require.Eventually(t, func() bool { return q.Stats().Unacked == 0 }, patience, 10*time.Millisecond)
}

func replacementAtTheDueTime(t *testing.T, _ client, q *dueq.RemoteQueue) {
	const n = 100
	s, due := subject{q, t}, time.Now().Add(2*time.Second)
	for range 2 { // so that releasing them takes the server a while
		require.NoError(t, errorOf(q.EnqueueBatch(bg, slices.Repeat([]dueq.Message{{DeliverAt: due}}, 1000))))
	}
	var sending sync.WaitGroup
	for i := range n {
		sending.Go(func() {
			s.send("old", dueq.Message{Key: fmt.Sprint(i), DeliverAt: due})
			<-time.After(time.Until(due) + time.Duration(i-10)*time.Millisecond)
			s.send("new", dueq.Message{Key: fmt.Sprint(i), Replace: true})
		})
	}
	sending.Wait()
	defer s.consume(64, func(_ context.Context, d *dueq.Delivery) error {
		if string(d.Body) == "new" {
			return dueq.RetryAfter(errBoom, time.Hour)
		}
		return nil
	})()
	s.settlesAt(n, 0, 0)
	assert.Equal(t, slices.Repeat([]string{"new"}, n), s.listed(nil))
}

func timerAheadOfItsMessage(t *testing.T, _ client, q *dueq.RemoteQueue) {
	require.NoError(t, errorOf(q.EnqueueBatch(bg, slices.Repeat([]dueq.Message{{TTL: time.Millisecond}}, 300))))
	subject{q.Dead(), t}.settlesAt(0, 300, 0)
}

func batchWhoseAnswerIsLost(t *testing.T, c client, q *dueq.RemoteQueue) {
	refused := 0
	for i := range 6 {
		reconnected := make(chan error)
		time.AfterFunc(time.Duration(2+4*i)*time.Millisecond, func() { reconnected <- c.conn.ForceReconnect() })
		if _, err := q.EnqueueBatch(bg, make([]dueq.Message, 300)); err != nil && !errors.Is(err, dueq.ErrOutcomeUnknown) {
			refused++
		}
		require.NoError(t, <-reconnected)
		require.Eventually(t, c.conn.IsConnected, patience, 10*time.Millisecond)
	}
	assert.LessOrEqual(t, len(subject{q, t}.listed(nil)), 300*(6-refused), "a plain error means that nothing was stored")
}

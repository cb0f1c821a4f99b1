package dueqnats_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/dueqnats"
	"github.com/dueq/dueq/dueqnats/internal/localcluster"
)

const lease = 3 * time.Second

func startCluster(t testing.TB) *localcluster.Cluster {
	cluster, err := localcluster.Start(t.TempDir())
	require.NoError(t, err)
	t.Cleanup(cluster.StopAll)
	return cluster
}

// A client is one replica of a service.
type client struct {
	*dueq.RemoteStore
	conn *nats.Conn
}

func join(t testing.TB, cluster *localcluster.Cluster, edits ...func(*dueqnats.Options)) client {
	conn, err := cluster.Connect()
	require.NoError(t, err)
	t.Cleanup(conn.Close)
	opts := dueqnats.Options{Options: quiet, Lease: lease}
	for _, edit := range edits {
		edit(&opts)
	}
	store, err := dueqnats.Open(conn, &opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.True(t, store.Close() == nil || conn.IsClosed()) })
	return client{store, conn}
}

func (c client) queue(t testing.TB, name string, cfg *dueq.QueueConfig) *dueq.RemoteQueue {
	q, err := c.Queue(name, cfg)
	require.NoError(t, err)
	return q
}

func (c client) streamOf(t testing.TB, queue string) *jetstream.StreamInfo {
	js, err := jetstream.New(c.conn)
	require.NoError(t, err)
	for info := range js.ListStreams(bg).Info() {
		if strings.HasSuffix(info.Config.Description, fmt.Sprintf("%q", queue)) {
			return info
		}
	}
	require.Fail(t, "no stream", queue)
	return nil
}

// A tally is what several clients have been told.
type tally struct {
	mu                       sync.Mutex
	confirmed                map[string]bool
	handled                  map[string]int
	early, inDoubt, refusals int
}

func (c *tally) produce(ctx context.Context, q *dueq.RemoteQueue, name string, seed uint64) {
	for n, rng := 0, rand.New(rand.NewPCG(seed, 0)); ctx.Err() == nil; n++ {
		m := dueq.Message{DeliverAt: time.Now().Add(time.Duration(rng.IntN(3)*rng.IntN(2500)) * time.Millisecond)}
		if m.Body = fmt.Appendf(nil, "%s-%d %d", name, n, m.DeliverAt.UnixNano()); n%3 == 0 {
			m.Key = string(m.Body)
		}
		_, err := q.Enqueue(bg, m)
		c.mu.Lock()
		switch {
		case err == nil:
			c.confirmed[string(m.Body)] = true
		case errors.Is(err, dueq.ErrOutcomeUnknown):
			c.inDoubt++
		default:
			c.refusals++
		}
		c.mu.Unlock()
		<-time.After(5 * time.Millisecond)
	}
}

// handle fails some messages once, and rejects others.
func (c *tally) handle(ctx context.Context, d *dueq.Delivery) error {
	var name string
	var due int64
	if _, err := fmt.Sscan(string(d.Body), &name, &due); err != nil {
		return err
	}
	c.mu.Lock()
	if time.Now().UnixNano() < due {
		c.early++
	}
	c.mu.Unlock()
	switch {
	case strings.HasSuffix(name, "7") && d.Attempt == 1:
		return errBoom
	case strings.HasSuffix(name, "9") && len(d.Deaths) == 0:
		return d.Reject(ctx, errBoom)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handled[string(d.Body)]++
	return nil
}

func (c *tally) count() (confirmed, missing, duplicates int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for body := range c.confirmed {
		if c.handled[body] == 0 {
			missing++
		}
	}
	for _, n := range c.handled {
		duplicates += n - 1
	}
	return len(c.confirmed), missing, duplicates
}

func TestClusterLosesNothingThroughFaults(t *testing.T) {
	cluster, c := startCluster(t), &tally{confirmed: map[string]bool{}, handled: map[string]int{}}
	cfg := &dueq.QueueConfig{Backoff: dueq.Steps(short)}
	producing, stopProducing := context.WithCancel(bg)
	defer stopProducing()
	var producers sync.WaitGroup
	var last client
	for i := range uint64(3) {
		last = join(t, cluster)
		q := last.queue(t, "q", cfg)
		defer subject{q, t}.consume(4, c.handle)()
		defer subject{q.Dead(), t}.consume(1, c.handle)()
		producers.Go(func() { c.produce(producing, q, fmt.Sprint("client", i), i) })
	}
	progress := func() {
		before, _, _ := c.count()
		require.Eventually(t, func() bool {
			now, _, _ := c.count()
			return now > before+500
		}, 2*patience, 10*time.Millisecond)
	}

	progress()
	leader := last.streamOf(t, "q").Cluster.Leader
	for i := range localcluster.Size {
		if localcluster.Name(i) == leader {
			cluster.Stop(i)
		}
	}
	progress()
	require.NoError(t, cluster.StartAll())

	doomed := join(t, cluster)
	for q, n := doomed.queue(t, "q", nil), 0; n < 10; n++ {
		require.NoError(t, errorOf(q.Receive(bg)))
	}
	doomed.conn.Close()
	progress()

	cluster.StopAll()
	require.NoError(t, cluster.StartAll())
	progress()

	stopProducing()
	producers.Wait()
	assert.Eventually(t, func() bool {
		_, missing, _ := c.count()
		return missing == 0
	}, 2*patience, 50*time.Millisecond)
	confirmed, missing, duplicates := c.count()
	t.Logf("%d confirmed, %d lost, %d early, %d duplicates; %d enqueues in doubt, %d refused", confirmed, missing, c.early, duplicates, c.inDoubt, c.refusals)
	assert.Zero(t, c.early)
}

func TestClusterSpecifics(t *testing.T) {
	cluster := startCluster(t)
	a := join(t, cluster)

	t.Run("three replicas, and a config that others see", func(t *testing.T) {
		cfg := dueq.QueueConfig{MaxAttempts: 7, Backoff: dueq.Linear(time.Second, time.Minute)}
		a.queue(t, "shared", nil)
		a.queue(t, "shared", &cfg)
		assert.Equal(t, 3, a.streamOf(t, "shared").Config.Replicas)
		assert.Equal(t, cfg, join(t, cluster).queue(t, "shared", nil).Config())
		require.ErrorIs(t, errorOf(a.Lookup("missing")), dueq.ErrNotFound)
		require.ErrorIs(t, errorOf(a.Queue("missing.dead", nil)), dueq.ErrInvalid)
		require.ErrorIs(t, errorOf(join(t, cluster, func(o *dueqnats.Options) { o.Namespace = "other" }).Lookup("shared")), dueq.ErrNotFound)
	})
	t.Run("what it cannot do is refused", func(t *testing.T) {
		for _, cfg := range []dueq.QueueConfig{{MaxLength: 1}, {MaxBytes: 1}, {DedupWindow: time.Hour}, {DeadLetter: dueq.Route{RoutingKey: "shared"}}} {
			require.ErrorIs(t, errorOf(a.Queue("refused", &cfg)), errors.ErrUnsupported)
		}
		for _, opts := range []dueq.Options{{Sync: dueq.SyncEvery(time.Second)}, {MaxMessageSize: 2 << 20}} {
			require.ErrorIs(t, errorOf(dueqnats.Open(a.conn, &dueqnats.Options{Options: opts})), errors.ErrUnsupported)
		}
		q := a.queue(t, "refused", nil)
		require.ErrorIs(t, errorOf(q.EnqueueBatch(bg, make([]dueq.Message, 1001))), errors.ErrUnsupported)
		require.ErrorIs(t, errorOf(q.EnqueueBatch(bg, []dueq.Message{{}, {Key: "k"}})), errors.ErrUnsupported)
		assert.Zero(t, q.Stats().Total)
	})
	t.Run("a consumer's death is a failed attempt, and its Close is none", func(t *testing.T) {
		q := subject{a.queue(t, "held", nil), t}
		q.send("a", dueq.Message{})
		closing, dying := join(t, cluster), join(t, cluster)
		subject{closing.queue(t, "held", nil), t}.expect("a")
		require.NoError(t, closing.Close())
		assert.Equal(t, 1, subject{dying.queue(t, "held", nil), t}.expect("a").Attempt)
		dying.conn.Close()
		assert.Equal(t, 2, q.expect("a").Attempt)
	})
	t.Run("nothing is early for a replica whose clock is behind", func(t *testing.T) {
		now := func() time.Time { return time.Now().Add(-time.Second) }
		due := subject{a.queue(t, "skew", nil), t}.send("a", dueq.Message{Delay: short}).DeliverAt
		subject{join(t, cluster, func(o *dueqnats.Options) { o.Now = now }).queue(t, "skew", nil), t}.expect("a")
		assert.False(t, now().Before(due))
	})
	t.Run("long back-offs stall nothing", func(t *testing.T) {
		q := subject{a.queue(t, "backed off", &dueq.QueueConfig{Backoff: dueq.Steps(time.Hour)}), t}
		for range 2 {
			require.NoError(t, errorOf(q.EnqueueBatch(bg, make([]dueq.Message, 600))))
		}
		defer q.consume(32, func(context.Context, *dueq.Delivery) error { return errBoom })()
		q.settlesAt(1200, 0, 0)
	})
	t.Run("a foreign message becomes a dead letter", func(t *testing.T) {
		q := a.queue(t, "foreign", nil)
		subjects := a.streamOf(t, "foreign").Config.Subjects
		require.NoError(t, errorOf(a.conn.Request(strings.TrimSuffix(subjects[0], ">")+"ready.x", []byte("not ours"), patience)))
		require.Eventually(t, func() bool { // the consumer may hear of it after the publisher does
			assert.ErrorIs(t, errorOf(q.TryReceive(bg)), dueq.ErrEmpty)
			return q.Dead().Stats().Total > 0
		}, patience, 10*time.Millisecond)
		assert.Equal(t, dueq.Corrupt, subject{q.Dead(), t}.expect("not ours").Deaths[0].Reason)
	})
}

func TestClusterMoveCanBeInterruptedAndRunAgain(t *testing.T) {
	to := join(t, startCluster(t))
	from, err := dueq.Open(t.TempDir(), &quiet)
	require.NoError(t, err)
	defer from.Close()
	cfg := dueq.QueueConfig{MaxAttempts: 3, MaxLength: 1000}
	embedded, err := from.Queue("q", &cfg)
	require.NoError(t, err)
	q := subject{embedded, t}
	q.send("dead", dueq.Message{Key: "k"})
	require.NoError(t, q.expect("dead").Reject(bg, errBoom))
	due := q.send("delayed", dueq.Message{Key: "k", Delay: time.Hour}).DeliverAt
	q.send("ready", dueq.Message{})
	require.ErrorIs(t, errorOf(dueqnats.Move(bg, from, to.RemoteStore)), errors.ErrUnsupported)
	cfg.MaxLength = 0
	require.NoError(t, errorOf(from.Queue("q", &cfg)))

	// As if a run had stored every message, and had been killed before it could remove any.
	remote := to.queue(t, "q", &cfg)
	for m, err := range embedded.List(bg, nil) {
		require.NoError(t, err)
		require.NoError(t, errorOf(remote.Import(bg, m)))
	}
	moved, err := dueqnats.Move(bg, from, to.RemoteStore)
	require.NoError(t, err)
	assert.Equal(t, []int{3, 0}, []int{moved, embedded.Stats().Total + embedded.Dead().Stats().Total})
	assert.Equal(t, []string{"ready", "delayed"}, subject{remote, t}.listed(nil))
	assert.Equal(t, due, subject{remote, t}.send("", dueq.Message{Key: "k"}).DeliverAt)

	q.send("rival", dueq.Message{Key: "k"})
	require.ErrorIs(t, errorOf(dueqnats.Move(bg, from, to.RemoteStore)), dueq.ErrKeyTaken)
	assert.Equal(t, []string{"rival"}, q.listed(nil))

	letter := subject{remote.Dead(), t}.expect("dead")
	assert.Equal(t, "boom", letter.Deaths[0].Cause)
	require.NoError(t, errorOf(remote.CancelKey(bg, "k")))
	require.NoError(t, remote.Dead().Redrive(bg, letter.ID))
	require.NoError(t, errorOf(remote.CancelKey(bg, "k")), "it has its key again")
}

func TestServerWithoutJetStreamIsNamed(t *testing.T) {
	node, err := server.NewServer(&server.Options{DontListen: true, NoLog: true, NoSigs: true})
	require.NoError(t, err)
	node.Start()
	defer node.Shutdown()
	require.True(t, node.ReadyForConnections(patience))
	conn, err := nats.Connect("", nats.InProcessServer(node))
	require.NoError(t, err)
	defer conn.Close()
	require.ErrorIs(t, errorOf(dueqnats.Open(conn, nil)), jetstream.ErrJetStreamNotEnabled)
}

func TestExampleConfigSyncsEveryWrite(t *testing.T) {
	t.Setenv("NODE_NAME", "a")
	opts, err := server.ProcessConfigFile("nats-server.conf")
	require.NoError(t, err)
	assert.True(t, opts.JetStream && opts.SyncAlways)
}

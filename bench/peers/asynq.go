package peers

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/hibiken/asynq"
	"github.com/redis/go-redis/v9"
)

// asynq on a private redis-server with appendfsync always. asynq stores due
// times in whole seconds, rounded down, so it can deliver early.
func init() {
	register(Peer{Name: "asynq", DrainN: 8_000, Open: func(dir string) (Queue, error) { return openAsynq(dir, 1) }})
	// One asynq.Server dequeues serially, an fsync each. This variant spreads the
	// same handlers over 16 servers so that their dequeues share fsyncs.
	register(Peer{Name: "asynq-x16", DrainN: 40_000, Only: consumerSide,
		Open: func(dir string) (Queue, error) { return openAsynq(dir, 16) }})
}

type asynqQueue struct {
	*daemon
	rdb      *redis.Client
	client   *asynq.Client
	nServers int
	servers  []*asynq.Server
}

func openAsynq(dir string, nServers int) (Queue, error) {
	d, err := startDaemon(func(port string) []string {
		return []string{"redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", dir,
			"--appendonly", "yes", "--appendfsync", "always", "--save", "", "--loglevel", "warning"}
	}, pingRedis)
	if err != nil {
		return nil, err
	}
	rdb := redis.NewClient(&redis.Options{Addr: d.addr, PoolSize: 192, ReadTimeout: 30 * time.Second})
	return &asynqQueue{daemon: d, rdb: rdb, client: asynq.NewClientFromRedisClient(rdb), nServers: nServers}, nil
}

// pingRedis fails until Redis has finished loading its data. It avoids the
// client library, whose retry backoff would be added to the restart time.
func pingRedis(addr string) error {
	c, err := net.Dial("tcp", addr)
	if err != nil {
		return err
	}
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(30 * time.Second))
	fmt.Fprint(c, "PING\r\n")
	if line, _ := bufio.NewReader(c).ReadString('\n'); line != "+PONG\r\n" {
		return fmt.Errorf("redis said %q", line)
	}
	return nil
}

func (q *asynqQueue) Enqueue(m Msg) error {
	var opts []asynq.Option
	if !m.Due.IsZero() {
		opts = append(opts, asynq.ProcessAt(m.Due))
	}
	_, err := q.client.Enqueue(asynq.NewTask("m", m.Body), opts...)
	return err
}

// EnqueueBatch fans out because asynq v0.26 has no batch call.
func (q *asynqQueue) EnqueueBatch(ms []Msg) error { return fanOut(ms, q.Enqueue) }

func (q *asynqQueue) Consume(n int, handle func([]byte)) error {
	for range q.nServers {
		s := asynq.NewServerFromRedisClient(q.rdb, asynq.Config{
			Concurrency: max(1, n/q.nServers), LogLevel: asynq.ErrorLevel,
			TaskCheckInterval: pollInterval, DelayedTaskCheckInterval: pollInterval,
		})
		err := s.Start(asynq.HandlerFunc(func(_ context.Context, t *asynq.Task) error {
			handle(t.Payload())
			return nil
		}))
		if err != nil {
			return err
		}
		q.servers = append(q.servers, s)
	}
	return nil
}

func (q *asynqQueue) Pending() (int, error) {
	info, err := asynq.NewInspectorFromRedisClient(q.rdb).GetQueueInfo("default")
	if err != nil {
		return 0, err
	}
	return info.Size, nil
}

func (q *asynqQueue) Close() error {
	var wg sync.WaitGroup
	for _, s := range q.servers {
		wg.Go(s.Shutdown)
	}
	wg.Wait()
	q.rdb.Close()
	return q.stop()
}

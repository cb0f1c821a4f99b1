// Package dueqnats runs dueq's queues on NATS JetStream, for a service with
// several replicas or one that must survive the loss of a disk.
//
// Only the lines that open the store change:
//
//	store, err := dueqnats.Open(conn, nil) // was: dueq.Open(dir, nil)
//	orders, err := store.Queue("orders", nil)
//
// It is tested with nats-server 2.15. Set sync_interval to always there, as
// nats-server.conf does, or a confirmed message is not yet on any disk.
// docs/cluster.md sets the two kinds of store side by side.
package dueqnats

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/driver"
)

// Options configure a store on JetStream. The zero value is the safe default.
type Options struct {
	dueq.Options
	// Namespace keeps one service's queues apart from another's in the same
	// account. It has letters, digits, "-" and "_". Empty means "dueq".
	Namespace string
	// Replicas is how many servers keep each new queue. Zero means 3 on a cluster, and 1 on a lone server.
	Replicas int
	// Lease is how soon the messages of a consumer that has died are handed out
	// again. Live consumers renew theirs. A queue keeps the Lease of the
	// store that created it, and a store with a longer one is refused. Zero means 30 seconds.
	Lease time.Duration
}

var validNamespace = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// Open returns the store that every replica with the same namespace shares.
func Open(conn *nats.Conn, o *Options) (*dueq.RemoteStore, error) {
	if conn == nil {
		return nil, fmt.Errorf("%w: the connection is nil", dueq.ErrInvalid)
	}
	opts := *cmp.Or(o, &Options{})
	opts.Namespace, opts.Lease = cmp.Or(opts.Namespace, "dueq"), cmp.Or(opts.Lease, 30*time.Second)
	switch {
	case !validNamespace.MatchString(opts.Namespace):
		return nil, fmt.Errorf("%w: Namespace %.80q is not 1 to 64 letters, digits, - and _", dueq.ErrInvalid, opts.Namespace)
	case opts.Replicas < 0 || opts.Replicas > 5:
		return nil, fmt.Errorf("%w: Replicas %d is not between 0 and 5", dueq.ErrInvalid, opts.Replicas)
	case opts.Lease < time.Second:
		return nil, fmt.Errorf("%w: Lease %v is under a second", dueq.ErrInvalid, opts.Lease)
	case !conn.IsConnected(): // so neither its cluster nor its limits are known
		return nil, fmt.Errorf("dueqnats: %w", nats.ErrDisconnected)
	case opts.Replicas == 0 && conn.ConnectedClusterName() != "":
		opts.Replicas = 3
	}
	js, err := jetstream.New(conn)
	if err != nil {
		return nil, fmt.Errorf("dueqnats: %w", err)
	}
	// Later requests would take this for an election, and wait. Any other error may be one.
	if _, err := js.AccountInfo(context.Background()); jetStreamIsOff(err) {
		return nil, fmt.Errorf("dueqnats: %w; the server needs it, for this account", err)
	}
	return dueq.OpenRemote(&store{conn, js, opts, int(conn.MaxPayload())}, &opts.Options)
}

// A store keeps each queue in a work-queue stream of its own, with one consumer that all replicas share.
type store struct {
	conn       *nats.Conn
	js         jetstream.JetStream
	opts       Options
	maxPayload int
}

const (
	consumerName = "workers"
	configField  = "dueq.config"
	headerRoom   = 1 << 10
)

func (s *store) MaxData() int { return s.maxPayload - headerRoom }

func (s *store) Lease() time.Duration { return s.opts.Lease }

// names returns a queue's stream, and the start of its subjects. They come from
// a hash, since a queue's name can be anything and a stream's or subject's cannot.
func (s *store) names(queue string) (stream, prefix string) {
	sum := sha256.Sum256([]byte(queue))
	return fmt.Sprintf("%s_%x", s.opts.Namespace, sum[:12]), fmt.Sprintf("%s.%s.", s.opts.Namespace, base64.RawURLEncoding.EncodeToString(sum[:12]))
}

func (s *store) Declare(ctx context.Context, name string, config []byte, replace bool) (driver.Queue, error) {
	streamName, prefix := s.names(name)
	_, err := insist(ctx, func(ctx context.Context) (jetstream.Stream, error) {
		// It has no limits: they would drop messages with no dead letter.
		cfg := jetstream.StreamConfig{
			Name: streamName, Description: fmt.Sprintf("dueq queue %.100q", name), Subjects: []string{prefix + ">"},
			Retention: jetstream.WorkQueuePolicy, Storage: jetstream.FileStorage, Replicas: s.opts.Replicas,
			AllowMsgSchedules: true, AllowAtomicPublish: true, Duplicates: 2 * patience,
		}
		write := s.js.CreateStream
		if existing, err := s.js.Stream(ctx, streamName); err == nil && !replace {
			return existing, nil
		} else if err == nil {
			cfg, write = existing.CachedInfo().Config, s.js.UpdateStream // what an operator has set stays
		} else if !errors.Is(err, jetstream.ErrStreamNotFound) {
			return nil, err
		}
		cfg.Metadata = map[string]string{configField: base64.StdEncoding.EncodeToString(config)}
		return write(ctx, cfg)
	})
	if hasCode(err, codeNoPeers) {
		return nil, fmt.Errorf("%w; Replicas is %d, and needs as many servers up, with room", err, s.opts.Replicas)
	} else if err != nil {
		return nil, err
	}
	q, _, err := s.Lookup(ctx, name)
	return q, err
}

func (s *store) Lookup(ctx context.Context, name string) (driver.Queue, []byte, error) {
	streamName, prefix := s.names(name)
	stream, err := insist(ctx, func(ctx context.Context) (jetstream.Stream, error) { return s.js.Stream(ctx, streamName) })
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return nil, nil, driver.ErrAbsent
	} else if err != nil {
		return nil, nil, err
	}
	q := &queue{store: s, stream: stream, name: streamName, prefix: prefix}
	q.consumer, err = insist(ctx, func(ctx context.Context) (jetstream.Consumer, error) {
		if c, err := stream.Consumer(ctx, consumerName); !errors.Is(err, jetstream.ErrConsumerNotFound) {
			return c, err
		}
		// Nor has it limits: MaxDeliver would strand messages, and MaxAckPending stall the queue.
		return stream.CreateConsumer(ctx, jetstream.ConsumerConfig{
			Durable: consumerName, FilterSubject: prefix + ready + ".>", AckPolicy: jetstream.AckExplicitPolicy,
			AckWait: s.opts.Lease, MaxDeliver: -1, MaxAckPending: -1, MaxWaiting: 1 << 16,
		})
	})
	if err != nil {
		return nil, nil, err
	}
	if lease := q.consumer.CachedInfo().Config.AckWait; lease < s.opts.Lease {
		return nil, nil, fmt.Errorf("%w: Lease is %v, but namespace %q has a queue with %v; set it to that or less",
			dueq.ErrInvalid, s.opts.Lease, s.opts.Namespace, lease)
	}
	config, err := base64.StdEncoding.DecodeString(stream.CachedInfo().Config.Metadata[configField])
	return q, config, err
}

func (s *store) broadcasts() string { return s.opts.Namespace + ".broadcast" }

func (s *store) Broadcast(note []byte) error { return s.conn.Publish(s.broadcasts(), note) }

func (s *store) Listen(hear func([]byte)) (func() error, error) {
	sub, err := s.conn.Subscribe(s.broadcasts(), func(m *nats.Msg) { hear(m.Data) })
	return func() error {
		if err := sub.Unsubscribe(); !errors.Is(err, nats.ErrConnectionClosed) {
			return err
		}
		return nil
	}, err
}

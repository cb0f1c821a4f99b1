package dueq

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/dueq/dueq/internal/codec"
	"github.com/dueq/dueq/internal/driver"
)

// A DelayQueue is a [*Queue] or a [*RemoteQueue]. Code written against it runs
// in one process or on a cluster. Methods may be added.
type DelayQueue interface {
	Name() string
	Enqueue(ctx context.Context, m Message) (Receipt, error)
	EnqueueBatch(ctx context.Context, ms []Message) ([]Receipt, error)
	Receive(ctx context.Context) (*Delivery, error)
	TryReceive(ctx context.Context) (*Delivery, error)
	Consume(ctx context.Context, h Handler, opts *ConsumeOptions) error
	Cancel(ctx context.Context, id ID) (Cancelled, error)
	CancelKey(ctx context.Context, key string) (Cancelled, error)
	Reschedule(ctx context.Context, id ID, at time.Time) error
	RescheduleKey(ctx context.Context, key string, at time.Time) error
	Redrive(ctx context.Context, id ID) error
	List(ctx context.Context, opts *ListOptions) iter.Seq2[*StoredMessage, error]
	Stats() Stats
}

// A RemoteStore is a set of queues on a server, shared by the replicas of a
// service. Package dueqnats opens one, and docs/cluster.md has how it differs
// from a [Store]. What it cannot do is an [errors.ErrUnsupported].
type RemoteStore struct {
	driver driver.Store
	opts   Options
	timers driver.Queue // a record for each TTL, due when that runs out

	mu     sync.Mutex
	queues map[string]*RemoteQueue
	claims map[*remoteClaim]bool // the open ones
	recent recentNotes

	lifecycle
	background    sync.WaitGroup
	stopListening func() error
}

// timersName is no queue's, since it is empty.
const timersName = ""

// historyRoom is kept free in each record, so that a message that fits can always die.
const historyRoom = 64 << 10

// OpenRemote is for the drivers in dueq's own repository. Call dueqnats.Open instead.
func OpenRemote(d driver.Store, o *Options) (*RemoteStore, error) {
	opts, err := o.withDefaults()
	if err != nil {
		return nil, err
	}
	switch largest := d.MaxData() - historyRoom; {
	case opts.Sync != SyncPolicy{} || opts.ReadOnly || opts.MustExist:
		return nil, errorf(errUnsupported, "Sync, ReadOnly and MustExist are for a directory")
	case largest <= 0 || o != nil && o.MaxMessageSize > largest:
		return nil, errorf(errUnsupported, "the server's max_payload leaves %d bytes for a message", max(0, largest))
	default:
		opts.MaxMessageSize = min(opts.MaxMessageSize, largest)
	}
	s := &RemoteStore{driver: d, opts: opts, queues: map[string]*RemoteQueue{}, claims: map[*remoteClaim]bool{}}
	s.init(opts.Logger)
	if s.timers, err = d.Declare(context.Background(), timersName, nil, false); err == nil {
		s.stopListening, err = d.Listen(s.hear)
	}
	if err != nil {
		return nil, err
	}
	s.background.Go(s.renewClaims)
	s.background.Go(s.runTimers)
	return s, nil
}

func (s *RemoteStore) now() int64 {
	if s.opts.Now != nil {
		return unixNanos(s.opts.Now())
	}
	return unixNanos(time.Now())
}

// begin starts a call. Like a Store, it looks at the context once, so that its end leaves nothing in doubt.
func (s *RemoteStore) begin(ctx context.Context) (context.Context, error) {
	if s.closing.reached() {
		return nil, ErrClosed
	}
	return context.WithoutCancel(ctx), ctx.Err()
}

// Queue is [Store.Queue]. Other replicas use a new config from when they next
// declare or look up the queue. MaxLength, MaxBytes, DedupWindow and a
// DeadLetter other than Discard are not supported.
func (s *RemoteStore) Queue(name string, cfg *QueueConfig) (*RemoteQueue, error) {
	err := checkDeclaration(name, cfg)
	if err == nil && cfg != nil {
		err = cmp.Or(cfg.checkStorable(s.now()), cfg.checkRemote())
	}
	if err != nil {
		return nil, err
	}
	q, err := s.Lookup(name)
	switch missing := errors.Is(err, ErrNotFound); {
	case missing && strings.HasSuffix(name, deadSuffix):
		return nil, errNoParent(name)
	case missing: // the dead queue first, so that no queue is ever without one
		if err = s.declare(name+deadSuffix, nil); err == nil {
			err = s.declare(name, cfg)
		}
	case err != nil || cfg == nil || cfg.equal(*q.config.Load()):
		return q, err
	default:
		err = s.declare(name, cfg)
	}
	if err != nil {
		return nil, err
	}
	return s.Lookup(name)
}

func (cfg *QueueConfig) checkRemote() error {
	switch {
	case cfg.MaxLength != 0 || cfg.MaxBytes != 0:
		return errorf(errUnsupported, "MaxLength and MaxBytes: a server's limits count unacked messages, and drop with no dead letter")
	case cfg.DedupWindow != 0:
		return errorf(errUnsupported, "DedupWindow: a server's window runs from the enqueue, not the ack")
	case cfg.DeadLetter != Route{} && cfg.DeadLetter != Discard:
		return errorf(errUnsupported, "DeadLetter: a dead letter goes to its own queue's dead queue, or is discarded")
	}
	return nil
}

// declare with no config leaves alone a queue that another replica has just made.
func (s *RemoteStore) declare(name string, cfg *QueueConfig) error {
	_, err := s.driver.Declare(context.Background(), name, encodeRemote(cmp.Or(cfg, new(QueueConfig)).code), cfg != nil)
	return err
}

// Lookup returns a queue that exists, or [ErrNotFound].
func (s *RemoteStore) Lookup(name string) (*RemoteQueue, error) {
	ctx, err := s.begin(context.Background())
	if err != nil {
		return nil, err
	}
	parent := strings.TrimSuffix(name, deadSuffix)
	q, err := s.load(ctx, parent, nil)
	if err != nil || name == parent {
		return q, err
	}
	return q.dead, nil
}

// load reads the configs of a queue and its dead queue. A name keeps its RemoteQueue.
func (s *RemoteStore) load(ctx context.Context, name string, parent *RemoteQueue) (*RemoteQueue, error) {
	q, config := &RemoteQueue{queueIdentity: queueIdentity{name, &s.lifecycle}, store: s}, new(QueueConfig)
	records, stored, err := s.driver.Lookup(ctx, name)
	if errors.Is(err, driver.ErrAbsent) || name == timersName || parent == nil && q.isDead() {
		return nil, errNoQueue(name)
	}
	if err = cmp.Or(err, decodeRemote(stored, config.code)); err != nil {
		return nil, err
	}
	if q.records, q.dead = records, q; parent == nil {
		if q.dead, err = s.load(ctx, name+deadSuffix, q); err != nil {
			return nil, err
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	q = cmp.Or(s.queues[name], q)
	q.config.Store(config)
	s.queues[name] = q
	return q, nil
}

// remoteVersion leads all that is stored on a server.
const remoteVersion = 1

func encodeRemote(layout func(*codec.Coder)) []byte {
	c := codec.Encoder(append(make([]byte, 0, 64), remoteVersion))
	layout(&c)
	return c.Buffer()
}

func decodeRemote(b []byte, layout func(*codec.Coder)) error {
	if len(b) == 0 || b[0] != remoteVersion {
		return errorf(ErrVersion, "what the server holds is not in format %d", remoteVersion)
	}
	c := codec.Decoder(b[1:])
	if layout(&c); c.Finish() != nil {
		return errorf(ErrCorrupt, "what the server holds is malformed")
	}
	return nil
}

// Shutdown is [Store.Shutdown].
func (s *RemoteStore) Shutdown(ctx context.Context) error { return s.shutdown(ctx, s.Close) }

// Close is [Store.Close]. It leaves the connection open.
func (s *RemoteStore) Close() (err error) {
	s.closeOnce.Do(func() {
		s.closing.reach()
		s.stopDelivering()
		err = errors.Join(releaseClaims(s.openClaims()), s.stopListening())
		s.released.reach()
		s.background.Wait()
		<-s.logs.drained()
	})
	return err
}

func (s *RemoteStore) openClaims() []*remoteClaim {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.claims))
}

// renewClaims keeps the server from taking back what this process still works on.
// The ack deadline is kept here, since a server's is one for all and cannot be extended at will.
func (s *RemoteStore) renewClaims() {
	for s.sleep(time.NewTimer(s.driver.Lease() / 3)) {
		s.recent.age()
		for _, c := range s.openClaims() {
			_ = c.held.Renew() // if the lease lapses, settling will say so
		}
	}
}

// runTimers expires messages, whether or not their queues have consumers. Every replica takes a share.
func (s *RemoteStore) runTimers() {
	for !s.closing.reached() {
		var expiring sync.WaitGroup
		for held, err := range s.timers.Fetch(timersAtOnce, fetchWait) {
			if err != nil {
				s.pause("fetching TTL timers", err)
				break
			}
			expiring.Go(func() {
				if err := s.onTimer(held); err != nil && !s.closing.reached() {
					s.logger.Error("dueq: cannot expire a message yet", "error", err) // the timer comes again
				}
			})
		}
		expiring.Wait()
	}
}

const timersAtOnce = 64

// A timer says that a message may have expired.
type timer struct {
	queue string
	id    ID
	at    int64
}

func (t *timer) code(c *codec.Coder) {
	c.String(&t.queue)
	codec.Int(c, &t.id)
	c.Fixed(&t.at)
}

func (s *RemoteStore) setTimer(ctx context.Context, t timer) error {
	return s.timers.Add(ctx, driver.Record{Slot: driver.NewSlot(driver.Key{}, 0), Data: encodeRemote(t.code), Due: time.Unix(0, t.at)})
}

func (s *RemoteStore) onTimer(held driver.Held) error {
	ctx, t := context.Background(), timer{}
	if err := decodeRemote(held.Record().Data, t.code); err != nil {
		return err
	}
	s.mu.Lock()
	q := s.queues[t.queue]
	s.mu.Unlock()
	var err error
	if q == nil {
		q, err = s.Lookup(t.queue)
	}
	if t.at > s.now() { // the server's clock is ahead of this one
		err = s.setTimer(ctx, t)
	} else if err == nil {
		var p *parcel
		if p, err = q.latestIn(ctx, idSlot(t.id)); err == nil {
			_, err = q.expire(ctx, p)
		}
	}
	if err != nil && !errors.Is(err, ErrNotFound) {
		return err
	}
	return held.Done(ctx)
}

package dueq

import (
	"cmp"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// The model is one slice of messages, searched and sorted afresh for everything.
type modelMessage struct {
	id                    ID
	queue, body, key      string
	due, expires          time.Time
	ownTTL, lifetime      time.Duration
	era, tie              int // era is that of the step back that found it ready, or 0
	failures              int
	holdsKey, redelivered bool
	superseded, letter    bool
	deaths                []string // "queue reason", newest first
	held                  *Delivery
	heldUntil             time.Time // by the monotonic clock
}

type model struct {
	*Store
	t        *rapid.T
	dir      string
	clock    atomic.Int64
	messages []*modelMessage
	configs  map[string]QueueConfig
	paused   map[string]time.Time
	acked    map[[2]string]time.Time // the dedup window, by queue and key
	stale    []*Delivery
	eras     int
	arrivals int
	lastID   ID
}

var modelQueues = []string{"a", "b", "a.dead", "b.dead"}

const modelAckTimeout = 10 * time.Second

func TestAgainstModel(t *testing.T) {
	dir, steps := t.TempDir(), 0
	for name, value := range map[string]any{"rapid.checks": effort(60, 6000), "rapid.steps": 200, "rapid.seed": baseSeed(t), "rapid.nofailfile": true} {
		require.NoError(t, flag.Set(name, fmt.Sprint(value)))
	}
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			require.NoError(t, os.RemoveAll(dir))
			m := &model{t: t, dir: dir, configs: map[string]QueueConfig{}, paused: map[string]time.Time{}, acked: map[[2]string]time.Time{}}
			m.clock.Store(time.Now().UnixNano())
			m.open()
			defer func() { _ = m.Close() }()
			require.NoError(t, m.DeclareExchange(bg, "all", Fanout))
			for _, name := range modelQueues {
				m.declare(name)
			}
			actions := map[string]func(*rapid.T){"": func(*rapid.T) { m.compare() }}
			for name, action := range m.actions() {
				actions[name] = func(*rapid.T) {
					steps++
					m.clock.Add(1) // no two operations share an instant, whatever the steps
					action()
					m.expire()
				}
			}
			t.Repeat(actions)
			require.NoError(t, m.Close())
			_, err := Verify(bg, dir)
			require.NoError(t, err)
		})
	})
	t.Logf("%d steps", steps)
}

func (m *model) actions() map[string]func() {
	return map[string]func(){
		"enqueue": m.enqueue, "enqueue again": m.enqueue, "publish": m.publish,
		"receive": m.receive, "receive again": m.receive, "settle": m.settle, "settle again": m.settle,
		"cancel": m.cancel, "reschedule": m.reschedule, "redrive": m.redrive, "clock": m.moveClock,
		"seldom": func() {
			choose(m, m.purge, m.pause, m.timeOut, m.reopen, m.reopen, m.compactAll, m.compactAll, m.deleteQueue,
				func() { m.declare(m.anyQueue()) })()
		},
	}
}

func choose[T any](m *model, choices ...T) T {
	return choices[rapid.IntRange(0, len(choices)-1).Draw(m.t, "choice")]
}

func (m *model) now() time.Time   { return time.Unix(0, m.clock.Load()) }
func (m *model) anyQueue() string { return choose(m, "a", "a", "a", "b", "b", "a.dead", "b.dead") }

func (m *model) seconds(choices ...time.Duration) time.Duration {
	return choose(m, choices...) * time.Second
}

func (m *model) open() {
	opts := Options{Now: m.now, Logger: slog.New(slog.DiscardHandler), segmentSize: 512}
	noSyncs(&opts)
	s, err := Open(m.dir, &opts)
	require.NoError(m.t, err)
	m.Store = s
}

func (m *model) real(name string) *Queue {
	q, err := m.Lookup(name)
	require.NoError(m.t, err)
	return q
}

func (m *model) declare(name string) {
	cfg := QueueConfig{
		MaxLength: choose(m, 0, 0, 2, 5), MaxBytes: choose[int64](m, 0, 0, 12), Overflow: choose(m, DropHead, RejectPublish, RejectPublishDLX),
		TTL: m.seconds(0, 0, 30), MaxAttempts: choose(m, 1, 2, 3), Backoff: Steps(m.seconds(0, 4)), AckTimeout: modelAckTimeout,
		DeadLetter: choose(m, Route{}, Route{}, Discard), DedupWindow: m.seconds(0, 15),
	}
	_, err := m.Queue(name, &cfg)
	require.NoError(m.t, err)
	m.configs[name] = cfg
	if name == "a" || name == "b" {
		require.NoError(m.t, m.Bind(bg, Binding{"all", name, ""}))
	}
}

func (m *model) where(keep func(*modelMessage) bool) []*modelMessage {
	return slices.DeleteFunc(slices.Clone(m.messages), func(x *modelMessage) bool { return !keep(x) })
}

// waiting returns a queue's waiting messages in the order of delivery.
func (m *model) waiting(queue string) []*modelMessage {
	list := m.where(func(x *modelMessage) bool { return x.queue == queue && x.held == nil })
	slices.SortFunc(list, func(a, b *modelMessage) int {
		return cmp.Or(cmp.Compare(cmp.Or(a.era, m.eras+1), cmp.Or(b.era, m.eras+1)), a.due.Compare(b.due), a.tie-b.tie, cmp.Compare(a.id, b.id))
	})
	return list
}

func (m *model) isReady(x *modelMessage) bool { return x.era != 0 || !x.due.After(m.now()) }

func (m *model) fits(queue string, more, bytes int) (inLength, inBytes bool) {
	cfg, list := m.configs[queue], m.waiting(queue)
	for _, x := range list {
		bytes += len(x.body)
	}
	return cfg.MaxLength == 0 || len(list)+more <= cfg.MaxLength, cfg.MaxBytes == 0 || int64(bytes) <= cfg.MaxBytes
}

func (m *model) hasRoom(queue string, more, bytes int) bool {
	inLength, inBytes := m.fits(queue, more, bytes)
	return inLength && inBytes
}

func (m *model) holder(queue, key string) *modelMessage {
	return append(m.where(func(x *modelMessage) bool { return x.queue == queue && x.holdsKey && x.key == key }), nil)[0]
}

func (m *model) remove(x *modelMessage) {
	m.letGo(x)
	m.messages = m.where(func(o *modelMessage) bool { return o != x })
}

func (m *model) letGo(x *modelMessage) {
	if x.held != nil {
		m.stale, x.held = append(m.stale, x.held), nil
	}
}

func (m *model) dueNow(x *modelMessage) {
	m.arrivals++
	x.due, x.era, x.tie = m.now(), 0, m.arrivals
}

func (m *model) startTTL(x *modelMessage) {
	if x.expires = (time.Time{}); x.lifetime != 0 {
		x.expires = x.due.Add(x.lifetime)
	}
}

func (m *model) arrive(x *modelMessage, queue string, letter bool) {
	m.letGo(x)
	m.dueNow(x)
	x.queue, x.letter, x.holdsKey = queue, letter, !letter && x.key != ""
	x.failures, x.redelivered, x.superseded, x.ownTTL, x.lifetime = 0, false, false, 0, m.configs[queue].TTL
	m.startTTL(x)
}

func (m *model) kill(x *modelMessage, reason Reason) {
	death, dead := fmt.Sprint(x.queue, " ", reason), x.queue+".dead"
	x.deaths = append([]string{death}, slices.DeleteFunc(slices.Clone(x.deaths), func(d string) bool { return d == death })...)
	cfg, exists := m.configs[dead]
	if !exists || m.configs[x.queue].DeadLetter == Discard || cfg.Overflow != DropHead && !m.hasRoom(dead, 1, len(x.body)) {
		m.remove(x)
		return
	}
	m.arrive(x, dead, true)
	m.evict(dead)
}

func (m *model) evict(queue string) {
	for !m.hasRoom(queue, 0, 0) {
		m.kill(m.waiting(queue)[0], MaxLen)
	}
}

func (m *model) hasExpired(x *modelMessage) bool {
	return x.held == nil && !x.expires.IsZero() && !x.expires.After(m.now())
}

func (m *model) expire() {
	for key, until := range m.acked {
		if !until.After(m.now()) {
			delete(m.acked, key)
		}
	}
	for list := m.where(m.hasExpired); len(list) > 0; list = m.where(m.hasExpired) {
		m.kill(slices.MinFunc(list, func(a, b *modelMessage) int { return cmp.Or(a.expires.Compare(b.expires), cmp.Compare(a.id, b.id)) }), Expired)
	}
}

// compactAll checkpoints, and moves every message out of every segment.
func (m *model) compactAll() { compactEverything(m.t, m.Store) }

func compactEverything(t testingT, s *Store) {
	s.compacting.Lock()
	defer s.compacting.Unlock()
	require.NoError(t, s.rollLog())
	var victims []victim
	require.NoError(t, s.withSnapshot(func(snap *snapshot) error {
		for _, g := range snap.segments[:len(snap.segments)-1] {
			victims = append(victims, victim{segment: g})
		}
		snap.eachBlock(func(i int, e *entry, _ int) {
			if i < len(victims) && !slices.Contains(victims[i].ids, e.id) {
				victims[i].ids = append(victims[i].ids, e.id)
			}
		})
		return s.checkpoint(snap, nil)
	}))
	_, err := s.reclaim(victims)
	require.NoError(t, err)
}

func (x *modelMessage) describe() string {
	return fmt.Sprint(x.id, x.queue, x.body, x.key, x.due.UnixNano(), x.ownTTL, x.failures+1, x.redelivered, x.deaths)
}

func describeDelivery(d *Delivery) string {
	var deaths []string
	for _, death := range d.Deaths {
		deaths = append(deaths, fmt.Sprint(death.Queue, " ", death.Reason))
	}
	return fmt.Sprint(d.ID, d.Queue, string(d.Body), d.Key, d.DeliverAt.UnixNano(), d.TTL, d.Attempt, d.Redelivered, deaths)
}

func (m *model) compare() {
	for _, queue := range modelQueues {
		want, got, counts := map[string]State{}, map[string]State{}, map[State]int{}
		for _, x := range m.where(func(x *modelMessage) bool { return x.queue == queue }) {
			state := Delayed
			if x.held != nil {
				state = Unacked
			} else if m.isReady(x) {
				state = Ready
			}
			want[x.describe()] = state
			counts[state]++
		}
		for stored, err := range m.real(queue).List(bg, nil) {
			require.NoError(m.t, err)
			got[describeDelivery(&stored.Delivery)] = stored.State
		}
		require.Equal(m.t, want, got, queue)
		stats := m.real(queue).Stats()
		require.Equal(m.t, []int{counts[Delayed], counts[Ready], counts[Unacked]}, []int{stats.Delayed, stats.Ready, stats.Unacked}, queue)
	}
	checkInvariants(m.t, m.Store)
}

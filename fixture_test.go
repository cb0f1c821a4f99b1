package dueq

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/disk"
)

var (
	bg      = context.Background()
	errBoom = errors.New("boom")
)

// testingT is what testing.T, testing.B and rapid.T have in common.
type testingT interface {
	require.TestingT
	Helper()
	Logf(format string, args ...any)
}

// effort picks the size of a randomised test. DUEQ_LONG=1 asks for the long one, and -short for a tenth of the quick one.
func effort(quick, long int) int {
	if os.Getenv("DUEQ_LONG") != "" {
		return long
	}
	if testing.Short() {
		return max(1, quick/10)
	}
	return quick
}

// baseSeed is DUEQ_SEED, or 1.
func baseSeed(t testingT) uint64 {
	text := os.Getenv("DUEQ_SEED")
	if text == "" {
		return 1
	}
	seed, err := strconv.ParseUint(text, 10, 64)
	require.NoError(t, err, "DUEQ_SEED")
	return seed
}

func seeded(seed uint64) *rand.Rand { return rand.New(rand.NewPCG(seed, 0)) }

func pick[T any](rng *rand.Rand, choices ...T) T { return choices[rng.IntN(len(choices))] }

// A fixture is a store that is checked and closed at the end of its test.
type fixture struct {
	*Store
	t       testing.TB
	options Options
	logged  *logBuffer
	offset  atomic.Int64 // of the wall clock from the test's
}

// inBubble runs a test on a fresh store and a fake clock.
func inBubble(t *testing.T, test func(*testing.T, *fixture), edits ...func(*Options)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) { test(t, newFixture(t, edits...)) })
}

func newFixture(t testing.TB, edits ...func(*Options)) *fixture {
	t.Helper()
	f := &fixture{t: t, logged: new(logBuffer)}
	f.options = Options{Logger: slog.New(slog.NewTextHandler(f.logged, nil)), Now: f.wall}
	for _, edit := range edits {
		edit(&f.options)
	}
	f.openAt(filepath.Join(t.TempDir(), "store"))
	t.Cleanup(func() {
		checkInvariants(t, f.Store)
		if f.Err() == nil {
			require.NoError(t, f.Close())
		}
		_ = f.Close()
		_, err := Verify(bg, f.dir)
		require.NoError(t, err)
	})
	return f
}

func smallSegments(o *Options) { o.segmentSize = 1 << 10 }

// noSyncs is for tests that open many stores and cut no real power.
func noSyncs(o *Options) {
	o.fs.Hook = func(op disk.Op, _ string, do func() error) error {
		if op == disk.OpSync || op == disk.OpSyncDir {
			return nil
		}
		return do()
	}
}

func (f *fixture) wall() time.Time { return time.Now().Add(time.Duration(f.offset.Load())) }

func (f *fixture) stepClock(d time.Duration) { f.offset.Add(int64(d)) }

func (f *fixture) openAt(dir string) {
	f.t.Helper()
	s, err := Open(dir, &f.options)
	require.NoError(f.t, err)
	f.Store = s
}

func (f *fixture) reopen() {
	f.t.Helper()
	require.NoError(f.t, f.Close())
	f.openAt(f.dir)
}

// crashImage closes the store, and returns a directory as a kill would have left it.
func (f *fixture) crashImage() string {
	f.t.Helper()
	f.compacting.Lock()
	f.writeMu.Lock()
	image := readImage(f.t, f.dir)
	f.writeMu.Unlock()
	f.compacting.Unlock()
	require.NoError(f.t, f.Close())
	return image.write(f.t, f.t.TempDir())
}

func (f *fixture) crash() {
	f.t.Helper()
	f.openAt(f.crashImage())
}

// q declares a queue, or finds it again after a restart.
func (f *fixture) q(name string, cfg ...QueueConfig) testQueue {
	f.t.Helper()
	var config *QueueConfig
	if len(cfg) > 0 {
		config = &cfg[0]
	}
	q, err := f.Queue(name, config)
	require.NoError(f.t, err)
	return testQueue{q, f.t}
}

// testQueue adds shorthands that fail the test on an error.
type testQueue struct {
	*Queue
	t testing.TB
}

func (q testQueue) letters() testQueue { return testQueue{q.Dead(), q.t} }

func (q testQueue) send(body string, m ...Message) Receipt {
	q.t.Helper()
	m = append(m, Message{})
	m[0].Body = []byte(body)
	r, err := q.Enqueue(bg, m[0])
	require.NoError(q.t, err)
	return r
}

func (q testQueue) sendAll(bodies ...string) {
	q.t.Helper()
	_, err := q.EnqueueBatch(bg, messages(bodies...))
	require.NoError(q.t, err)
}

func messages(bodies ...string) (ms []Message) {
	for _, b := range bodies {
		ms = append(ms, Message{Body: []byte(b)})
	}
	return ms
}

// expect takes the next message, which must be due and have this body.
func (q testQueue) expect(body string) *Delivery {
	q.t.Helper()
	d, err := q.TryReceive(bg)
	require.NoError(q.t, err, "want %q", body)
	require.Equal(q.t, body, string(d.Body))
	return d
}

// expectAfter waits for the next message, which must come after exactly this long.
func (q testQueue) expectAfter(wait time.Duration, body string) *Delivery {
	q.t.Helper()
	start := time.Now()
	d, err := q.Receive(bg)
	require.NoError(q.t, err)
	require.Equal(q.t, body, string(d.Body))
	require.Equal(q.t, wait, time.Since(start))
	return d
}

func (q testQueue) expectEmpty() {
	q.t.Helper()
	_, err := q.TryReceive(bg)
	require.ErrorIs(q.t, err, ErrEmpty)
}

// drain acks all that is due, and returns the bodies.
func (q testQueue) drain() (bodies []string) {
	q.t.Helper()
	for {
		d, err := q.TryReceive(bg)
		if errors.Is(err, ErrEmpty) {
			return bodies
		}
		require.NoError(q.t, err)
		require.NoError(q.t, d.Ack(bg))
		bodies = append(bodies, string(d.Body))
	}
}

func (q testQueue) listed(opts *ListOptions) (bodies []string) {
	q.t.Helper()
	for m, err := range q.List(bg, opts) {
		require.NoError(q.t, err)
		bodies = append(bodies, string(m.Body))
	}
	return bodies
}

// depths returns the delayed, ready and unacked counts.
func (q testQueue) depths() [3]int {
	s := q.Stats()
	return [3]int{s.Delayed, s.Ready, s.Unacked}
}

// consume runs Consume until the returned function is called, which gives its result.
func (q testQueue) consume(opts ConsumeOptions, h Handler) (stop func() error) {
	ctx, cancel := context.WithCancel(bg)
	result := make(chan error, 1)
	go func() { result <- q.Consume(ctx, h, &opts) }()
	return func() error {
		cancel()
		return <-result
	}
}

// consumeToTheEnd runs Consume until ctx ends or the store closes.
func (q testQueue) consumeToTheEnd(ctx context.Context, workers int, h Handler) {
	go func() {
		if err := q.Consume(ctx, h, &ConsumeOptions{Workers: workers}); err != nil {
			assert.True(q.t, errors.Is(err, ErrClosed) || errors.Is(err, ErrNotFound), err)
		}
	}()
}

// pass lets fake time go by, and all that it sets off.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// An image is a directory's files by relative path.
type image map[string][]byte

func readImage(t testingT, dir string) image {
	t.Helper()
	files := image{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, d fs.DirEntry, err error) error {
		if err == nil && !d.IsDir() {
			files[path], err = os.ReadFile(filepath.Join(dir, path))
		}
		return err
	}))
	return files
}

// write makes dir hold these files and no others.
func (im image) write(t testingT, dir string) string {
	t.Helper()
	require.NoError(t, os.RemoveAll(dir))
	require.NoError(t, os.MkdirAll(dir, disk.DirPerm))
	for path, content := range im {
		path = filepath.Join(dir, path)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), disk.DirPerm))
		require.NoError(t, os.WriteFile(path, content, disk.FilePerm))
	}
	return dir
}

func dirSize(t testingT, dir string) (size int64) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(dir, func(_ string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if info, err := d.Info(); err == nil && !d.IsDir() { // compaction may have just deleted it
			size += info.Size()
		}
		return nil
	}))
	return size
}

func withDead(queues []*Queue) (all []*Queue) {
	for _, q := range queues {
		all = append(all, q, q.Dead())
	}
	return all
}

// dump describes all that a store holds, through its public API.
func dump(t testingT, s *Store) string {
	t.Helper()
	var out strings.Builder
	utc := func(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }
	for _, q := range withDead(s.Queues()) {
		c, n := q.Config(), q.Stats()
		fmt.Fprintf(&out, "queue %q length=%d bytes=%d %v ttl=%v attempts=%d %v timeout=%v route=%q window=%v paused=%v/%s\n",
			q.Name(), c.MaxLength, c.MaxBytes, c.Overflow, c.TTL, c.MaxAttempts, c.Backoff, c.AckTimeout, c.DeadLetter, c.DedupWindow,
			n.Paused, utc(n.PausedUntil))
		fmt.Fprintln(&out, "  holds", n.Delayed, n.Ready, n.Unacked, n.Bytes, n.DeadLetters,
			"counted", n.Enqueued, n.Delivered, n.Acked, n.Retried, n.Cancelled, n.Redriven, n.Died, n.Discarded)
		for m, err := range q.List(bg, nil) {
			require.NoError(t, err)
			fmt.Fprintf(&out, "  %d %s %q headers=%v key=%q via=%q/%q ttl=%v attempt=%d redelivered=%v enqueued=%s due=%s expires=%s\n",
				m.ID, m.State, m.Body, m.Headers, m.Key, m.Exchange, m.RoutingKey, m.TTL, m.Attempt, m.Redelivered,
				utc(m.EnqueuedAt), utc(m.DeliverAt), utc(m.ExpiresAt))
			for _, d := range m.Deaths {
				fmt.Fprintf(&out, "    died in %q %s count=%d first=%s last=%s via=%q/%q ttl=%v attempts=%d cause=%q\n",
					d.Queue, d.Reason, d.Count, utc(d.Time), utc(d.LastTime), d.Exchange, d.RoutingKeys, d.OriginalTTL, d.Attempts, d.Cause)
			}
		}
	}
	for _, x := range s.Exchanges() {
		fmt.Fprintf(&out, "exchange %q %v %q\n", x.Name, x.Kind, x.Bindings)
	}
	return out.String()
}

// dumpDir is dump for a store that is not open. It changes nothing.
func dumpDir(t testingT, dir string, now time.Time) (string, error) {
	t.Helper()
	s, err := Open(dir, &Options{ReadOnly: true, Now: func() time.Time { return now }})
	if err != nil {
		return "", err
	}
	return dump(t, s), s.Close()
}

// checkInvariants works the index out again from the table, the slow and obvious way.
func checkInvariants(t testingT, s *Store) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	type totals struct {
		waiting, ready, unacked, keys, placed int
		bytes                                 int64
		letters                               [reasonCount]int64
	}
	want := map[uint32]totals{}
	var live int64
	withTTL := 0
	for e := range s.messages.all() {
		b, sum := s.bins[e.bin], want[e.bin]
		live += e.footprint()
		sum.letters[e.letter]++
		if !e.key.isZero() {
			sum.keys++
		}
		if e.expires != 0 && !e.is(inFlight) {
			withTTL++
		}
		if e.is(inFlight) {
			sum.unacked++
		}
		if e.waiting() {
			sum.waiting, sum.placed, sum.bytes = sum.waiting+1, sum.placed+1, sum.bytes+int64(e.bodySize)
			if !b.timeline.has(e.place()) || e.due <= s.now {
				sum.ready++
			}
		}
		want[e.bin] = sum
	}
	for number, b := range s.bins {
		placed := b.timeline.len
		for _, past := range b.earlier {
			placed += past.ready.len
		}
		got := totals{b.waiting, b.ready, b.unacked.len, b.keys.len, placed, b.bytes, b.letters}
		require.Equal(t, want[number], got)
	}
	require.Equal(t, []any{live, withTTL}, []any{s.liveBytes, s.expiries.len})
	require.Len(t, s.leases, s.deadlines.len)
}

package dueq

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const childDirEnv = "DUEQ_TEST_CHILD_DIR"

// child returns the command that runs the calling test again, as the process to be killed.
func child(t *testing.T, dir string, seed uint64) *exec.Cmd {
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childDirEnv+"="+dir, fmt.Sprint("DUEQ_SEED=", seed))
	return cmd
}

// A ledger is the parent's account of what children have said. Each line is a
// verb and tokens; a token is a queue and a body.
type ledger struct {
	stored, mayBeGone, gone map[string]bool
	batches                 [][]string
	confirmed, removed      int
}

func newLedger() *ledger {
	return &ledger{stored: map[string]bool{}, mayBeGone: map[string]bool{}, gone: map[string]bool{}}
}

func (l *ledger) read(t *testing.T, output string) {
	for line := range strings.Lines(output) {
		if !strings.HasSuffix(line, "\n") {
			return
		}
		verb, rest, _ := strings.Cut(line, " ")
		tokens := strings.Fields(rest)
		set := map[string]map[string]bool{"storing": {}, "stored": l.stored, "removing": l.mayBeGone, "removed": l.gone}[verb]
		require.NotNil(t, set, "the child said: %s", output[max(0, len(output)-4000):])
		for _, token := range tokens {
			set[token] = true
		}
		switch verb {
		case "storing":
			l.batches = append(l.batches, tokens)
		case "stored":
			l.confirmed += len(tokens)
		case "removed":
			l.removed += len(tokens)
		}
	}
}

// audit holds a store against the ledger, and then takes its word for what was in doubt.
func (l *ledger) audit(t *testing.T, dir string) {
	present := map[string]bool{}
	s, err := Open(dir, &Options{ReadOnly: true})
	if !errors.Is(err, ErrNotFound) {
		require.NoError(t, err)
		for _, q := range withDead(s.Queues()) {
			for m, err := range q.List(bg, nil) {
				require.NoError(t, err)
				require.False(t, present[tokenOf(&m.Delivery)], "stored twice")
				// One that was replaced in flight is listed, but goes unannounced when the next process opens.
				present[tokenOf(&m.Delivery)] = !m.Replaced
			}
		}
		require.NoError(t, s.Close())
	}
	for token := range l.stored {
		require.True(t, present[token] || l.mayBeGone[token], "lost %s", token)
	}
	for token := range l.gone {
		require.False(t, present[token], "revived %s", token)
	}
	for _, batch := range l.batches {
		some, all := false, true
		for _, token := range batch {
			some, all = some || present[token], all && (present[token] || l.mayBeGone[token])
		}
		require.True(t, all || !some, "a part of %s", batch)
	}
	maps.DeleteFunc(present, func(_ string, is bool) bool { return !is })
	l.stored, l.mayBeGone, l.batches = present, map[string]bool{}, nil
	if len(l.gone) > 50_000 {
		clear(l.gone)
	}
}

func tokenOf(d *Delivery) string {
	name, _, _ := strings.Cut(string(d.Body), " ")
	return strings.TrimSuffix(d.Queue, deadSuffix) + "/" + name
}

func TestKills(t *testing.T) {
	if dir := os.Getenv(childDirEnv); dir != "" {
		runLoad(t, dir, baseSeed(t))
	}
	dir, l, rng, kills := t.TempDir(), newLedger(), seeded(baseSeed(t)), effort(40, 2000)
	for range kills {
		cmd := child(t, dir, rng.Uint64())
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		cmd.Stderr = cmd.Stdout
		require.NoError(t, cmd.Start())
		output := bufio.NewReader(stdout)
		_, _ = output.Peek(1) // it is about to open the store
		// A short life ends during recovery.
		life := time.Duration(rng.Int64N(int64(pick[time.Duration](rng, 4, 30, 100) * time.Millisecond)))
		time.AfterFunc(life, func() { _ = cmd.Process.Kill() })
		var said bytes.Buffer
		require.NoError(t, errorOf(said.ReadFrom(output)))
		require.Error(t, cmd.Wait())
		l.read(t, said.String())
		l.audit(t, dir)
	}
	require.NoError(t, errorOf(Verify(bg, dir)))
	t.Logf("%d kills, %d confirmed messages, %d confirmed removals", kills, l.confirmed, l.removed)
	assert.Positive(t, l.removed)
}

// A load is the child's side: every operation at once, announced before and after.
type load struct {
	*Store
	run   uint64
	count atomic.Int64
}

func say(verb string, tokens ...string) { fmt.Println(verb, strings.Join(tokens, " ")) }

func must(err error) {
	if !isAnswer(err) {
		panic(err)
	}
}

// runLoad never returns.
func runLoad(t *testing.T, dir string, seed uint64) {
	say("storing")
	opts := &Options{segmentSize: 16 << 10, Logger: slog.New(slog.DiscardHandler)}
	if seed%4 == 0 {
		opts.Sync = SyncEvery(20 * time.Millisecond)
	}
	s, err := Open(dir, opts)
	require.NoError(t, err)
	l := &load{Store: s, run: seed}
	must(s.DeclareExchange(bg, "all", Fanout))
	var queues []*Queue
	for name, ttl := range map[string]time.Duration{"a": 50 * time.Millisecond, "b": 0} {
		q, err := s.Queue(name, &QueueConfig{MaxLength: 200, MaxAttempts: 3, Backoff: Steps(time.Millisecond), TTL: ttl})
		must(err)
		must(s.Bind(bg, Binding{"all", name, ""}))
		queues = append(queues, q)
	}
	for worker := range 12 {
		go func() {
			for rng := seeded(seed + uint64(worker)); ; {
				l.step(rng, queues[worker%2])
			}
		}()
	}
	for _, q := range withDead(queues) {
		go func() {
			panic(q.Consume(bg, func(_ context.Context, d *Delivery) error {
				checkNotEarly(d)
				say("removing", tokenOf(d))
				return nil
			}, &ConsumeOptions{Workers: 2}))
		}()
	}
	l.purgeForEver()
}

func (l *load) message(rng *rand.Rand, queues ...string) (m Message, tokens []string) {
	name := fmt.Sprintf("%x.%d", l.run, l.count.Add(1))
	m.DeliverAt = time.Now().Add(pick[time.Duration](rng, 0, 0, 5, 50, 3000) * time.Millisecond)
	m.Body = fmt.Appendf(nil, "%s %d %s", name, m.DeliverAt.UnixNano(), strings.Repeat(".", rng.IntN(400)))
	for _, q := range queues {
		tokens = append(tokens, q+"/"+name)
	}
	return m, tokens
}

func checkNotEarly(d *Delivery) {
	var name string
	var due int64
	must(errorOf(fmt.Sscan(string(d.Body), &name, &due)))
	if time.Now().UnixNano() < due && len(d.Deaths) == 0 { // eviction does not wait for the due time
		say("early", name)
	}
}

func announced(before, after string, tokens []string, op func() error) {
	say(before, tokens...)
	err := op()
	if must(err); err == nil {
		say(after, tokens...)
	}
}

func (l *load) step(rng *rand.Rand, q *Queue) {
	m, tokens := l.message(rng, q.Name())
	var r Receipt
	enqueue := func() (err error) {
		r, err = q.Enqueue(bg, m)
		return err
	}
	switch rng.IntN(8) {
	case 0:
		other, more := l.message(rng, q.Name())
		announced("storing", "stored", append(tokens, more...), func() error { return errorOf(q.EnqueueBatch(bg, []Message{m, other})) })
	case 1:
		m, tokens = l.message(rng, "a", "b")
		announced("storing", "stored", tokens, func() error { return errorOf(l.Publish(bg, "all", m)) })
	case 2:
		announced("storing", "stored", tokens, enqueue)
		must(q.Reschedule(bg, r.ID, m.DeliverAt.Add(time.Millisecond)))
		announced("removing", "removed", tokens, func() error { return errorOf(q.Cancel(bg, r.ID)) })
	case 3:
		m.Key = tokens[0]
		announced("storing", "stored", tokens, enqueue)
		say("removing", tokens...)
		key := m.Key
		m, tokens = l.message(rng, q.Name())
		m.Key, m.Replace = key, true
		announced("storing", "stored", tokens, enqueue)
	default:
		d, err := pick(rng, q, q.Dead()).TryReceive(bg)
		if must(err); err == nil {
			l.settle(rng, q, d)
		}
	}
}

func (l *load) settle(rng *rand.Rand, q *Queue, d *Delivery) {
	checkNotEarly(d)
	switch choice := rng.IntN(5); {
	case choice == 0:
		must(d.Nack(bg, errBoom))
	case choice == 1:
		must(d.Requeue(bg, 0))
	case choice == 2 && d.Queue == q.Name():
		must(d.Reject(bg, errBoom))
	case choice == 2:
		must(q.Dead().Redrive(bg, d.ID))
	default:
		announced("removing", "removed", []string{tokenOf(d)}, func() error { return d.Ack(bg) })
	}
}

func (l *load) purgeForEver() {
	q, err := l.Queue("purged", nil)
	must(err)
	for rng := seeded(l.run); ; {
		var tokens []string
		for m, err := range q.List(bg, nil) {
			must(err)
			tokens = append(tokens, tokenOf(&m.Delivery))
		}
		announced("removing", "removed", tokens, func() error { return errorOf(q.Purge(bg)) })
		m, tokens := l.message(rng, "purged")
		announced("storing", "stored", tokens, func() error { return errorOf(q.Enqueue(bg, m)) })
	}
}

func TestMessageThatKillsTheProcessDiesAlone(t *testing.T) {
	const neighbours = 4
	if dir := os.Getenv(childDirEnv); dir != "" {
		s, err := Open(dir, nil)
		require.NoError(t, err)
		q, err := s.Lookup("q")
		require.NoError(t, err)
		testQueue{q, t}.consumeToTheEnd(bg, neighbours+1, func(_ context.Context, d *Delivery) error {
			if string(d.Body) == "poison" {
				<-time.After(20 * time.Millisecond)
				os.Exit(9)
			}
			<-time.After(60 * time.Millisecond) // long enough to be running at every crash
			return nil
		})
		require.Eventually(t, func() bool { return q.Stats().Total == 0 }, time.Minute, time.Millisecond)
		require.NoError(t, s.Close())
		return
	}
	const ms = time.Millisecond
	for _, backoff := range []Backoff{Steps(0), Linear(5*ms, 20*ms), Exponential(ms, 10*ms)} {
		f := newFixture(t)
		f.q("q", QueueConfig{MaxAttempts: 3, Backoff: backoff}).sendAll("a", "b", "poison", "c", "d")
		require.NoError(t, f.Close())
		crashes := 0
		for child(t, f.dir, 0).Run() != nil {
			crashes++
			require.LessOrEqual(t, crashes, 3)
		}
		f.reopen()
		assert.Equal(t, []string{"poison"}, f.q("q").letters().drain(), backoff)
		assert.EqualValues(t, neighbours, f.q("q").Stats().Acked)
	}
}

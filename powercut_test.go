package dueq

import (
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/disk"
)

// A powerSim watches a directory through a disk.Hook, and knows which names and
// bytes in it have been synced. So it can say what a power cut might leave.
type powerSim struct {
	t     testing.TB
	root  string
	rng   *rand.Rand
	onCut func() // called around each sync, when images are worth taking

	mu      sync.Mutex
	files   []*simFile
	durable map[string]*simFile // the names as of each directory's last sync
	hidden  string              // a file to treat as not created yet
}

type simFile struct {
	*os.File // kept open, so that its identity is never reused
	info     fs.FileInfo
	synced   []byte
}

func newPowerSim(t testing.TB, root string, seed uint64) *powerSim {
	if runtime.GOOS == "windows" {
		t.Skip("the simulation keeps deleted files open")
	}
	sim := &powerSim{t: t, root: root, rng: seeded(seed), durable: map[string]*simFile{}, onCut: func() {}}
	t.Cleanup(func() {
		for _, f := range sim.files {
			assert.NoError(t, f.Close())
		}
	})
	return sim
}

func (sim *powerSim) hook(op disk.Op, name string, do func() error) error {
	sim.mu.Lock()
	defer sim.mu.Unlock()
	rel, _ := filepath.Rel(sim.root, name)
	rel = filepath.ToSlash(rel)
	before := sim.scan()
	switch op {
	case disk.OpSync:
		sim.onCut()
		if f := before[rel]; f != nil {
			f.synced = f.content(sim.t)
		}
		return nil
	case disk.OpSyncDir:
		sim.onCut()
		inDir := func(name string, _ *simFile) bool { return path.Dir(name) == rel }
		maps.DeleteFunc(sim.durable, inDir)
		for name, f := range before {
			if inDir(name, f) {
				sim.durable[name] = f
			}
		}
		return nil
	}
	err := do()
	for created := range sim.scan() {
		if op == disk.OpWrite && before[created] == nil { // tidwall/wal has synced a segment and started the next
			sim.hidden = created
			sim.onCut()
			sim.hidden, before[rel].synced = "", before[rel].content(sim.t)
		}
	}
	if op == disk.OpRemove {
		sim.onCut()
	}
	return err
}

func (sim *powerSim) scan() map[string]*simFile {
	names := map[string]*simFile{}
	assert.NoError(sim.t, fs.WalkDir(os.DirFS(sim.root), ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || name == "." || name == sim.hidden {
			return err
		}
		info, err := d.Info()
		if err != nil {
			return err
		}
		i := slices.IndexFunc(sim.files, func(f *simFile) bool { return os.SameFile(f.info, info) })
		if i < 0 {
			f, err := os.Open(filepath.Join(sim.root, name))
			if err != nil {
				return err
			}
			i, sim.files = len(sim.files), append(sim.files, &simFile{File: f, info: info})
		}
		names[name] = sim.files[i]
		return nil
	}))
	return names
}

func (f *simFile) content(t testing.TB) []byte {
	b, err := io.ReadAll(io.NewSectionReader(f, 0, math.MaxInt64))
	assert.NoError(t, err)
	return b
}

// image returns one thing that a power cut could leave. Each unsynced create,
// rename and unlink has happened or not, independently of the others.
func (sim *powerSim) image() image {
	current, all := sim.scan(), maps.Clone(sim.durable)
	maps.Copy(all, current)
	im, dirs := image{}, map[string]bool{".": true}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		switch f := pick(sim.rng, current[name], sim.durable[name]); {
		case f == nil || !dirs[path.Dir(name)]:
		case f.info.IsDir():
			dirs[name] = true
		case path.Base(name) != reserveFile: // large, and its contents mean nothing
			im[name] = sim.tear(f.synced, f.content(sim.t))
		}
	}
	return im
}

// tear drops, zeroes, garbles or keeps the unsynced bytes, a small sector at a time.
func (sim *powerSim) tear(synced, current []byte) []byte {
	common := 0
	for common < min(len(synced), len(current)) && synced[common] == current[common] {
		common++
	}
	if common == len(current) || sim.rng.IntN(5) == 0 {
		return pick(sim.rng, synced, current)
	}
	const sector = 48
	torn := bytes.Clone(current[:pick(sim.rng, len(current), common+sim.rng.IntN(len(current)-common))])
	for at, damage := common, pick(sim.rng, 0, 0.1, 0.5); at < len(torn); at += sector {
		if part := torn[at:min(at+sector, len(torn))]; sim.rng.Float64() < damage {
			fill := pick(sim.rng, 0, 256)
			for i := range part {
				part[i] = byte(sim.rng.IntN(fill + 1))
			}
		}
	}
	return torn
}

// recovers checks that a crashed directory opens as one of the allowed states,
// and that recovery itself keeps every message.
func recovers(t testing.TB, dir string, now time.Time, allowed []string) {
	t.Helper()
	opts := Options{Logger: slog.New(slog.DiscardHandler), Now: func() time.Time { return now }, segmentSize: 1 << 10}
	noSyncs(&opts)
	got, err := dumpDir(t, dir, now)
	if allowed[0] != "" || !isAnswer(err) { // before anything is confirmed, there may be no store
		require.NoError(t, err)
	}
	if !slices.Contains(allowed, got) {
		require.Equal(t, allowed[len(allowed)-1], got, "nor is it one of %d earlier states", len(allowed)-1)
	}
	s, err := Open(dir, &opts)
	require.NoError(t, err)
	if !strings.Contains(got, " unacked ") {
		require.Equal(t, got, dump(t, s))
	}
	require.NoError(t, errorOf(s.Queue("after", nil)))
	checkInvariants(t, s)
	require.NoError(t, s.Close())
	require.NoError(t, errorOf(Verify(bg, dir)))
}

func TestPowerCuts(t *testing.T) {
	states := 0
	for seed := baseSeed(t); states < effort(1500, 100_000) && !t.Failed(); seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { states += cutPowerThroughout(t, seed) })
		})
	}
	t.Logf("%d power-cut states", states)
}

func cutPowerThroughout(t *testing.T, seed uint64) (states int) {
	type cut struct {
		image    image
		from, to int // the states that it may hold
	}
	var cuts []cut
	history, confirmed := []string{""}, 0
	sim := newPowerSim(t, t.TempDir(), seed)
	sim.onCut = func() {
		for range 3 {
			cuts = append(cuts, cut{image: sim.image(), from: confirmed, to: len(history)})
		}
	}
	w := &workload{rng: seeded(seed)}
	open := func() (err error) {
		w.Store, err = Open(filepath.Join(sim.root, "new", "store"), &Options{fs: disk.FS{Hook: sim.hook}, segmentSize: 1 << 10, Logger: slog.New(slog.DiscardHandler)})
		return err
	}
	do := func(op func() error, confirms bool) {
		if w.Store != nil {
			w.compacting.Lock() // compaction waits its turn, so that the seed decides everything
		}
		held := w.Store
		err := op()
		require.True(t, isAnswer(err), err)
		state := dump(t, w.Store)
		sim.mu.Lock()
		if history = append(history, state); confirms {
			confirmed = len(history) - 1
			cuts = append(cuts, cut{image: sim.image(), from: confirmed, to: confirmed})
		}
		sim.mu.Unlock()
		if held != nil {
			held.compacting.Unlock()
		}
		synctest.Wait()
	}
	do(open, true)
	for _, op := range w.setUp() {
		do(op, true)
	}
	for step := range 120 {
		if do(w.next()); step%50 == 49 {
			require.NoError(t, w.Close())
			w.Store, w.held = nil, nil
			do(open, true)
		}
	}
	sim.onCut = func() {}
	require.NoError(t, w.Close())

	scratch := t.TempDir()
	for _, c := range cuts {
		c.image.write(t, scratch)
		recovers(t, filepath.Join(scratch, "new", "store"), time.Now(), history[c.from:min(c.to+1, len(history))])
	}
	return len(cuts)
}

// powerCutFixture returns a fixture, and a function that opens what is certain to survive a power cut.
func powerCutFixture(t *testing.T, policy SyncPolicy) (f *fixture, worst func() *fixture) {
	sim := newPowerSim(t, t.TempDir(), 1)
	f = newFixture(t)
	require.NoError(t, f.Close())
	f.options.fs.Hook, f.options.Sync = sim.hook, policy
	f.openAt(sim.root)
	return f, func() *fixture {
		sim.mu.Lock()
		defer sim.mu.Unlock()
		im := image{}
		for name, file := range sim.durable {
			if !file.info.IsDir() && path.Dir(name) != ".." {
				im[name] = file.synced
			}
		}
		after := newFixture(t)
		require.NoError(t, after.Close())
		after.openAt(im.write(t, t.TempDir()))
		return after
	}
}

func TestSyncEveryLosesOnlyItsIntervalAndReusesNoID(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, worst := powerCutFixture(t, SyncEvery(time.Second))
		f.q("q").send("synced")
		pass(time.Second)
		lost := f.q("q").send("lost")
		after := worst()
		assert.Equal(t, []string{"synced"}, after.q("q").drain())
		assert.Greater(t, after.q("q").send("new").ID, lost.ID)

		pass(time.Second)
		assert.Equal(t, []string{"synced", "lost"}, worst().q("q").drain())
		f.q("q").send("survives a kill")
		f.options.fs.Hook = nil
		f.crash()
		assert.Len(t, f.q("q").drain(), 3)
	})
}

func TestConsumeAcksAreDurableSoonAndOnReturn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, worst := powerCutFixture(t, SyncPolicy{})
		stop := f.q("q").consume(ConsumeOptions{}, ackAll)
		f.q("q").send("a")
		pass(10 * time.Millisecond)
		assert.Zero(t, worst().q("q").Stats().Total)
		f.q("q").send("b")
		synctest.Wait()
		require.NoError(t, stop())
		assert.Zero(t, worst().q("q").Stats().Total)
	})
}

func TestWithOneAttemptNotEvenAPowerCutRunsAMessageTwice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, worst := powerCutFixture(t, SyncPolicy{})
		f.q("q", QueueConfig{MaxAttempts: 1}).send("once")
		f.q("q").expect("once")
		worst().q("q").letters().expect("once")
	})
}

package dueq

import (
	"archive/tar"
	"bytes"
	"context"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(b []byte) (int, error) { return w(b) }

func TestBackupIsOneInstantOfABusyStore(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		w := &workload{Store: f.Store, rng: seeded(baseSeed(t))}
		work := func(steps int) {
			for range steps {
				op, _ := w.next()
				require.True(t, isAnswer(op()))
				synctest.Wait()
			}
		}
		for _, op := range w.setUp() {
			require.NoError(t, op())
		}
		work(200)
		want := dump(t, f.Store)
		var archive bytes.Buffer
		require.NoError(t, f.Backup(bg, writerFunc(func(b []byte) (int, error) {
			work(20)
			return archive.Write(b)
		})))

		dir := filepath.Join(t.TempDir(), "a", "b")
		require.NoError(t, Restore(bg, &archive, dir))
		recovers(t, dir, time.Now(), []string{want})
		synctest.Wait()
		assert.Less(t, f.logBytes, int64(20<<10), "compaction has caught up")
	}, smallSegments, noSyncs)
}

func TestBadBackupRestoresNothing(t *testing.T) {
	f := newFixture(t)
	f.q("q").send("precious")
	var good, hostile bytes.Buffer
	require.NoError(t, f.Backup(bg, &good))
	w := tar.NewWriter(&hostile)
	require.NoError(t, w.WriteHeader(&tar.Header{Name: logDir + "/../../" + segmentName(1)}))
	require.NoError(t, w.Close())

	parent := t.TempDir()
	refused := func(archive []byte, kind error) {
		t.Helper()
		require.ErrorIs(t, Restore(bg, bytes.NewReader(archive), filepath.Join(parent, "store")), kind)
		left, err := os.ReadDir(parent)
		require.NoError(t, err)
		assert.Empty(t, left)
	}
	for end := 0; end < bytes.Index(good.Bytes(), []byte(checkpointMagic))+100; end += 50 {
		refused(good.Bytes()[:end], ErrInvalid)
	}
	refused(hostile.Bytes(), ErrInvalid)
	require.ErrorIs(t, Restore(bg, &good, f.dir), ErrInvalid, "it never overwrites")
}

func TestDamagedBackupRestoresWhatCanBeRead(t *testing.T) {
	f := newFixture(t)
	f.q("q").sendAll("precious", "victim")
	var archive bytes.Buffer
	require.NoError(t, f.Backup(bg, &archive))
	require.NoError(t, f.Close())

	volume := t.TempDir()
	require.NoError(t, os.Mkdir(filepath.Join(volume, "lost+found"), 0o700))
	before, err := os.Stat(volume)
	require.NoError(t, err)
	require.ErrorIs(t, Restore(bg, bytes.NewReader(bytes.Replace(archive.Bytes(), []byte("victim"), []byte("Victim"), 1)), volume), ErrCorrupt)
	after, err := os.Stat(volume)
	require.NoError(t, err)
	assert.True(t, os.SameFile(before, after), "it could be a mount point")
	f.openAt(volume)
	assert.Equal(t, []string{"precious"}, f.q("q").drain())
	assert.EqualValues(t, 1, f.q("q").Dead().Stats().DeadLetters.Corrupt)
}

func TestBackupStopsWithItsContextOrWriter(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(bg)
	require.ErrorIs(t, f.Backup(ctx, writerFunc(func(b []byte) (int, error) {
		cancel()
		return len(b), nil
	})), context.Canceled)
	require.ErrorIs(t, f.Backup(bg, writerFunc(func([]byte) (int, error) { return 0, errBoom })), errBoom)
}

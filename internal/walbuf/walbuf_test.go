package walbuf

import (
	"bytes"
	"runtime/debug"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/wal"
)

const segmentSize = 1000

// A testLog checks at the end of its test that the files hold what was written.
type testLog struct {
	Writer
	t       *testing.T
	log     *wal.Log
	entries [][]byte
}

func newLog(t *testing.T) *testLog {
	percent := debug.SetGCPercent(-1) // a collection may take the spare
	t.Cleanup(func() { debug.SetGCPercent(percent) })
	dir, opts := t.TempDir(), wal.Options{NoSync: true, SegmentSize: segmentSize}
	log, err := wal.Open(dir, &opts)
	require.NoError(t, err)
	l := &testLog{t: t, log: log}
	t.Cleanup(func() {
		require.NoError(t, log.Close())
		reopened, err := wal.Open(dir, &opts)
		require.NoError(t, err)
		for i, want := range l.entries {
			got, err := reopened.Read(uint64(i + 1))
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
		require.NoError(t, reopened.Close())
	})
	return l
}

func (l *testLog) add(size int) {
	entry := bytes.Repeat([]byte{byte(len(l.entries))}, size)
	l.entries = append(l.entries, entry)
	require.NoError(l.t, l.Write(l.log, segmentSize, uint64(len(l.entries)), entry))
}

// This fails, and nothing else does, if a release of the library has changed its fields.
func TestSegmentsShareOneBuffer(t *testing.T) {
	l, buffers := newLog(t), map[*byte]bool{}
	require.NotNil(t, tailOf(l.log))
	for i := range 200 {
		l.add(99)
		if tail := *tailOf(l.log); i >= 10 && len(tail) > 0 {
			buffers[&tail[0]] = true
		}
	}
	assert.Len(t, buffers, 1)
}

func TestOutsizeBufferIsNotKept(t *testing.T) {
	l := newLog(t)
	l.add(100 * segmentSize)
	l.add(1)
	assert.Less(t, cap(*tailOf(l.log)), segmentSize)
}

func TestWritingNeedsNoAccessToTheBuffer(t *testing.T) {
	found := segmentsField
	segmentsField = nil
	defer func() { segmentsField = found }()
	l := newLog(t)
	for range 50 {
		l.add(99)
	}
	assert.Nil(t, tailOf(l.log))
}

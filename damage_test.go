package dueq

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tidwall/wal"
)

func (im image) segments() (names []string) {
	for name := range im {
		if _, ok := parseSegmentName(path.Base(name)); ok {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (im image) newest() string { return slices.Max(im.segments()) }

// with returns a copy in which one file has other contents, or is missing if they are nil.
func (im image) with(name string, content []byte) image {
	other := maps.Clone(im)
	if other[name] = content; content == nil {
		delete(other, name)
	}
	return other
}

func flipped(b []byte, at int, bits byte) []byte {
	b = bytes.Clone(b)
	b[at] ^= bits
	return b
}

// flipText damages the one place that holds text.
func (im image) flipText(t testing.TB, text string) image {
	for name, content := range im {
		if at := bytes.Index(content, []byte(text)); at >= 0 {
			return im.with(name, flipped(content, at, 1))
		}
	}
	require.Fail(t, "not stored", text)
	return nil
}

// Bodies are read by offset, behind the library's back.
func TestLogLayoutIsTidwallWals(t *testing.T) {
	dir := t.TempDir()
	log, err := wal.Open(dir, &wal.Options{NoSync: true, SegmentSize: 1 << 30})
	require.NoError(t, err)
	var want []byte
	sizes := []int{frameHeaderSize, 127, 128, 129, 130, 131, 16384, 16385, 16386, 16387, 1<<21 + 2, 1<<21 + 3}
	for i, size := range sizes {
		buf := endFrame(append(beginFrame(nil), make([]byte, size-frameHeaderSize)...))
		sealFrame(buf, 7, int64(len(want)), 0)
		f, ok := parseFrame(buf)
		require.True(t, ok && f.size() == len(buf), size)
		require.NoError(t, log.Write(uint64(i+1), buf[lengthWidth(len(buf)):]))
		want = append(want, buf...)
	}
	require.NoError(t, log.Close())
	assert.True(t, bytes.Equal(want, readImage(t, dir)[segmentName(1)]))
}

func TestLastCommitCutAtEveryByte(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("q").send("confirmed")
		start := len(readImage(t, f.dir)[path.Join(logDir, segmentName(1))])
		f.q("q").sendAll("torn 1", "torn 2")
		im := readImage(t, f.crashImage()).with(reserveFile, nil)
		whole, scratch := im[im.newest()], t.TempDir()
		for end := start + 1; end < len(whole); end++ {
			for _, content := range [][]byte{whole[:end], flipped(whole, end, 0x80), append(whole[:end:end], make([]byte, 4096)...)} {
				f.openAt(im.with(im.newest(), content).write(t, scratch))
				if bytes.HasPrefix(content, whole) { // the bytes that were cut were zeros
					assert.Len(t, f.q("q").listed(nil), 3)
				} else {
					assert.Equal(t, []string{"confirmed"}, f.q("q").listed(nil))
					assert.Contains(t, slices.Collect(maps.Values(readImage(t, scratch))), content[start:], "kept aside")
				}
				assert.Greater(t, f.q("q").send("new").ID, ID(3))
				require.NoError(t, f.Close())
			}
		}
		assert.Contains(t, f.logged.String(), "torn tail")
	}, noSyncs)
}

// smallStore returns the files of a store with a few segments on both sides of
// its checkpoint, and what it holds.
func smallStore(t *testing.T, closed bool) (image, string) {
	f := newFixture(t, noSyncs, func(o *Options) { o.segmentSize = 300 })
	for i := range 8 {
		f.q("q").send(fmt.Sprint("message ", i), Message{Key: fmt.Sprint("key ", i), Headers: map[string]string{"n": "v"}})
		switch i {
		case 1, 6:
			require.NoError(t, f.q("q").expect(fmt.Sprint("message ", i/3)).Ack(bg))
		case 3:
			require.NoError(t, f.q("q").expect("message 1").Reject(bg, errBoom))
			f.reopen()
		}
	}
	require.NoError(t, f.DeclareExchange(bg, "the last commit", Direct))
	want := dump(t, f.Store)
	dir := f.dir
	if image := f.crashImage(); !closed {
		dir = image
	}
	return readImage(t, dir).with(reserveFile, nil), want
}

// survives checks that damage ends as whole data, a named error or corrupt dead
// letters, and that Verify and Repair tell the truth about it.
func survives(t *testing.T, im image, scratch, want string) {
	t.Helper()
	dir, repaired := im.write(t, filepath.Join(scratch, "damaged")), filepath.Join(scratch, "repaired")
	report, verifyErr := Verify(bg, dir)
	if verifyErr == nil {
		got, err := dumpDir(t, dir, time.Now())
		require.NoError(t, err)
		if report.TornBytes > 0 || len(im[im.newest()]) == 0 {
			want, _, _ = strings.Cut(want, "exchange") // the last commit
		}
		require.Equal(t, want, got)
		return
	}
	require.ErrorIs(t, verifyErr, ErrCorrupt)
	require.NotEmpty(t, report.Problems[0].File)

	require.NoError(t, os.RemoveAll(repaired))
	report, err := Repair(bg, dir, repaired)
	require.NoError(t, err)
	require.Equal(t, im.with(lockFile, nil), readImage(t, dir).with(lockFile, nil), "Verify and Repair change nothing")
	require.NoError(t, errorOf(Verify(bg, repaired)))
	got, err := dumpDir(t, repaired, time.Now())
	require.NoError(t, err)
	require.True(t, got == want || len(report.Problems) > 0, "a loss is reported")
	deliversNothingWrong(t, repaired, -1)
	deliversNothingWrong(t, dir, 6)
}

// deliversNothingWrong drains a small store, which must have so many messages, whole or corrupt, if it opens.
func deliversNothingWrong(t *testing.T, dir string, messages int) {
	t.Helper()
	opts := Options{Logger: slog.New(slog.DiscardHandler)}
	noSyncs(&opts)
	s, err := Open(dir, &opts)
	if damage, ok := errors.AsType[*CorruptError](err); ok && messages >= 0 {
		require.ErrorContains(t, err, fmt.Sprint(damage.File, " at offset ", damage.Offset))
		require.ErrorContains(t, err, "Repair")
		return
	}
	require.NoError(t, err)
	seen := 0
	for _, q := range withDead(s.Queues()) {
		for d, err := q.TryReceive(bg); !errors.Is(err, ErrEmpty); d, err = q.TryReceive(bg) {
			require.NoError(t, err)
			if seen++; len(d.Deaths) == 0 || d.Deaths[0].Reason != Corrupt {
				require.Equal(t, []string{fmt.Sprint("message ", d.ID-1), fmt.Sprint("key ", d.ID-1), "v"}, []string{string(d.Body), d.Key, d.Headers["n"]})
			}
			require.Contains(t, []string{"", fmt.Sprint("message ", d.ID-1)}, string(d.Body))
		}
	}
	require.True(t, messages < 0 || seen == messages, "%d messages", seen)
	require.NoError(t, s.Close())
	require.NoError(t, errorOf(Verify(bg, dir)), "the damage has been dealt with")
}

func TestEveryByteChanged(t *testing.T) {
	stride := 20 / effort(20, 20) // 1, unless -short
	for _, closed := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			im, want := smallStore(t, closed)
			rng, scratch := seeded(baseSeed(t)), t.TempDir()
			for _, name := range slices.Sorted(maps.Keys(im)) {
				for at := 0; at < len(im[name]); at += stride {
					survives(t, im.with(name, flipped(im[name], at, byte(1+rng.IntN(255)))), scratch, want)
				}
			}
		})
	}
}

func TestMissingShortOrRepeatedFiles(t *testing.T) {
	for _, closed := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			im, want := smallStore(t, closed)
			scratch := t.TempDir()
			require.Greater(t, len(im.segments()), 3)
			for name, content := range im {
				survives(t, im.with(name, nil), scratch, want)
				if closed || name != im.newest() { // or it would be a torn tail
					for end := 0; end < len(content); end += 7 {
						survives(t, im.with(name, content[:end]), scratch, want)
					}
				}
			}
			for _, name := range im.segments() {
				for _, other := range append(im.segments(), path.Join(logDir, segmentName(999))) {
					if len(im[name]) > 0 {
						survives(t, im.with(other, im[name]), scratch, want)
					}
				}
			}
		})
	}
}

func TestLastCommitBeforeACleanCloseIsProtected(t *testing.T) {
	f := newFixture(t)
	f.q("q").send("precious")
	require.NoError(t, f.Close())
	_, err := Open(readImage(t, f.dir).flipText(t, "precious").write(t, t.TempDir()), nil)
	require.ErrorIs(t, err, ErrCorrupt)
}

func TestDamagedMessageBecomesADeadLetterAndDeliveryGoesOn(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{DeadLetter: Discard})
		q.send("bad body", Message{Key: "order 7"})
		q.send("good body", Message{Key: "bad envelope"})
		q.send("expires", Message{Key: "unreadable", TTL: time.Minute, Delay: time.Second})
		q.send("fine")
		damaged := readImage(t, f.dir).flipText(t, "bad body").flipText(t, "bad envelope").flipText(t, "unreadable")
		require.NoError(t, os.WriteFile(filepath.Join(f.dir, damaged.newest()), damaged[damaged.newest()], 0))

		assert.Equal(t, []string{"fine"}, q.drain())
		pass(time.Hour)
		f.crash()
		dead := f.q("q").letters()
		d := dead.expect("")
		assert.Equal(t, []any{"order 7", Corrupt}, []any{d.Key, d.Deaths[0].Reason})
		assert.Contains(t, d.Deaths[0].Cause, "at offset")
		require.ErrorIs(t, dead.Redrive(bg, d.ID), ErrCorrupt)
		assert.Equal(t, []string{"good body", "expires"}, dead.listed(&ListOptions{State: Ready, Reason: Corrupt}))
	})
}

func TestRepairKeepsTheNeighboursOfADamagedMessage(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		f.q("q").send("before")
		f.q("q").sendAll("neighbour", "victim")
		f.q("q").send("after")
		damaged := readImage(t, f.crashImage()).flipText(t, "victim").write(t, t.TempDir())
		repaired := filepath.Join(t.TempDir(), "repaired")
		report, err := Repair(bg, damaged, repaired)
		require.NoError(t, err)
		assert.Equal(t, []any{2, []ID{2, 3}}, []any{report.Messages, report.Damaged})
		require.ErrorIs(t, errorOf(Repair(bg, damaged, repaired)), ErrInvalid, "it is not empty")

		f.openAt(repaired)
		q := f.q("q")
		require.NoError(t, q.Dead().Redrive(bg, 2), "its content is whole")
		require.ErrorIs(t, q.Dead().Redrive(bg, 3), ErrCorrupt)
		assert.Equal(t, []string{"before", "after", "neighbour"}, q.drain())
		assert.Greater(t, q.send("new").ID, ID(4))
	})
}

func TestRepairRebuildsALostCheckpointFromTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		im, want := smallStore(t, true)
		repaired := filepath.Join(t.TempDir(), "repaired")
		report, err := Repair(bg, im.with(checkpointFile, nil).write(t, t.TempDir()), repaired)
		require.NoError(t, err)
		assert.Empty(t, report.Damaged)
		got, err := dumpDir(t, repaired, time.Now())
		require.NoError(t, err)
		assert.Equal(t, want, got)
	})
}

func TestNewerFormatIsRefused(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		im, _ := smallStore(t, true)
		im = im.with(checkpointFile, append(checkpointHeader(formatVersion+1), im[checkpointFile][checkpointHeaderSize:]...))
		dir := im.write(t, t.TempDir())
		require.ErrorIs(t, errorOf(Open(dir, nil)), ErrVersion)
		require.ErrorIs(t, errorOf(Verify(bg, dir)), ErrVersion)
		require.ErrorIs(t, errorOf(Repair(bg, dir, filepath.Join(t.TempDir(), "new"))), ErrVersion)
		assert.Equal(t, im, readImage(t, dir))
	})
}

func TestPaddingAheadOfTheLogIsNoTornTail(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		for f.log.newest.size < longestStretch {
			f.q("q").send(strings.Repeat("x", 10_000))
		}
		want, name := dump(t, f.Store), path.Join(logDir, segmentName(1))
		require.Len(t, readImage(t, f.dir)[name], 2*longestStretch)
		f.crash()
		assert.Equal(t, want, dump(t, f.Store))
		f.q("q").send("goes right behind the last commit")
		f.reopen()
		assert.Len(t, readImage(t, f.dir)[name], int(f.log.newest.size))
		assert.Empty(t, f.logged.String())
	}, noSyncs)
}

func TestRepairOfAReplacementForARememberedKey(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q := f.q("q", QueueConfig{DedupWindow: time.Hour})
		q.send("acked", Message{Key: "k"})
		q.drain()
		q.send("victim", Message{Key: "k", Replace: true})
		q.send("after")
		report, err := Repair(bg, readImage(t, f.crashImage()).flipText(t, "victim").write(t, t.TempDir()), t.TempDir())
		require.NoError(t, err)
		assert.Equal(t, []ID{2}, report.Damaged)
	})
}

package dueq

import (
	"bufio"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/disk"
)

func execute(command ...string) error {
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", command[0], err, output)
	}
	return nil
}

// orSkip skips a test that this machine cannot run, unless DUEQ_NO_SKIP forbids that.
func orSkip(t *testing.T, err error) {
	t.Helper()
	if err != nil && os.Getenv("DUEQ_NO_SKIP") == "" {
		t.Skipf("this test needs root, to mount a file system: %v", err)
	}
	require.NoError(t, err)
}

// mount mounts a file system on a new directory for the rest of the test.
func mount(t *testing.T, args ...string) string {
	t.Helper()
	dir := t.TempDir()
	orSkip(t, execute(append(append([]string{"mount"}, args...), dir)...))
	t.Cleanup(func() { assert.NoError(t, execute("umount", dir)) })
	return dir
}

// The image file has only what ext4 has sent to its device, so a copy of it is the disk after a power cut.
func TestPowerCutOnExt4(t *testing.T) {
	if dir := os.Getenv(childDirEnv); dir != "" {
		runLoad(t, dir, baseSeed(t))
	}
	for round := range effort(2, 20) {
		scratch, l := t.TempDir(), newLedger()
		live, cut := filepath.Join(scratch, "live.img"), filepath.Join(scratch, "cut.img")
		orSkip(t, execute("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", live, "32M"))
		cmd := child(t, filepath.Join(mount(t, "-o", "loop,commit=600", live), "store"), 4*uint64(round)+1)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		var said strings.Builder
		lines := bufio.NewScanner(stdout)
		for n := 0; lines.Scan(); n++ {
			if said.WriteString(lines.Text() + "\n"); n == 3000+1000*round {
				require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
				require.NoError(t, errorOf(syscall.Wait4(cmd.Process.Pid, nil, syscall.WUNTRACED, nil)))
				require.NoError(t, execute("cp", live, cut))
				require.NoError(t, cmd.Process.Kill())
			}
		}
		require.Error(t, cmd.Wait())

		dir := filepath.Join(mount(t, "-o", "loop", cut), "store")
		l.read(t, said.String())
		l.audit(t, dir)
		assert.Positive(t, l.removed)
		require.NoError(t, errorOf(Verify(bg, dir)))
		s, err := Open(dir, &Options{Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		require.NoError(t, s.Close())
	}
}

// onTmpfs returns a fixture on a small disk of its own.
func onTmpfs(t *testing.T, size string) *fixture {
	dir := mount(t, "-t", "tmpfs", "-o", "size="+size, "tmpfs")
	f := newFixture(t)
	require.NoError(t, f.Close())
	f.openAt(filepath.Join(dir, "store"))
	return f
}

// fillDisk takes all the free space, as another program might, until the result is called.
func fillDisk(t *testing.T, dir string) (free func()) {
	filler, err := os.CreateTemp(filepath.Dir(dir), "filler")
	require.NoError(t, err)
	for err == nil {
		_, err = filler.Write(make([]byte, 4096))
	}
	require.True(t, disk.IsFull(err), err)
	require.NoError(t, filler.Close())
	return func() { require.NoError(t, os.Remove(filler.Name())) }
}

// fillQueue enqueues until the disk is full, and returns what was confirmed.
func fillQueue(q testQueue, size int, m func(i int) Message) (receipts []Receipt) {
	for {
		batch := make([]Message, 1+min(20, 20_000/size))
		for i := range batch {
			batch[i] = m(len(receipts) + i)
			batch[i].Body = make([]byte, size)
		}
		more, err := q.EnqueueBatch(bg, batch)
		if err != nil {
			require.ErrorIs(q.t, err, ErrDiskFull)
			return receipts
		}
		receipts = append(receipts, more...)
	}
}

func TestFullDiskDrainsAndCarriesOn(t *testing.T) {
	for _, c := range []struct {
		disk string
		body int
	}{{"1m", 16}, {"3m", 300}, {"16m", 2000}, {"40m", 1 << 20}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			f := onTmpfs(t, c.disk)
			for round := range 3 {
				stored := len(fillQueue(f.q("q"), c.body, func(int) Message { return Message{} }))
				require.Greater(t, stored, 10)
				free := fillDisk(t, f.dir)
				if round == 1 {
					f.reopen()
				}
				// Compaction may have freed a little since.
				stored += len(fillQueue(f.q("q"), c.body+spareBytes, func(int) Message { return Message{} }))
				require.Len(t, f.q("q").drain(), stored)
				f.q("q").send("the space that it freed is enough")
				f.q("q").drain()
				free()
			}
		})
	}
}

func TestFullDiskCompactsAroundScatteredSurvivors(t *testing.T) {
	f := onTmpfs(t, "24m")
	q := f.q("q")
	receipts := fillQueue(q, 1000, func(i int) Message { return Message{Delay: time.Hour, Key: fmt.Sprint(i)} })
	fillDisk(t, f.dir)
	survivors := 0
	for _, i := range seeded(baseSeed(t)).Perm(len(receipts)) {
		if i%10 == 0 {
			survivors++
		} else {
			require.NoError(t, errorOf(q.Cancel(bg, receipts[i].ID)))
		}
	}
	assert.Greater(t, len(fillQueue(f.q("next"), 1000, func(int) Message { return Message{} })), len(receipts)/2)
	f.reopen()
	assert.Len(t, f.q("q").listed(nil), survivors)
}

func TestDiskThatSomebodyElseFillsAndFrees(t *testing.T) {
	f := onTmpfs(t, "8m")
	f.q("q").sendAll("in flight", "waiting")
	f.q("q").expect("in flight")
	crashed := readImage(t, f.dir)
	require.NoError(t, f.Close())
	crashed.with(crashed.newest(), append(crashed[crashed.newest()], "a torn tail"...)).write(t, f.dir)
	free := fillDisk(t, f.dir)

	f.openAt(f.dir)
	q, large := f.q("q"), Message{Body: make([]byte, 10_000)}
	require.ErrorIs(t, errorOf(q.Enqueue(bg, large)), ErrDiskFull)
	assert.Equal(t, []string{"in flight", "waiting"}, q.drain())
	free()
	require.NoError(t, errorOf(q.Enqueue(bg, large)))
}

func TestRetriesAndExpiriesCannotUseUpTheRoomForDraining(t *testing.T) {
	for name, churn := range map[string]func(*fixture, testQueue){
		"retries": func(_ *fixture, q testQueue) {
			for range q.Stats().Total {
				d, err := q.TryReceive(bg)
				require.NoError(t, err)
				if err := d.Nack(bg, RetryAfter(nil, time.Nanosecond)); err != nil {
					require.ErrorIs(t, err, ErrDiskFull)
					return
				}
			}
		},
		"expiries": func(f *fixture, q testQueue) {
			f.stepClock(2 * time.Hour)
			require.Eventually(t, func() bool { return q.Stats().Total == 0 || f.tight.Load() }, time.Minute, time.Millisecond)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := onTmpfs(t, "4m")
			stored := len(fillQueue(f.q("q"), 16, func(int) Message { return Message{TTL: time.Hour, Headers: headers} }))
			fillDisk(t, f.dir)
			for range 8 { // a restart must not forget that room is short
				churn(f, f.q("q"))
				f.reopen()
			}
			drained := 0
			require.Eventually(t, func() bool {
				for _, q := range withDead(f.Queues()) {
					for d, err := q.TryReceive(bg); err == nil && d.Ack(bg) == nil; d, err = q.TryReceive(bg) {
						drained++
					}
				}
				return drained == stored
			}, time.Minute, time.Millisecond)
		})
	}
}

func TestFirstCheckpointOfAFullDiskLeavesRoomForDeaths(t *testing.T) {
	f := onTmpfs(t, "16m")
	f.q("q").sendAll(make([]string, 100_000)...)
	fillDisk(t, f.dir)
	f.reopen()
	require.NoError(t, f.q("q").expect("").Reject(bg, nil))
}

func TestOneCommitOfLargeDeathsCannotUseUpTheRoomForDraining(t *testing.T) {
	f := onTmpfs(t, "16m")
	large := Message{TTL: time.Hour, Headers: map[string]string{"large": strings.Repeat("x", 20_000)}}
	require.NoError(t, errorOf(f.q("q").EnqueueBatch(bg, slices.Repeat([]Message{large}, 200))))
	fillDisk(t, f.dir)
	f.stepClock(2 * time.Hour)
	require.Eventually(t, func() bool { return f.q("q").Stats().Total < 200 && f.tight.Load() }, 10*time.Second, time.Millisecond)
	f.reopen()
	require.NoError(t, errorOf(f.q("q").Purge(bg)))
	assert.NotEmpty(t, f.q("q").letters().drain())
	require.Eventually(t, func() bool { return errorOf(f.q("q").Enqueue(bg, large)) == nil }, 10*time.Second, time.Millisecond)
}

func TestFullDiskReclaimsGarbageThatWasNotWorthItBefore(t *testing.T) {
	f := onTmpfs(t, "90m")
	q := f.q("q")
	for i := range 600 {
		if id := q.send(strings.Repeat("x", 100_000), Message{Delay: time.Hour}).ID; i%5 > 0 {
			require.NoError(t, errorOf(q.Cancel(bg, id)))
		}
	}
	require.NoError(t, f.compact(false))
	fillDisk(t, f.dir)
	q.send(strings.Repeat("x", 1<<20))
}

package dueq

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/disk"
)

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

// expireWhatFits moves the clock past every TTL, and waits until the scheduler has finished or given up.
func (f *fixture) expireWhatFits(q testQueue) {
	failures := func() int { return strings.Count(f.logged.String(), "timed work failed") }
	before := failures()
	f.stepClock(2 * time.Hour)
	require.Eventually(f.t, func() bool { return q.Stats().Total == 0 || failures() > before }, time.Minute, time.Millisecond)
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
		"expiries": (*fixture).expireWhatFits,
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

// withLargeEnvelopes returns messages whose deaths write a lot.
func withLargeEnvelopes(n int) []Message {
	return slices.Repeat([]Message{{TTL: time.Hour, Headers: map[string]string{"large": strings.Repeat("x", 60_000)}}}, n)
}

func TestFullDiskDeliversPastExpiredMessagesThatItCannotBury(t *testing.T) {
	f := onTmpfs(t, "16m")
	q := f.q("q")
	require.NoError(t, errorOf(q.EnqueueBatch(bg, withLargeEnvelopes(20))))
	require.NoError(t, errorOf(q.EnqueueBatch(bg, slices.Repeat([]Message{{TTL: time.Hour}}, 3*stepSize))))
	q.sendAll("a", "b")
	free := fillDisk(t, f.dir)
	f.expireWhatFits(q)
	require.Eventually(t, func() bool { return q.letters().Stats().Total > 0 }, 10*time.Second, time.Millisecond, "those that fit are buried")

	fillDisk(t, f.dir) // with whatever the reserve has let go of
	a := q.expect("a")
	require.NoError(t, q.expect("b").Ack(bg))
	q.expectEmpty()
	free()
	require.NoError(t, a.Requeue(bg, 0))
	require.NoError(t, q.expect("a").Ack(bg))
	require.Eventually(t, func() bool { return q.letters().Stats().Total == 20+3*stepSize }, 10*time.Second, time.Millisecond)
}

func TestDeathsRightAfterTheDiskFillsLeaveTheFloorAlone(t *testing.T) {
	f := onTmpfs(t, "16m")
	q := f.q("q")
	require.NoError(t, errorOf(q.EnqueueBatch(bg, withLargeEnvelopes(35))))
	q.send("alive")
	q.send(strings.Repeat("x", 4<<20)) // so that all the deaths fit in the reserve, but not above its floor
	f.addBackups(+1)                   // and nothing is reclaimed
	fillDisk(t, f.dir)
	f.noteFull(syscall.ENOSPC) // as a checkpoint would, with no write to the log after it
	f.stepClock(2 * time.Hour)
	q.expect("alive")
	assert.Less(t, q.letters().Stats().Total, 35)
}

func TestRefusedDeathsTakeNoAckDownWithThem(t *testing.T) {
	f := onTmpfs(t, "16m")
	large, small := f.q("large"), f.q("small")
	require.NoError(t, errorOf(large.EnqueueBatch(bg, withLargeEnvelopes(30))))
	small.sendAll(make([]string, 200)...)
	fillDisk(t, f.dir)
	var refused []*Delivery
	for len(refused) < 8 {
		if d := large.expect(""); d.Reject(bg, nil) != nil {
			refused = append(refused, d)
		}
	}
	var drained atomic.Bool
	var insisting sync.WaitGroup
	for _, d := range refused {
		insisting.Go(func() {
			for !drained.Load() && errors.Is(d.Reject(bg, nil), ErrDiskFull) {
				runtime.Gosched()
			}
		})
	}
	defer insisting.Wait()
	defer drained.Store(true)
	assert.Len(t, small.drain(), 200)
}

func TestRestartsGiveNoneOfTheReserveAway(t *testing.T) {
	f := onTmpfs(t, "16m")
	f.q("q").sendAll(make([]string, 100_000)...)
	for range 4 {
		fillDisk(t, f.dir)
		require.NoError(t, f.q("q").expect("").Ack(bg))
		f.reopen()
	}
}

func TestFullDiskCompactsOnceThereIsRoomToMove(t *testing.T) {
	f := onTmpfs(t, "64m")
	q, other := f.q("q"), filepath.Join(filepath.Dir(f.dir), "other")
	require.NoError(t, os.WriteFile(other, make([]byte, 3<<20), disk.FilePerm))
	f.addBackups(+1) // which keeps the garbage
	for i := range 400 {
		if id := q.send(strings.Repeat("x", 100_000), Message{Delay: time.Hour}).ID; i%2 == 0 {
			require.NoError(t, errorOf(q.Cancel(bg, id)))
		}
	}
	require.NoError(t, f.reserve.Shrink(1<<20))
	fillDisk(t, f.dir)
	f.addBackups(-1)
	m := Message{Body: make([]byte, 300_000)}
	require.ErrorIs(t, errorOf(q.Enqueue(bg, m)), ErrDiskFull)
	require.NoError(t, os.Remove(other))
	require.NoError(t, errorOf(q.Enqueue(bg, m)))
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

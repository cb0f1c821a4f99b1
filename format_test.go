package dueq

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var writeFormat = flag.Bool("write-format", false, "write the sample store of the current format version, if there is none")

// sampleTime is when the sample stores were left.
var sampleTime = time.Date(2000, 1, 1, 0, 1, 0, 0, time.UTC)

// Every release keeps this test, and every directory that it reads.
func TestEveryReleasedFormatOpensWhole(t *testing.T) {
	for version := 1; version <= formatVersion; version++ {
		sample := fmt.Sprintf("testdata/format/v%d", version)
		if _, err := os.Stat(sample); err != nil && *writeFormat {
			synctest.Test(t, func(t *testing.T) { writeSample(t, sample) })
		}
		want, err := os.ReadFile(sample + ".txt")
		require.NoError(t, err)
		im := readImage(t, sample)
		recovers(t, im.write(t, t.TempDir()), sampleTime, []string{string(want)})

		inBubble(t, func(t *testing.T, f *fixture) { // what a listing does not show
			require.NoError(t, f.Close())
			pass(time.Until(sampleTime))
			f.openAt(im.write(t, t.TempDir()))
			for _, part := range []string{"checkpoint", "log"} {
				q := f.q(part)
				assert.True(t, q.send("", Message{Key: "acked"}).Duplicate)
				assert.True(t, q.send("", Message{Key: "replaced"}).Duplicate)
				assert.Equal(t, []string{"crashed", "plain", "replacement"}, q.listed(&ListOptions{State: Ready}))
				assert.Equal(t, []string{part}, f.routedTo(part+" topic", "a.b"))
			}
			assert.Greater(t, f.q("log").send("new").ID, ID(100))
		})
	}
}

func TestTheSampleHasEveryRecordKind(t *testing.T) {
	im, seen := readImage(t, fmt.Sprintf("testdata/format/v%d", formatVersion)), map[recordKind]bool{}
	for rest := im[im.newest()]; len(rest) > 0; {
		f, ok := parseFrame(rest)
		require.True(t, ok)
		require.NoError(t, decodeRecords(f.records, func(r *record) error {
			seen[r.kind] = true
			return nil
		}))
		rest = rest[f.size():]
	}
	assert.Len(t, seen, int(recordUnbind)+1)
}

// writeSample does everything twice: once before a checkpoint, and once in the log after it.
func writeSample(t *testing.T, sample string) {
	f := newFixture(t)
	for _, part := range []string{"checkpoint", "log"} {
		q := f.q(part, QueueConfig{
			MaxLength: 100, MaxBytes: 1 << 20, Overflow: RejectPublishDLX, TTL: 24 * time.Hour, MaxAttempts: 3,
			Backoff: Linear(time.Hour, 2*time.Hour), AckTimeout: Unlimited, DedupWindow: time.Hour,
		})
		q.send("purged")
		require.NoError(t, errorOf(q.Purge(bg)))
		q.send("acked", Message{Key: "acked"})
		q.drain()
		q.sendAll("retried", "second to die", "first to die")
		require.NoError(t, q.expect("retried").Nack(bg, nil))
		second := q.expect("second to die")
		require.NoError(t, q.expect("first to die").Reject(bg, errBoom))
		require.NoError(t, second.Reject(bg, nil))
		q.send("expired", Message{TTL: time.Second})
		pass(30 * time.Second)
		q.send("crashed")
		q.send("replaced in flight", Message{Key: "replaced"})
		q.expect("crashed")
		q.expect("replaced in flight")
		q.send("plain")
		q.send("replacement", Message{Key: "replaced", Replace: true})

		f.bind(part+" topic", Topic, part, "a.*")
		f.bind(part+" topic", Topic, part, "unbound")
		require.NoError(t, f.Unbind(bg, Binding{part + " topic", part, "unbound"}))
		require.NoError(t, errorOf(f.Publish(bg, part+" topic", Message{
			Body: []byte("\x00\xff"), Headers: map[string]string{"h": "é"}, RoutingKey: "a.b", Key: "k", Delay: time.Hour, TTL: time.Minute,
		})))
		require.NoError(t, f.q(part+" paused", QueueConfig{DeadLetter: Route{part + " topic", "a.dead"}}).Pause(bg))
		f.bind("deleted", Direct, "deleted", "")
		require.NoError(t, f.DeleteExchange(bg, "deleted"))
		require.NoError(t, f.DeleteQueue(bg, "deleted"))
		if synctest.Wait(); part == "checkpoint" {
			compactEverything(t, f.Store)
		}
	}
	require.NoError(t, f.transact(confirmed, func(tx *txn) error {
		tx.record(&record{kind: recordPad})
		tx.record(&record{kind: recordIDs, entry: entry{id: 1000}})
		return nil
	}))
	require.NoError(t, os.MkdirAll(filepath.Dir(sample), 0o755))
	require.NoError(t, os.WriteFile(sample+".txt", []byte(dump(t, f.Store)), 0o644))
	readImage(t, f.crashImage()).with(reserveFile, nil).with(lockFile, nil).write(t, sample)
}

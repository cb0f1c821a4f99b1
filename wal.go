package dueq

import (
	"errors"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"github.com/tidwall/wal"

	"github.com/dueq/dueq/internal/disk"
	"github.com/dueq/dueq/internal/walbuf"
)

// commitLog appends commits through tidwall/wal, one entry each, and supplies
// what the library leaves out: it syncs the directory, takes back a failed
// write, and syncs through a descriptor of its own so that a write need not
// wait for an fsync. Old segments are deleted whole, in any order, behind the
// library's back; it only ever looks at the newest.
//
// One goroutine at a time may write. sync may run beside it.
type commitLog struct {
	fs          disk.FS
	dir         *os.File
	segments    *segmentSet
	segmentSize int

	entries *wal.Log // nil until the next write, after a failure
	writer  walbuf.Writer
	next    uint64  // the index of the next entry
	newest  segment // the one being written
	marked  uint64  // the segment that the marker names
	started int     // segments since entries was opened

	stretchEnd int64        // the offset in newest at which pad decides again
	syncs      atomic.Int32 // since it last did

	// Linux reports a failed write-back once for each descriptor. So syncs take
	// turns, and the first failure is the answer to all that follow.
	syncMu  sync.Mutex
	syncErr error

	fileMu sync.Mutex
	file   *os.File // of newest
}

const (
	// Small segments keep compaction's steps short, and the library holds the newest in memory.
	defaultSegmentSize = 4 << 20

	// An empty file with this prefix names the newest segment, whose loss would otherwise go unnoticed.
	markerPrefix = "newest-"

	// The library remembers every segment that it has started, until it is reopened.
	reopenEvery = 4096
)

// A syncError is a failure after which it is unknown what the disk holds.
type syncError struct{ error }

func (e syncError) Unwrap() error { return e.error }

func asSyncError(err error) error {
	if err == nil {
		return nil
	}
	return syncError{err}
}

func isSyncError(err error) bool {
	_, ok := errors.AsType[syncError](err)
	return ok
}

// append writes a sealed frame. If it fails with anything but a syncError,
// the log is as it was.
func (l *commitLog) append(frame []byte) error {
	if err := l.open(); err != nil {
		return err
	}
	written := l.newest
	written.size += int64(len(frame))
	err := l.write(frame[lengthWidth(len(frame)):])
	if err == nil && written.size >= int64(l.segmentSize) {
		// The library has synced the segment and started the next.
		err = l.adopt(written, l.next+1)
	} else if err == nil {
		l.newest = written
		l.segments.update(written)
	}
	if err == nil {
		l.next++
		l.pad()
	} else if !isSyncError(err) {
		if cutErr := l.cutBack(); cutErr != nil {
			return syncError{errors.Join(err, cutErr)}
		}
	}
	return err
}

func (l *commitLog) write(entry []byte) error {
	err := l.fs.Do(disk.OpWrite, l.file.Name(), func() error { return l.writer.Write(l.entries, l.segmentSize, l.next, entry) })
	if failed, ok := errors.AsType[*fs.PathError](err); ok && failed.Op == "sync" {
		return syncError{err}
	}
	return err
}

// pad writes zeros ahead of the log while commits are small and each is synced.
// An fsync then need not record a new file size, which is a third of its time.
func (l *commitLog) pad() {
	end := l.newest.size
	if end < l.stretchEnd {
		return
	}
	if l.stretchEnd = stretchEnd(end, l.segmentSize); l.syncs.Swap(0) < leastSyncsToPad {
		return
	}
	_ = l.fs.WriteAt(l.file, zeros[:l.stretchEnd-end], end) // nothing depends on it
}

const (
	longestStretch  = 256 << 10
	leastSyncsToPad = 3 // in the stretch before
)

var zeros [longestStretch]byte

// stretchEnd returns where padding that begins at offset ends. A full segment has none left.
func stretchEnd(offset int64, segmentSize int) int64 {
	stretch := int64(min(longestStretch, segmentSize/2))
	return min((offset/stretch+1)*stretch, int64(segmentSize))
}

// isPadding reports whether the bytes from offset to a segment's end are what pad wrote.
func isPadding(rest []byte, offset int64, segmentSize int) bool {
	return offset+int64(len(rest)) == stretchEnd(offset, segmentSize) && allZero(rest)
}

// trim cuts the newest segment to its commits. The library would take anything else for entries.
func (l *commitLog) trim() error { return l.fs.Truncate(l.file, l.newest.size) }

// adopt moves on from a full, synced segment to the one with the given index.
func (l *commitLog) adopt(full segment, index uint64) error {
	f, err := l.fs.Open(l.segments.path(index), 0)
	if err != nil {
		return err
	}
	if err = asSyncError(l.fs.SyncDir(l.dir)); err == nil {
		err = l.mark(index)
	}
	if err != nil {
		return errors.Join(err, f.Close())
	}
	l.newest = segment{index: index, base: full.end()}
	l.segments.update(full)
	l.segments.update(l.newest)
	l.started, l.stretchEnd = l.started+1, 0
	if l.entries != nil {
		_ = l.entries.ClearCache() // of the full segment; fails only on a closed log
	}
	l.fileMu.Lock()
	defer l.fileMu.Unlock()
	_ = l.file.Close() // synced already
	l.file = f
	return nil
}

// mark makes the marker name a segment whose own name is durable.
func (l *commitLog) mark(index uint64) error {
	if index == l.marked {
		return nil
	}
	path := l.segments.markerPath(index)
	err := l.fs.Rename(l.segments.markerPath(l.marked), path)
	if errors.Is(err, fs.ErrNotExist) {
		var f *os.File
		if f, err = l.fs.Open(path, 0); err == nil {
			_ = f.Close() // empty
		}
	}
	if err == nil {
		l.marked = index
	}
	return err
}

// cutBack removes whatever a failed append left. The library's view of the
// segment is wrong by now, so it is dropped.
func (l *commitLog) cutBack() error {
	l.closeEntries()
	if err := l.fs.Remove(l.segments.path(l.next + 1)); err != nil {
		return err
	}
	if err := l.fs.SyncDir(l.dir); err != nil {
		return err
	}
	if err := l.trim(); err != nil {
		return err
	}
	return l.sync()
}

// open gets the library ready to append to a segment that is not yet full.
func (l *commitLog) open() (err error) {
	if l.started >= reopenEvery {
		l.closeEntries()
	}
	if l.entries != nil {
		return nil
	}
	if l.newest.size >= int64(l.segmentSize) {
		if err := l.roll(); err != nil {
			return err
		}
	}
	if err := l.trim(); err != nil {
		return err
	}
	l.started = 0
	l.entries, err = wal.Open(l.segments.dir, &wal.Options{
		NoSync: true, AllowEmpty: true, SegmentSize: l.segmentSize, SegmentCacheSize: 1,
		DirPerms: disk.DirPerm, FilePerms: disk.FilePerm,
	})
	return err
}

// roll starts a new segment now, so that the one before can be deleted.
func (l *commitLog) roll() error {
	if l.newest.size == 0 {
		return nil
	}
	l.closeEntries()
	if err := l.trim(); err != nil {
		return err
	}
	if err := l.sync(); err != nil {
		return err
	}
	err := l.adopt(l.newest, l.next)
	if err != nil && !isSyncError(err) {
		if undoErr := errors.Join(l.fs.Remove(l.segments.path(l.next)), l.fs.SyncDir(l.dir)); undoErr != nil {
			return syncError{errors.Join(err, undoErr)}
		}
	}
	return err
}

// sync makes durable all that append had written when sync was called.
func (l *commitLog) sync() error {
	l.syncMu.Lock()
	defer l.syncMu.Unlock()
	l.syncs.Add(1)
	l.fileMu.Lock()
	f := l.file
	l.fileMu.Unlock()
	if l.syncErr == nil {
		// If f is closed, its segment was finished meanwhile, and synced then.
		if err := l.fs.Sync(f); !errors.Is(err, os.ErrClosed) {
			l.syncErr = asSyncError(err)
		}
	}
	return l.syncErr
}

// closeEntries ignores the library's closing fsync: any failure that it sees,
// the next sync of the same file through l.file sees too.
func (l *commitLog) closeEntries() {
	if l.entries != nil {
		_ = l.entries.Close()
		l.entries = nil
	}
}

func (l *commitLog) close() error {
	l.closeEntries()
	return errors.Join(l.file.Close(), l.dir.Close())
}

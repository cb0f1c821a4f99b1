package dueq

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dueq/dueq/internal/disk"
)

// The files of a store.
const (
	lockFile       = "dueq.lock"
	checkpointFile = "dueq.checkpoint"
	reserveFile    = "dueq.reserve"
	logDir         = "dueq.wal"
	asidePrefix    = "dueq.aside-" // bytes that were cut or found damaged, kept for people to look at
)

func (s *Store) path(name string) string { return filepath.Join(s.dir, name) }

// A logListing is what the log's directory holds.
type logListing struct {
	sizes   map[uint64]int64 // of the segments
	indexes []uint64         // of the segments, ascending
	markers []uint64         // ascending
}

func listLog(dir string) (logListing, error) {
	l := logListing{sizes: map[uint64]int64{}}
	files, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return l, err
	}
	for _, f := range files {
		name, isMarker := strings.CutPrefix(f.Name(), markerPrefix)
		index, ok := parseSegmentName(name)
		if ok && isMarker {
			l.markers = append(l.markers, index)
		} else if ok {
			info, err := f.Info()
			if err != nil {
				return l, err
			}
			l.sizes[index] = info.Size()
		}
	}
	l.indexes = slices.Sorted(maps.Keys(l.sizes))
	return l, nil
}

// exists reports whether there is a store in the directory, whole or not. An
// interrupted create leaves no checkpoint and nothing in the log.
func (s *Store) exists() (bool, error) {
	if _, err := os.Stat(s.path(checkpointFile)); !errors.Is(err, fs.ErrNotExist) {
		return true, err
	}
	l, err := listLog(s.path(logDir))
	return len(l.markers) > 0 || slices.ContainsFunc(l.indexes, func(i uint64) bool { return i > 1 || l.sizes[i] > 0 }), err
}

func (s *Store) create() error {
	d, first := s.opts.fs, segment{index: 1}
	// Whoever made the directory may not have synced its name.
	if err := d.SyncParent(s.dir); err != nil && !errors.Is(err, fs.ErrPermission) {
		return err
	}
	if err := d.MkdirAll(s.path(logDir)); err != nil {
		return err
	}
	if err := d.WriteBytes(s.segments.path(first.index), nil); err != nil {
		return err
	}
	if err := d.SyncParent(s.path(logDir)); err != nil {
		return err
	}
	var salt [4]byte
	_, _ = rand.Read(salt[:]) // never fails
	empty := snapshot{le.Uint32(salt[:]), []segment{first}, s.catalogRecords(), s.messages.all()}
	return d.WriteFile(s.path(checkpointFile), empty.writeCheckpoint)
}

// A logTail is what load learns about the end of the log.
type logTail struct {
	logListing
	newest segment // up to its last sound commit
	next   uint64  // the index of the entry after that
	synced int64   // the log position up to which there is proof of an fsync
	torn   []byte  // what follows the last sound commit
}

// load rebuilds the state from the checkpoint and the commits after it. It changes no file.
func (s *Store) load() (*logTail, error) {
	listed, err := s.readCheckpoint(s.path(checkpointFile))
	if errors.Is(err, fs.ErrNotExist) {
		err = &CorruptError{s.path(checkpointFile), 0, "the checkpoint is missing"}
	}
	if err != nil {
		return nil, err
	}
	s.checkpointed = listed[len(listed)-1]
	tail := &logTail{newest: segment{base: s.checkpointed.base}, next: s.checkpointed.index, synced: s.checkpointed.end()}
	if tail.logListing, err = listLog(s.segments.dir); err != nil {
		return nil, err
	}
	older := listed[:len(listed)-1]
	for _, g := range older {
		if size, ok := tail.sizes[g.index]; ok {
			s.segments.update(segment{g.index, g.base, min(g.size, size)})
		}
	}
	intact := slices.Equal(older, s.segments.all())
	if err := s.replayLog(tail); err != nil {
		return nil, err
	}
	if !intact { // as is normal, if compaction has run since the checkpoint
		err = s.checkBlocksExist(listed)
	}
	return tail, cmp.Or(err, s.checkQueues())
}

func (s *Store) replayLog(tail *logTail) error {
	missing := func() error {
		return &CorruptError{s.segments.path(tail.next), 0, "the segment is missing, or the one before it is cut short"}
	}
	for _, index := range tail.indexes {
		switch {
		case index < s.checkpointed.index:
			continue
		case len(tail.torn) > 0: // the library syncs a segment before it starts the next
			return s.damagedCommit(tail)
		case index != tail.next:
			return missing()
		}
		if err := s.replaySegment(tail); err != nil {
			return err
		}
	}
	if tail.newest.index == 0 || len(tail.markers) > 0 && slices.Max(tail.markers) > tail.newest.index {
		return missing()
	}
	if tail.newest.end() < s.checkpointed.end() || !s.couldBeTorn(tail) {
		return s.damagedCommit(tail)
	}
	return nil
}

func (s *Store) damagedCommit(tail *logTail) error {
	return &CorruptError{s.segments.path(tail.newest.index), tail.newest.size, "a confirmed commit does not check, or is cut short"}
}

// replaySegment applies the sound commits at the start of the next segment.
func (s *Store) replaySegment(tail *logTail) error {
	tail.newest = segment{index: tail.next, base: tail.newest.end()}
	path := s.segments.path(tail.next)
	return scanFile(path, tail.newest.base, s.salt, func(sc *frameScanner) error {
		for {
			f, ok, err := sc.next()
			if err != nil {
				return err
			}
			if !ok {
				s.segments.update(tail.newest)
				if tail.torn, err = sc.rest(); isPadding(tail.torn, sc.offset, s.opts.segmentSize) {
					tail.torn = nil
				}
				return err
			}
			if f.position >= s.checkpointed.end() {
				if err := s.replay(f.records, f.position+int64(f.size())); err != nil {
					return &CorruptError{path, tail.newest.size, err.Error()}
				}
			}
			tail.newest.size, tail.synced = sc.offset, max(tail.synced, f.synced)
			tail.next++
		}
	})
}

// replay applies records that were written when the log ended at the given position.
func (st *state) replay(records []byte, end int64) error {
	var u undo // never used, and until the index is built nothing depends on its being fresh
	return decodeRecords(records, func(r *record) error {
		if r.kind == recordPut && !r.entry.liesBefore(end) {
			return fmt.Errorf("message %d lies outside the log", r.entry.id)
		}
		return st.apply(r, &u)
	})
}

// checkQueues makes sure that queues come in pairs, as the commits that declare and delete them do.
func (s *Store) checkQueues() error {
	for name := range s.queues {
		parent := strings.TrimSuffix(name, deadSuffix)
		if q, dead := s.queues[parent], s.queues[parent+deadSuffix]; q == nil || dead == nil || q.dead != dead {
			return &CorruptError{s.path(checkpointFile), 0, fmt.Sprintf("queue %q has lost its dead queue, or the reverse", parent)}
		}
	}
	return nil
}

// couldBeTorn reports whether a crash explains the bytes after the last sound
// commit. It does not if a commit among them says that they had been synced, or
// if the whole file comes from elsewhere.
func (s *Store) couldBeTorn(tail *logTail) bool {
	if _, foreign := parseFrame(tail.torn); foreign && tail.newest.size == 0 {
		return false
	}
	start := tail.newest.end()
	for at := 0; ; {
		at += nextFrame(tail.torn[at:], s.salt, start+int64(at))
		f, ok := parseFrame(tail.torn[at:])
		if !ok || f.synced > start {
			return !ok
		}
		at += f.size()
	}
}

// checkBlocksExist makes sure that no message needs a listed segment that is gone.
func (s *Store) checkBlocksExist(listed []segment) error {
	present := s.segments.all()
	for e := range s.messages.all() {
		for _, sp := range e.blocks() {
			if findSegment(present, sp) >= 0 {
				continue
			}
			problem := fmt.Sprintf("the segment is missing or cut short, and held message %d", e.id)
			return damageIn(s.segments.dir, listed, sp.at, problem)
		}
	}
	return nil
}

// mend readies the files for writing: it cuts a torn tail, clears up after an
// interrupted compaction, and makes all that was recovered durable.
func (s *Store) mend(tail *logTail) (err error) {
	d := s.opts.fs
	if s.reserve, err = d.OpenReserve(s.path(reserveFile)); err != nil {
		return err
	}
	l := &commitLog{fs: d, segments: s.segments, segmentSize: s.opts.segmentSize, next: tail.next, newest: tail.newest}
	s.log = l
	if l.dir, err = os.Open(s.segments.dir); err != nil {
		return err
	}
	if l.file, err = d.Open(s.segments.path(tail.newest.index), 0); err != nil {
		return err
	}
	// The checkpoint must be durable before anything that it has made needless goes.
	if err := d.SyncParent(s.path(checkpointFile)); err != nil {
		return err
	}
	for _, path := range s.leftovers(tail) {
		if err := d.Remove(path); err != nil {
			return err
		}
	}
	if err := s.cutTornTail(tail); err != nil {
		return err
	}
	if err := s.resync(tail); err != nil {
		return err
	}
	if n := len(tail.markers); n > 0 {
		l.marked = tail.markers[n-1]
	}
	return s.spend(0, func() error { return l.mark(tail.newest.index) })
}

func (s *Store) leftovers(tail *logTail) []string {
	paths := []string{s.path(checkpointFile + disk.TempSuffix)}
	for _, g := range s.segments.all() {
		delete(tail.sizes, g.index)
	}
	for index := range tail.sizes {
		paths = append(paths, s.segments.path(index))
	}
	for _, index := range tail.markers[:max(0, len(tail.markers)-1)] {
		paths = append(paths, s.segments.markerPath(index))
	}
	return paths
}

func (s *Store) cutTornTail(tail *logTail) error {
	if len(tail.torn) == 0 {
		return nil
	}
	kept, err := s.keepAside(fmt.Sprintf("torn-%d", tail.newest.end()), tail.torn)
	if err != nil && !disk.IsFull(err) {
		return err
	}
	s.opts.Logger.Warn("dueq: cut a torn tail from the log", "file", s.log.file.Name(),
		"offset", tail.newest.size, "bytes", len(tail.torn), "kept_in", kept)
	return s.log.trim()
}

// keepAside saves bytes that the store is about to give up, and returns where.
func (s *Store) keepAside(what string, b []byte) (string, error) {
	path := s.path(fmt.Sprintf("%s%s-%08x", asidePrefix, what, checksum(b)))
	// This leaves the reserve alone: nothing would ever give the space back.
	if err := s.opts.fs.WriteBytes(path, b); err != nil {
		return "nowhere: " + err.Error(), err
	}
	return path, nil
}

// resync writes again, and syncs, the commits that may only be in the page
// cache. Syncing alone is not enough: after a failed fsync, Linux keeps the
// pages but takes them for clean.
func (s *Store) resync(tail *logTail) error {
	from := max(tail.synced, tail.newest.base)
	if size := int(tail.newest.end() - from); size > 0 {
		b, err := s.segments.read(span{from, size})
		if err != nil {
			return err
		}
		if err := s.spend(int64(size), func() error { return s.opts.fs.WriteAt(s.log.file, b, from-tail.newest.base) }); err != nil {
			return err
		}
	}
	return errors.Join(s.log.sync(), s.opts.fs.SyncDir(s.log.dir))
}

// requeueCrashed counts the crash against every message that was in flight, by
// giving each a lease that has run out. If there is no room to, the scheduler goes on trying.
func (s *Store) requeueCrashed() error {
	for _, q := range s.queues {
		for m := range q.bin.unacked.ascend(firstMark) {
			l := newLease(q, m.id())
			l.orphan = true
			s.messages.get(m.id(), &l.entry)
			s.toggle(l)
		}
	}
	if len(s.leases) > 0 {
		s.opts.Logger.Warn("dueq: recovering messages that were in flight at a crash", "messages", len(s.leases))
	}
	for more := len(s.leases) > 0; more; {
		err := s.transact(confirmed, func(tx *txn) error {
			err := tx.timedWork()
			more = len(tx.leases) > 0
			return err
		})
		if errors.Is(err, ErrDiskFull) {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}

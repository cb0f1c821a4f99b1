package dueq

import (
	"bytes"
	"errors"
	"io"
	"iter"
	"maps"
	"slices"

	"github.com/dueq/dueq/internal/codec"
)

// A checkpoint is the state at one log position, as records. Recovery starts
// from it, so the log before that position matters only for the blocks in it.
//
// After its header come a frame that lists the segments, a frame with the
// catalog, frames of messages in ID order, and an empty frame.
const (
	checkpointMagic      = "dueqckpt"
	checkpointHeaderSize = len(checkpointMagic) + 4 + checksumSize
	checkpointFrameSize  = 64 << 10

	// formatVersion covers every file of the store.
	formatVersion = 1
)

// A snapshot is the state at the end of a commit, readable without the lock.
type snapshot struct {
	salt     uint32
	segments []segment // the last ends at the snapshot's position
	catalog  []byte    // records
	messages iter.Seq[*entry]
}

func (snap *snapshot) newest() segment { return snap.segments[len(snap.segments)-1] }

// withSnapshot calls use with a snapshot that is durable in the log.
func (s *Store) withSnapshot(use func(*snapshot) error) error {
	s.writeMu.Lock()
	s.mu.Lock()
	last := s.open
	snap := snapshot{salt: s.salt, catalog: s.catalogRecords(), messages: s.messages.freeze()}
	s.writeOpenAndUnlock()
	snap.segments = s.segments.all()
	s.writeMu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.messages.thaw()
	}()
	if last.err != nil {
		return last.err
	}
	if err := s.flush(); err != nil {
		return err
	}
	return use(&snap)
}

// checkpoint replaces the checkpoint, unless stop is closed first.
func (s *Store) checkpoint(snap *snapshot, stop <-chan struct{}) error {
	s.mu.Lock()
	size := s.recordBytes
	s.mu.Unlock()
	var written byteCounter
	err := s.spend(size, func() error {
		return s.opts.fs.WriteFile(s.path(checkpointFile), func(w io.Writer) error {
			written = 0
			return snap.writeCheckpoint(stoppableWriter{io.MultiWriter(w, &written), stop})
		})
	})
	if err != nil {
		return diskError(err)
	}
	s.mu.Lock()
	s.checkpointed, s.checkpointBytes = snap.newest(), int64(written)
	s.mu.Unlock()
	_ = s.reserve.Shrink(s.currentTarget()) // holding too much does no harm
	return nil
}

// catalogRecords returns the records that rebuild all of the state but its messages.
func (st *state) catalogRecords() []byte {
	var buf []byte
	add := func(r record) { buf = r.appendTo(buf) }
	add(record{kind: recordIDs, entry: entry{id: st.idLimit}})
	for _, name := range slices.Sorted(maps.Keys(st.queues)) { // a queue sorts before its dead queue
		q := st.queues[name]
		add(record{kind: recordQueue, item: new(queueItem(name, q.queueSettings))})
		for counted, n := range q.counters {
			if n != 0 {
				add(countRecord(q, event(counted), n))
			}
		}
	}
	for name, x := range st.exchanges {
		add(record{kind: recordExchange, item: &catalogItem{Binding: Binding{Exchange: name}, exchangeKind: x.kind}})
		for b := range x.bindings {
			add(record{kind: recordBind, item: &catalogItem{Binding: b}})
		}
	}
	return buf
}

func checkpointHeader(version uint32) []byte {
	header := le.AppendUint32([]byte(checkpointMagic), version)
	return le.AppendUint32(header, checksum(header))
}

func codeSegments(c *codec.Coder, list *[]segment) {
	codec.Len(c, list)
	c.Require(len(*list) > 0)
	var prev segment
	for i := range *list {
		g := &(*list)[i]
		codec.Int(c, &g.index)
		codec.Int(c, &g.base)
		codec.Int(c, &g.size)
		c.Require(g.index > prev.index && g.base >= prev.end() && g.size >= 0 && g.end() >= g.base)
		prev = *g
	}
}

// writeCheckpoint writes the same bytes each time that it is called.
func (snap *snapshot) writeCheckpoint(w io.Writer) error {
	_, err := w.Write(checkpointHeader(formatVersion))
	position := int64(checkpointHeaderSize)
	buf := beginFrame(make([]byte, 0, checkpointFrameSize+frameSlack))
	emit := func() {
		if buf = endFrame(buf); err == nil {
			sealFrame(buf, snap.salt, position, snap.newest().end())
			_, err = w.Write(buf)
		}
		position += int64(len(buf))
		buf = beginFrame(buf)
	}

	c := codec.Encoder(buf)
	codeSegments(&c, &snap.segments)
	buf = append(c.Buffer(), byte(recordPad)) // so that the decoder need not care whether endFrame added one
	emit()
	buf = append(buf, snap.catalog...)
	emit()
	r := record{kind: recordPut}
	for e := range snap.messages {
		if len(buf) >= checkpointFrameSize {
			if emit(); err != nil {
				return err
			}
		}
		r.entry = *e
		buf = r.appendTo(buf)
	}
	if len(buf) > frameHeaderSize {
		emit()
	}
	emit()
	return err
}

// beginCheckpoint checks a checkpoint's header, and readies sc for its frames.
func beginCheckpoint(sc *frameScanner, path string) error {
	if err := sc.fill(int64(checkpointHeaderSize + frameHeaderSize)); err != nil {
		return err
	}
	if len(sc.unread) < checkpointHeaderSize+frameHeaderSize {
		return &CorruptError{path, 0, "the checkpoint is cut short"}
	}
	version := le.Uint32(sc.unread[len(checkpointMagic):])
	switch {
	case !bytes.HasPrefix(sc.unread, checkpointHeader(version)) || version == 0:
		return &CorruptError{path, 0, "the checkpoint's header does not check"}
	case version > formatVersion:
		return errorf(ErrVersion, "%s has format %d, and this release reads up to %d", path, version, formatVersion)
	}
	sc.skip(checkpointHeaderSize)
	sc.salt = le.Uint32(sc.unread[frameSaltAt:])
	return nil
}

func decodeSegments(b []byte) (list []segment, err error) {
	c := codec.Decoder(b)
	codeSegments(&c, &list)
	c.Require(allZero(c.Buffer()))
	return list, c.Err()
}

// readCheckpoint loads the state from a checkpoint, and returns the segments that it lists.
func (s *Store) readCheckpoint(path string) (listed []segment, err error) {
	err = scanFile(path, 0, 0, func(sc *frameScanner) error {
		if err := beginCheckpoint(sc, path); err != nil {
			return err
		}
		s.salt, s.checkpointBytes = sc.salt, sc.size
		for {
			at := sc.offset
			f, ok, err := sc.next()
			switch {
			case err != nil:
				return err
			case !ok:
				err = errors.New("the checkpoint does not check, or is cut short")
			case listed == nil:
				listed, err = decodeSegments(f.records)
			case len(f.records) == 0:
				return nil
			default:
				err = s.replay(f.records, f.synced)
			}
			if err != nil {
				return &CorruptError{path, at, err.Error()}
			}
		}
	})
	return listed, err
}

package dueq

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
)

// A salvage loads a store as recovery does, but goes on past damage.
type salvage struct {
	*Store
	report *Report

	position   int64     // of the checkpoint in the log; zero if none of it can be read
	listed     []segment // by the checkpoint
	hasCatalog bool      // the checkpoint's could be read
	lost       []idRange // that the checkpoint's damaged frames may have held
	namedBins  map[uint32]bool

	// doubtful has the entries from commits that do not check. Their blocks have
	// checksums of their own, but their queue and due time cannot be trusted.
	doubtful map[ID]entry
}

type idRange struct{ after, before ID }

func (v *salvage) load(ctx context.Context) error {
	v.namedBins, v.doubtful = map[uint32]bool{}, map[ID]entry{}
	listing, err := listLog(v.segments.dir)
	if err != nil {
		return err
	}
	checkpoint, err := os.ReadFile(v.path(checkpointFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := v.findSalt(checkpoint, listing); err != nil {
		return err
	}
	if err := v.readCheckpoint(checkpoint); err != nil {
		return err
	}
	return v.readLog(ctx, listing)
}

// findSalt takes the salt from the first file that starts with a sound frame.
func (v *salvage) findSalt(checkpoint []byte, listing logListing) error {
	f, ok := parseFrame(checkpoint[min(checkpointHeaderSize, len(checkpoint)):])
	for i := 0; !ok && i < len(listing.indexes); i++ {
		b, err := os.ReadFile(v.segments.path(listing.indexes[i]))
		if err != nil {
			return err
		}
		f, ok = parseFrame(b)
	}
	v.salt = f.salt
	return nil
}

// walk calls sound for each frame of a file that checks, and unsound for each stretch between.
func (v *salvage) walk(file []byte, from int, base int64, sound func(frame), unsound func(at, end int)) {
	for at := from; at < len(file); {
		if skipped := nextFrame(file[at:], v.salt, base+int64(at)); skipped > 0 {
			unsound(at, at+skipped)
			at += skipped
			continue
		}
		f, _ := parseFrame(file[at:])
		sound(f)
		at += f.size()
	}
}

func (v *salvage) problem(path string, offset int, what string) {
	v.report.Problems = append(v.report.Problems, &CorruptError{path, int64(offset), what})
}

func (v *salvage) readCheckpoint(file []byte) error {
	path := v.path(checkpointFile)
	err := beginCheckpoint(&frameScanner{file: bytes.NewReader(file), size: int64(len(file))}, path)
	if err != nil && !v.report.note(err) {
		return err
	}
	var last ID
	ended := false
	lose := func(at, _ int) {
		v.problem(path, at, "a part of the checkpoint is lost; its messages are taken from the log, so acked ones may be back")
		v.lost = append(v.lost, idRange{last, maxID + 1})
	}
	v.walk(file, checkpointHeaderSize, 0, func(f frame) {
		v.position, ended = f.synced, len(f.records) == 0
		if f.position == int64(checkpointHeaderSize) {
			v.listed, _ = decodeSegments(f.records) // they can be located without
			return
		}
		v.replay(&v.state, f.records, func(r *record) {
			v.hasCatalog = v.hasCatalog || r.kind == recordIDs
			if r.kind != recordPut {
				return
			}
			if last = r.entry.id; len(v.lost) > 0 {
				v.lost[len(v.lost)-1].before = min(v.lost[len(v.lost)-1].before, last)
			}
			if v.hasCatalog {
				v.namedBins[r.entry.bin] = true // so if it has no queue, it was purged
			}
		})
	}, lose)
	if !ended && (len(v.lost) == 0 || v.lost[len(v.lost)-1].before <= maxID) {
		lose(len(file), 0)
	}
	return nil
}

// replay applies what it can. A record that does not fit follows from damage that has been reported.
func (v *salvage) replay(st *state, records []byte, seen func(*record)) {
	_ = decodeRecords(records, func(r *record) error {
		if r.kind == recordQueue {
			v.namedBins[r.item.binNumber] = true
		}
		_ = st.apply(r, new(undo))
		seen(r)
		return nil
	})
}

func (v *salvage) readLog(ctx context.Context, listing logListing) error {
	before := newState(v.Store) // the log's word on what the checkpoint lost
	merged := false
	merge := func() {
		if !merged {
			merged = true
			v.merge(&before)
		}
	}
	var prev segment
	for _, index := range listing.indexes {
		path := v.segments.path(index)
		file, err := os.ReadFile(path)
		if err = cmp.Or(ctx.Err(), err); err != nil {
			return err
		}
		g := segment{index, v.locate(index, file, prev), int64(len(file))}
		if g.base < prev.end() {
			v.problem(path, 0, "the segment repeats an earlier one, and is passed over")
			continue
		}
		if g.base > max(prev.end(), v.position) {
			v.problem(path, 0, "commits before this segment are missing, with whatever they enqueued, acked or cancelled")
		}
		prev = g
		v.segments.update(g)
		v.walk(file, 0, g.base, func(f frame) {
			if f.position >= v.position {
				merge()
				v.replay(&v.state, f.records, v.outdateDoubt)
			} else if len(v.lost) > 0 {
				v.replay(&before, f.records, func(*record) {})
			}
		}, func(at, end int) {
			matters := g.base+int64(end) > v.position || len(v.lost) > 0
			if matters && !isPadding(file[at:end], int64(at), v.opts.segmentSize) {
				v.problem(path, at, "commits do not check; messages that they acked or cancelled are back")
				v.doubt(file[at:end])
			}
		})
	}
	merge()
	if prev.end() < v.position || len(listing.markers) > 0 && slices.Max(listing.markers) > prev.index {
		v.problem(v.segments.dir, 0, "the end of the log is missing, with whatever it enqueued, acked or cancelled")
	}
	return nil
}

// locate returns a segment's base: the checkpoint's word, or its first sound frame's, or a guess.
func (v *salvage) locate(index uint64, file []byte, prev segment) int64 {
	if i := slices.IndexFunc(v.listed, func(g segment) bool { return g.index == index }); i >= 0 {
		return v.listed[i].base
	}
	for at := 0; at+frameHeaderSize <= len(file); at++ {
		if le.Uint32(file[at+frameSaltAt:]) != v.salt {
			continue
		}
		if f, ok := parseFrame(file[at:]); ok {
			return f.position - int64(at)
		}
	}
	return prev.end()
}

// merge fills the checkpoint's gaps from the state that the log before it gives.
func (v *salvage) merge(before *state) {
	if !v.hasCatalog {
		v.replay(&v.state, before.catalogRecords(), func(*record) {})
	}
	for e := range before.messages.all() {
		if slices.ContainsFunc(v.lost, func(r idRange) bool { return r.after < e.id && e.id < r.before }) {
			v.messages.put(e)
		}
	}
}

func (v *salvage) doubt(commit []byte) {
	_ = decodeRecords(commit[min(frameHeaderSize, len(commit)):], func(r *record) error { // as far as it goes
		if r.kind == recordPut && !r.entry.is(remembered) {
			v.doubtful[r.entry.id] = r.entry
		}
		return nil
	})
}

func (v *salvage) outdateDoubt(r *record) {
	if r.kind == recordPut || r.kind == recordDrop {
		delete(v.doubtful, r.entry.id)
	}
}

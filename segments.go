package dueq

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sort"
	"strconv"
	"sync"

	"github.com/dueq/dueq/internal/disk"
)

// A segment is one file of the log. A log position counts the bytes of all
// segments ever written, so it stays true when older ones are deleted.
type segment struct {
	index      uint64 // tidwall/wal's number for the first commit, and the file's name
	base, size int64
}

func (g segment) end() int64 { return g.base + g.size }

func (g segment) holds(sp span) bool { return g.base <= sp.at && sp.end() <= g.end() }

const segmentNameLength = 20

func segmentName(index uint64) string { return fmt.Sprintf("%0*d", segmentNameLength, index) }

func parseSegmentName(name string) (index uint64, ok bool) {
	index, err := strconv.ParseUint(name, 10, 64)
	return index, err == nil && index > 0 && len(name) == segmentNameLength
}

// findSegment returns the index of the segment that holds all of a span, or -1.
func findSegment(list []segment, sp span) int {
	i := sort.Search(len(list), func(i int) bool { return list[i].end() > sp.at })
	if i == len(list) || !list[i].holds(sp) {
		return -1
	}
	return i
}

// segmentSet reads from the log by position. tidwall/wal's own Read loads a
// whole segment for one entry, and due order is not log order.
type segmentSet struct {
	dir      string
	mostOpen int

	mu     sync.Mutex
	list   []segment // ascending
	files  map[uint64]*os.File
	opened []uint64 // the keys of files
	closed bool
}

func newSegmentSet(dir string) *segmentSet {
	// This leaves most descriptors to the host. Reading a longer log in random order spends half its time opening files.
	mostOpen := int(min(disk.OpenFileLimit()/8+1, 4096))
	return &segmentSet{dir: dir, mostOpen: mostOpen, files: map[uint64]*os.File{}}
}

// errMoved means that compaction has deleted the place where a block was.
var errMoved = errors.New("block has moved")

func (set *segmentSet) path(index uint64) string { return filepath.Join(set.dir, segmentName(index)) }

func (set *segmentSet) markerPath(index uint64) string {
	return filepath.Join(set.dir, markerPrefix+segmentName(index))
}

func (set *segmentSet) all() []segment {
	set.mu.Lock()
	defer set.mu.Unlock()
	return slices.Clone(set.list)
}

// update adds a segment, or records its new size.
func (set *segmentSet) update(g segment) {
	set.mu.Lock()
	defer set.mu.Unlock()
	i, ok := slices.BinarySearchFunc(set.list, g.index, func(o segment, index uint64) int { return cmp.Compare(o.index, index) })
	if ok {
		set.list[i] = g
	} else {
		set.list = slices.Insert(set.list, i, g)
	}
}

// forget stops reads from a segment, so that it can be deleted.
func (set *segmentSet) forget(g segment) {
	set.mu.Lock()
	defer set.mu.Unlock()
	set.list = slices.DeleteFunc(set.list, func(o segment) bool { return o.index == g.index })
	if i := slices.Index(set.opened, g.index); i >= 0 {
		set.closeFile(i)
	}
}

// read returns the bytes of a span.
func (set *segmentSet) read(sp span) ([]byte, error) {
	for {
		f, g, err := set.open(sp)
		var buf []byte
		if err == nil {
			buf = make([]byte, sp.size)
			_, err = f.ReadAt(buf, sp.at-g.base)
		}
		switch {
		case errors.Is(err, os.ErrClosed): // to make room for another file
		case errors.Is(err, io.EOF), errors.Is(err, fs.ErrNotExist):
			return nil, set.damageAt(sp.at, "the segment is missing or cut short")
		default:
			return buf, err
		}
	}
}

func (set *segmentSet) open(sp span) (*os.File, segment, error) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.closed {
		return nil, segment{}, ErrClosed
	}
	i := findSegment(set.list, sp)
	if i < 0 {
		return nil, segment{}, errMoved
	}
	g := set.list[i]
	if f := set.files[g.index]; f != nil {
		return f, g, nil
	}
	if n := len(set.opened); n == set.mostOpen {
		set.closeFile(rand.N(n))
	}
	f, err := os.Open(set.path(g.index))
	if err != nil {
		return nil, g, err
	}
	set.files[g.index], set.opened = f, append(set.opened, g.index)
	return f, g, nil
}

func (set *segmentSet) closeFile(i int) {
	index := set.opened[i]
	_ = set.files[index].Close() // only read from
	delete(set.files, index)
	set.opened = slices.Delete(set.opened, i, i+1)
}

func (set *segmentSet) close() {
	set.mu.Lock()
	defer set.mu.Unlock()
	set.closed = true
	for len(set.opened) > 0 {
		set.closeFile(0)
	}
}

// damageAt describes a problem at a log position.
func (set *segmentSet) damageAt(position int64, problem string) *CorruptError {
	return damageIn(set.dir, set.all(), position, problem)
}

func damageIn(dir string, list []segment, position int64, problem string) *CorruptError {
	if i := findSegment(list, span{position, 1}); i >= 0 {
		return &CorruptError{filepath.Join(dir, segmentName(list[i].index)), position - list[i].base, problem}
	}
	return &CorruptError{dir, position, problem}
}

package dueq

import (
	"cmp"
	"iter"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/google/btree"
)

// A mark is a point in time and a number that breaks ties.
type mark struct {
	at int64
	n  uint64
}

var firstMark = mark{at: math.MinInt64}

func (m mark) less(o mark) bool { return m.at < o.at || m.at == o.at && m.n < o.n }

func (m mark) compare(o mark) int {
	if m.at != o.at {
		return cmp.Compare(m.at, o.at)
	}
	return cmp.Compare(m.n, o.n)
}

// next returns the least mark that is greater than m.
func (m mark) next() mark {
	if m.n == math.MaxUint64 {
		return after(m.at)
	}
	return mark{m.at, m.n + 1}
}

// after returns the least mark that is later than the given time.
func after(at int64) mark { return mark{at: at + 1} }

// A timeline is an ordered set of marks: a B-tree whose items are runs of
// neighbouring marks. A run is sorted only when it is read, so a message due
// far ahead costs one search of a small tree and an append. Marks hold no
// pointers, which keeps a backlog out of the collector's sight.
//
// The zero value is empty. Reading rearranges it.
type timeline struct {
	head  run                    // starts at firstMark, whatever its from says
	tail  *run                   // nil while head is the only run
	later *btree.BTreeG[runItem] // every run but head
	len   int
}

// A run holds the marks from its own from up to the next run's.
type run struct {
	from       mark
	marks      []mark
	sorted     int // marks[:sorted] are in order
	prev, next *run
}

// runItem repeats from so that searching the tree follows no pointers.
type runItem struct {
	from mark
	run  *run
}

const (
	runLength       = 512  // reading splits a run down to at most twice this
	unreadRunLength = 4096 // inserting lets it grow longer, for a smaller tree
	treeDegree      = 32
	leastGrowth     = 32 // of a run's capacity
)

// presize makes room in an empty timeline for n marks. Inserting them is then
// a plain append, and the long run is split when and where it is read.
func (t *timeline) presize(n int) { t.head.marks = make([]mark, 0, n) }

// insert adds a mark that is not yet in the set.
func (t *timeline) insert(m mark) {
	r := t.runFor(m)
	if r.fullAt(runLength) && r.next == nil && r.endsBefore(m) {
		t.addRun(r, &run{from: m, marks: make([]mark, 0, runLength)})
		r = r.next
	}
	for ; r.fullAt(unreadRunLength); r = t.runFor(m) {
		t.split(r)
	}
	if r.endsBefore(m) {
		r.sorted++
	}
	if len(r.marks) == cap(r.marks) {
		r.marks = withRoom(r.marks)
	}
	r.marks = append(r.marks, m)
	t.len++
}

// withRoom copies marks with less spare capacity than append would add.
func withRoom(marks []mark) []mark {
	return append(make([]mark, 0, len(marks)+max(len(marks)/4, leastGrowth)), marks...)
}

// remove deletes m and reports whether it was there.
func (t *timeline) remove(m mark) bool {
	r := t.shortRunFor(m)
	i := r.index(m)
	switch last := len(r.marks) - 1; {
	case i < 0:
		return false
	case i >= r.sorted:
		r.marks[i] = r.marks[last]
		r.marks = r.marks[:last]
	case i == 0 && last > 0:
		r.marks = r.marks[1:]
		r.sorted--
	default:
		r.marks = slices.Delete(r.marks, i, i+1)
		r.sorted--
	}
	t.len--
	if len(r.marks) == 0 {
		t.dropRun(r)
	} else if cap(r.marks) > 2*(len(r.marks)+2*leastGrowth) && r.next != nil {
		r.marks = withRoom(r.marks)
	}
	return true
}

func (t *timeline) has(m mark) bool { return t.shortRunFor(m).index(m) >= 0 }

// first returns the least mark.
func (t *timeline) first() (mark, bool) {
	if t.len == 0 {
		return mark{}, false
	}
	if h := &t.head; h.sorted > 0 && h.sorted == len(h.marks) {
		return h.marks[0], true
	}
	return t.ceiling(firstMark)
}

// ceiling returns the least mark that is not less than from.
func (t *timeline) ceiling(from mark) (mark, bool) {
	for m := range t.ascend(from) {
		return m, true
	}
	return mark{}, false
}

// ascend yields the marks that are not less than from, in order. The set must
// not change meanwhile.
func (t *timeline) ascend(from mark) iter.Seq[mark] {
	return func(yield func(mark) bool) {
		for r, i := t.seek(from); ; r, i = t.seek(r.next.from) {
			for _, m := range r.marks[i:] {
				if !yield(m) {
					return
				}
			}
			if r.next == nil {
				return
			}
		}
	}
}

// count returns the number of marks in [from, to), looking at each run between once.
func (t *timeline) count(from, to mark) int {
	r, skipped := t.seek(from)
	last, n := t.seek(to)
	for ; r != last; r = r.next {
		n += len(r.marks)
	}
	return n - skipped
}

// cut moves the marks before end into a new timeline.
func (t *timeline) cut(end mark) *timeline {
	last, i := t.seek(end)
	if i > 0 && i < len(last.marks) {
		t.splitAt(last, i)
	}
	front := new(timeline)
	for n := t.count(firstMark, end); front.len < n; {
		h := &t.head
		if front.len == 0 {
			front.head.marks, front.head.sorted = h.marks, h.sorted
		} else {
			from := slices.MinFunc(h.marks, mark.compare)
			front.addRun(cmp.Or(front.tail, &front.head), &run{from: from, marks: h.marks, sorted: h.sorted})
		}
		front.len += len(h.marks)
		t.len -= len(h.marks)
		h.marks, h.sorted = nil, 0
		t.dropRun(h)
	}
	return front
}

// seek returns the run for m, sorted, and the index at which m belongs.
func (t *timeline) seek(m mark) (*run, int) {
	r := t.shortRunFor(m)
	r.sort()
	i, _ := slices.BinarySearchFunc(r.marks, m, mark.compare)
	return r, i
}

func (t *timeline) runFor(m mark) (r *run) {
	if t.tail == nil || m.less(t.head.next.from) {
		return &t.head
	}
	if !m.less(t.tail.from) {
		return t.tail
	}
	t.later.DescendLessOrEqual(runItem{from: m}, func(it runItem) bool {
		r = it.run
		return false
	})
	return r
}

func (t *timeline) shortRunFor(m mark) *run {
	r := t.runFor(m)
	for ; len(r.marks) > 2*runLength; r = t.runFor(m) {
		t.split(r)
	}
	return r
}

// split divides a run near its median.
func (t *timeline) split(r *run) {
	if r.sorted == len(r.marks) {
		t.splitAt(r, len(r.marks)/2)
		return
	}
	var sample [9]mark
	stride := len(r.marks) / len(sample)
	for i := range sample {
		sample[i] = r.marks[i*stride+rand.N(stride)]
	}
	slices.SortFunc(sample[:], mark.compare)
	r.sorted = 0
	t.splitAt(r, partition(r.marks, sample[len(sample)/2]))
}

// partition moves the marks less than pivot, which is one of them, to the
// front and pivot right behind those. It returns pivot's index.
func partition(marks []mark, pivot mark) int {
	low := 0
	for i, m := range marks {
		marks[i], marks[low] = marks[low], m
		if m.less(pivot) {
			low++
		}
	}
	at := low + slices.Index(marks[low:], pivot)
	marks[low], marks[at] = pivot, marks[low]
	return low
}

// splitAt starts a new run at r.marks[i], which must divide the lesser marks from the greater.
func (t *timeline) splitAt(r *run, i int) {
	t.addRun(r, &run{from: r.marks[i], marks: detach(r.marks[i:]), sorted: max(0, r.sorted-i)})
	r.marks, r.sorted = detach(r.marks[:i]), min(r.sorted, i)
}

// detach gives a part of a run memory of its own, unless it is so long that it will be split again.
func detach(marks []mark) []mark {
	if len(marks) > unreadRunLength {
		return slices.Clip(marks)
	}
	return slices.Clone(marks)
}

func (t *timeline) addRun(prev, r *run) {
	if t.later == nil {
		t.later = btree.NewG(treeDegree, func(a, b runItem) bool { return a.from.less(b.from) })
	}
	t.later.ReplaceOrInsert(runItem{r.from, r})
	r.prev, r.next, prev.next = prev, prev.next, r
	if r.next == nil {
		t.tail = r
	} else {
		r.next.prev = r
	}
}

// dropRun removes an empty run. The head stays, and takes over its successor.
func (t *timeline) dropRun(r *run) {
	if r == &t.head {
		if r = r.next; r == nil {
			return
		}
		t.head.marks, t.head.sorted = r.marks, r.sorted
	}
	t.later.Delete(runItem{from: r.from})
	r.prev.next = r.next
	switch {
	case r.next != nil:
		r.next.prev = r.prev
	case r.prev == &t.head:
		t.tail = nil
	default:
		t.tail = r.prev
	}
}

func (r *run) fullAt(length int) bool { return len(r.marks) >= length && len(r.marks) == cap(r.marks) }

// endsBefore reports whether r is sorted and would stay so with m appended.
func (r *run) endsBefore(m mark) bool {
	return r.sorted == len(r.marks) && (r.sorted == 0 || r.marks[r.sorted-1].less(m))
}

// index returns where m is, or -1.
func (r *run) index(m mark) int {
	if len(r.marks) > 0 && r.marks[0] == m {
		return 0
	}
	if i, ok := slices.BinarySearchFunc(r.marks[:r.sorted], m, mark.compare); ok {
		return i
	}
	if i := slices.Index(r.marks[r.sorted:], m); i >= 0 {
		return r.sorted + i
	}
	return -1
}

func (r *run) sort() {
	if len(r.marks)-r.sorted > len(r.marks)/2 {
		slices.SortFunc(r.marks, mark.compare)
		r.sorted = len(r.marks)
	}
	for ; r.sorted < len(r.marks); r.sorted++ {
		m := r.marks[r.sorted]
		i, _ := slices.BinarySearchFunc(r.marks[:r.sorted], m, mark.compare)
		copy(r.marks[i+1:], r.marks[i:r.sorted])
		r.marks[i] = m
	}
}

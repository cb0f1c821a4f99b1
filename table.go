package dueq

import (
	"iter"
	"math"
	"slices"
)

// A table holds every entry by ID. IDs are handed out in sequence, so it is an
// array cut into pages rather than a hash map: a plain message takes 34 bytes
// and no pointers. Pages are copied on write while a snapshot is being read.
type table struct {
	bases []ID // of the pages, ascending
	pages []*page
	last  int // index of the page found last
	len   int

	generation int // of pages that no snapshot has seen
	readers    int // snapshots in use
}

// A page holds entries whose IDs lie within 65,536 of its base, in ID order.
// A rare field gets a column when the first entry in the page needs it.
type page struct {
	base       ID
	offsets    []uint16 // of each row's ID from base; apart from the rows, so that a search stays in the cache
	rows       []core   // bin is zero in that of a deleted entry
	live       int
	generation int

	expires, envelopeAt column[int64]
	key                 column[digest]
	failures            column[uint32]
	turn                column[uint16]
}

const pageRows = 1024

// A column holds one field for the rows of a page, up to the last that has set it.
type column[T comparable] []T

func (c column[T]) get(i int) (v T) {
	if i < len(c) {
		v = c[i]
	}
	return v
}

func (c *column[T]) set(i int, v T) {
	var zero T
	if i >= len(*c) {
		if v == zero {
			return
		}
		*c = append(*c, make([]T, i+1-len(*c))...)
	}
	(*c)[i] = v
}

// get fills in e, and reports whether there is an entry with this ID.
func (t *table) get(id ID, e *entry) bool {
	at := t.pageFor(id)
	if at < 0 {
		return false
	}
	p := t.pages[at]
	i, ok := p.find(id)
	if !ok || p.rows[i].bin == 0 {
		return false
	}
	p.read(i, e)
	return true
}

// put adds or overwrites an entry.
func (t *table) put(e *entry) {
	at := t.pageFor(e.id)
	if at < 0 {
		t.insertPage(0, e)
		return
	}
	p := t.pages[at]
	i, ok := p.find(e.id)
	switch {
	case ok:
		if p = t.writable(at); p.rows[i].bin == 0 {
			p.live++
			t.len++
		}
		p.write(i, e)
	case i < len(p.rows): // only a rollback or a repair fills a gap
		t.fillGap(at, i, *e)
	case len(p.rows) < pageRows && e.id-p.base <= math.MaxUint16:
		t.writable(at).append(e)
		t.len++
	default:
		t.insertPage(at+1, e)
		t.tidy(at)
	}
}

func (t *table) fillGap(at, i int, e entry) {
	p := t.pages[at]
	t.pages[at] = t.repack(p.base, p.live+1, func(yield func(*entry) bool) {
		var other entry
		for j := range p.rows {
			if j == i {
				yield(&e)
			}
			if p.read(j, &other); other.bin != 0 {
				yield(&other)
			}
		}
	})
	t.len++
}

func (t *table) insertPage(at int, e *entry) {
	p := &page{base: e.id, generation: t.generation}
	if at > 0 && len(t.pages[at-1].rows) == pageRows {
		p.reserve(pageRows)
	}
	p.append(e)
	t.pages, t.bases = slices.Insert(t.pages, at, p), slices.Insert(t.bases, at, p.base)
	t.len++
}

// delete removes an entry that exists.
func (t *table) delete(id ID) {
	at := t.pageFor(id)
	p := t.writable(at)
	i, _ := p.find(id)
	p.rows[i].bin = 0
	p.live--
	t.len--
	filling := at == len(t.pages)-1
	// A page that is being emptied more or less from the front will soon go as a whole.
	draining := i < len(p.rows)-p.live+pageRows/8 && p.live > pageRows/8
	if !filling && !draining {
		t.tidy(at)
	}
}

func (t *table) tidy(at int) {
	if p := t.pages[at]; p.live == 0 {
		t.deletePage(at)
	} else if p.live < len(p.rows)*3/4 {
		t.shrink(at)
	}
}

func (t *table) deletePage(at int) {
	t.pages, t.bases = slices.Delete(t.pages, at, at+1), slices.Delete(t.bases, at, at+1)
}

// shrink drops a page's deleted rows, and joins it to the page before if both are small.
func (t *table) shrink(at int) {
	p := t.pages[at]
	from, live := at, p.live
	if at > 0 {
		prev := t.pages[at-1]
		if prev.live+live <= pageRows/8 && p.id(len(p.rows)-1)-prev.base <= math.MaxUint16 {
			from, live = at-1, live+prev.live
		}
	}
	t.pages[from] = t.repack(t.bases[from], live, entries(t.pages[from:at+1]))
	if from < at {
		t.deletePage(at)
	}
}

func (t *table) repack(base ID, n int, all iter.Seq[*entry]) *page {
	p := &page{base: base, generation: t.generation}
	p.reserve(n)
	for e := range all {
		p.append(e)
	}
	return p
}

// pageFor returns the index of the last page that starts at or before id, or -1.
func (t *table) pageFor(id ID) int {
	if i := t.last; i < len(t.bases) && t.bases[i] <= id && (i+1 == len(t.bases) || id < t.bases[i+1]) {
		return i
	}
	i, ok := slices.BinarySearch(t.bases, id)
	if !ok {
		i--
	}
	t.last = max(i, 0)
	return i
}

func (t *table) writable(at int) *page {
	p := t.pages[at]
	if t.readers > 0 && p.generation != t.generation {
		c := *p
		c.offsets, c.rows, c.key, c.failures = slices.Clone(p.offsets), slices.Clone(p.rows), slices.Clone(p.key), slices.Clone(p.failures)
		c.expires, c.envelopeAt, c.turn = slices.Clone(p.expires), slices.Clone(p.envelopeAt), slices.Clone(p.turn)
		c.generation = t.generation
		p, t.pages[at] = &c, &c
	}
	return p
}

// freeze returns the entries as they are now, to be read without the store's
// lock until the matching call of thaw.
func (t *table) freeze() iter.Seq[*entry] {
	t.generation++
	t.readers++
	return entries(slices.Clone(t.pages))
}

func (t *table) thaw() { t.readers-- }

// all yields every entry in ID order. The table must not change meanwhile.
func (t *table) all() iter.Seq[*entry] { return entries(t.pages) }

// entries yields one variable again and again, with each entry in it.
func entries(pages []*page) iter.Seq[*entry] {
	return func(yield func(*entry) bool) {
		var e entry
		for _, p := range pages {
			for i := range p.rows {
				if p.rows[i].bin == 0 {
					continue
				}
				if p.read(i, &e); !yield(&e) {
					return
				}
			}
		}
	}
}

func (p *page) id(i int) ID { return p.base + ID(p.offsets[i]) }

func (p *page) reserve(n int) { p.offsets, p.rows = make([]uint16, 0, n), make([]core, 0, n) }

// find returns the index of id's row, or where that would go.
func (p *page) find(id ID) (int, bool) {
	n := len(p.rows)
	last := p.id(n - 1)
	if id > last {
		return n, false
	}
	// Start where the row would be if the gaps were even. Bisecting would miss the cache at every step.
	i := n - 1 - int(last-id) // exact, if there are no gaps after it
	if first := p.id(0); id <= first {
		i = 0
	} else if i < 0 || p.id(i) != id {
		i = max(i, int(id-first)*(n-1)/int(last-first))
	}
	for p.id(i) < id {
		i++
	}
	for i > 0 && p.id(i-1) >= id {
		i--
	}
	return i, p.id(i) == id
}

func (p *page) read(i int, e *entry) {
	e.id, e.era, e.core = p.id(i), 0, p.rows[i]
	e.expires, e.envelopeAt, e.key = p.expires.get(i), p.envelopeAt.get(i), p.key.get(i)
	e.failures, e.turn = p.failures.get(i), p.turn.get(i)
}

func (p *page) write(i int, e *entry) {
	p.rows[i] = e.core
	p.expires.set(i, e.expires)
	p.envelopeAt.set(i, e.envelopeAt)
	p.key.set(i, e.key)
	p.failures.set(i, e.failures)
	p.turn.set(i, e.turn)
}

func (p *page) append(e *entry) {
	p.offsets, p.rows = append(p.offsets, uint16(e.id-p.base)), append(p.rows, core{})
	p.write(len(p.rows)-1, e)
	p.live++
}

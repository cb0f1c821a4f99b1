package dueq

import (
	"iter"
	"maps"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func collectEntries(all iter.Seq[*entry]) map[ID]entry {
	got := map[ID]entry{}
	for e := range all {
		got[e.id] = *e
	}
	return got
}

func TestTableAgreesWithAMap(t *testing.T) {
	for seed := range uint64(effort(6, 60)) {
		rng := seeded(baseSeed(t) + seed)
		var tb table
		var ids []ID // ever used
		want, next := map[ID]entry{}, ID(100)
		frozen, frozenWant := tb.freeze(), map[ID]entry{}
		put := func(id ID) {
			e := entry{id: id, core: core{due: rng.Int64(), bin: 1}}
			if rng.IntN(50) == 0 {
				e.rare = rare{rng.Int64(), rng.Int64(), digest{1, rng.Int64()}, rng.Uint32(), 7}
			}
			tb.put(&e)
			want[id] = e
		}
		for step := range 60_000 {
			if choice := rng.IntN(100); len(ids) == 0 || choice < 60 && step/10_000%3 == 0 {
				next += pick[ID](rng, 1, 1, 1, 1+ID(seed%2), 1+ID(rng.IntN(1000)/999*100_000))
				ids = append(ids, next)
				put(next)
			} else if id := ids[rng.IntN(len(ids))]; choice > 97 {
				put(id - ID(rng.IntN(2)))
			} else {
				var e entry
				require.Equal(t, want[id].id != 0, tb.get(id, &e))
				require.Equal(t, want[id], e)
				if e.id != 0 {
					tb.delete(id)
					delete(want, id)
				}
			}
			if step%7000 == 0 {
				require.Equal(t, frozenWant, collectEntries(frozen), "a snapshot does not change")
				tb.thaw()
				frozen, frozenWant = tb.freeze(), maps.Clone(want)
			}
		}
		require.Equal(t, want, collectEntries(tb.all()))
		require.Len(t, want, tb.len)
	}
}

func TestScatteredSurvivorsDoNotPinTheirPages(t *testing.T) {
	assert.EqualValues(t, 32, unsafe.Sizeof(core{}))
	var tb table
	for id := ID(1); id <= 1_000_000; id++ {
		if tb.put(&entry{id: id, core: core{bin: 1}}); id%1000 != 0 {
			tb.delete(id)
		}
	}
	rows := 0
	for _, p := range tb.pages {
		rows += cap(p.rows)
	}
	assert.Less(t, rows, 2*tb.len+pageRows)
	assert.Less(t, len(tb.pages), tb.len/16)
}

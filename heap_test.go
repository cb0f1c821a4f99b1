package dueq

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTimelineAgreesWithASortedSlice(t *testing.T) {
	for seed := range uint64(effort(20, 200)) {
		rng := seeded(baseSeed(t) + seed)
		tl, want := new(timeline), []mark(nil)
		spread, n := pick[int64](rng, 1, 50, 1e6), uint64(0)
		random := func() mark { return mark{at: rng.Int64N(spread) + int64(n)*int64(seed%2), n: n} }
		rank := func(m mark) int {
			i, _ := slices.BinarySearchFunc(want, m, mark.compare)
			return i
		}
		insert := func() {
			n++
			m := random()
			tl.insert(m)
			want = slices.Insert(want, rank(m), m)
		}
		if seed%3 == 0 {
			tl.presize(5000)
			for range 5000 {
				insert()
			}
		}
		for step := range 20_000 {
			growing := step/5000%2 == 0
			switch choice := rng.IntN(1000); {
			case len(want) == 0 || choice < 200 || growing && choice < 800:
				insert()
			case choice < 980:
				i := pick(rng, 0, rng.IntN(len(want)))
				require.True(t, tl.remove(want[i]))
				require.False(t, tl.has(want[i]))
				want = slices.Delete(want, i, i+1)
			case choice < 999:
				from := want[rng.IntN(len(want))]
				to := after(from.at + rng.Int64N(spread))
				require.Equal(t, rank(to)-rank(from), tl.count(from, to))
				first, _ := tl.first()
				require.Equal(t, want[0], first)
			default:
				end := want[rng.IntN(len(want)/3+1)]
				front := tl.cut(end)
				require.True(t, slices.Equal(want[:rank(end)], slices.Collect(front.ascend(firstMark))))
				want = want[rank(end):]
			}
			require.Equal(t, len(want), tl.len)
		}
		require.True(t, slices.Equal(want, slices.Collect(tl.ascend(firstMark))))
	}
}

package dueqprom_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/prometheus/common/expfmt"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/dueqprom"
)

func TestCollector(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, err := dueq.Open(t.TempDir(), nil)
		require.NoError(t, err)
		defer store.Close()
		var q *dueq.Queue
		for _, name := range []string{"\xff", `"\xff"`, "orders"} {
			q, err = store.Queue(name, nil)
			require.NoError(t, err)
		}
		_, err = q.EnqueueBatch(t.Context(), []dueq.Message{{}, {}, {Delay: time.Hour}})
		require.NoError(t, err)
		time.Sleep(time.Second)
		d, err := q.Receive(t.Context())
		require.NoError(t, err)
		require.NoError(t, d.Reject(t.Context(), nil))

		c := dueqprom.NewCollector(store)
		problems, err := testutil.CollectAndLint(c)
		require.NoError(t, err)
		assert.Empty(t, problems)

		for _, line := range []string{
			`dueq_messages{queue="orders",state="delayed"} 1`, `dueq_oldest_ready_age_seconds{queue="orders"} 1`,
			`dueq_enqueued_total{queue="orders"} 3`, `dueq_deaths_total{queue="orders",reason="rejected"} 1`,
			`dueq_dead_letters{queue="orders.dead",reason="rejected"} 1`, `dueq_failed 0`,
			`dueq_lateness_seconds_bucket{queue="orders",le="0.4096"} 0`, `dueq_lateness_seconds_bucket{queue="orders",le="1.6384"} 1`,
			`dueq_fsync_seconds_count 5`,
		} {
			name := strings.NewReplacer("_bucket", "", "_count", "").Replace(line[:strings.IndexAny(line, "{ ")])
			text, err := testutil.CollectAndFormat(c, expfmt.TypeTextPlain, name)
			require.NoError(t, err)
			assert.Contains(t, string(text), line+"\n")
		}
	})
}

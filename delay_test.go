package dueq

import (
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDelayHeadersAreHonouredAndUsedUp(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		q, now := f.q("q"), time.Now()
		for header, want := range map[[2]string]time.Time{
			{"x-delay", "5000"}:                        now.Add(5 * time.Second),
			{"X-Delay", " 5000.0\r\n"}:                 now.Add(5 * time.Second),
			{"x-delay", "+5e3"}:                        now.Add(5 * time.Second),
			{"x-delay", "-5000"}:                       now,
			{"x-opt-delivery-time", "1800000000123"}:   time.UnixMilli(1800000000123),
			{"X-OPT-DELIVERY-TIME", "1.8e12"}:          time.UnixMilli(1800000000000),
			{" x-opt-delivery-time ", "100000000000 "}: now,
		} {
			headers := map[string]string{header[0]: header[1], "other": "stays"}
			given := maps.Clone(headers)
			m, err := q.Get(bg, q.send("a", Message{Headers: headers}).ID)
			require.NoError(t, err)
			assert.Equal(t, want, m.DeliverAt, header)
			assert.Equal(t, map[string]string{"other": "stays"}, m.Headers)
			assert.Equal(t, given, headers, "the caller's map is untouched")
		}
	})
}

func TestBadDelayHeadersAreRefusedByName(t *testing.T) {
	q := newFixture(t).q("q")
	refused := func(m Message, cause string) {
		t.Helper()
		_, err := q.Enqueue(bg, m)
		require.ErrorIs(t, err, ErrInvalid, m.Headers)
		require.ErrorContains(t, err, cause)
	}
	for _, value := range []string{"", "soon", "5s", "1.5", "5,000", "0x10", "1_000", "NaN", "Inf", "1e999", "1e-400", "5000.0000000000000001", "10/2"} {
		refused(Message{Headers: map[string]string{"x-delay": value}}, "x-delay")
		refused(Message{Headers: map[string]string{"x-opt-delivery-time": value}}, "not a whole number")
	}
	for _, value := range []string{"0", "5000", "1800000000", "1800000000000000", "-1800000000000"} {
		refused(Message{Headers: map[string]string{"x-opt-delivery-time": value}}, "not Unix milliseconds")
	}
	refused(Message{Headers: map[string]string{"x-opt-delivery-time": "1e14"}}, "2262")
	refused(Message{Headers: map[string]string{"x-delay": "9223372036854775807"}}, "2262")
	refused(Message{Headers: map[string]string{"x-delay": "9223372036854"}}, "2262")
	refused(Message{Headers: map[string]string{"x-delay": "1", "X-Delay": "1"}}, "both")
	refused(Message{Headers: map[string]string{"x-delay": "0"}, DeliverAt: time.Now()}, "DeliverAt and the header x-delay")
	assert.Zero(t, q.Stats().Total)
}

func TestDelayLevels(t *testing.T) {
	inBubble(t, func(t *testing.T, f *fixture) {
		for level, want := range map[int]time.Duration{-1: 0, 0: 0, 1: time.Second, 16: 30 * time.Minute, 18: 2 * time.Hour, 99: 2 * time.Hour} {
			assert.Equal(t, time.Now().Add(want), f.q("q").send("a", Message{DelayLevel: level}).DeliverAt)
		}
		f.options.DelayLevels = []time.Duration{time.Minute}
		f.reopen()
		assert.Equal(t, time.Now().Add(time.Minute), f.q("q").send("a", Message{DelayLevel: 2}).DeliverAt)
	})
}

func TestParseDelayLevels(t *testing.T) {
	levels, err := ParseDelayLevels("1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h")
	require.NoError(t, err)
	assert.Equal(t, rocketMQLevels, levels)

	levels, err = ParseDelayLevels("\uFEFF 1S  5 m\t2H\u00a01d\r\n")
	require.NoError(t, err)
	assert.Equal(t, []time.Duration{time.Second, 5 * time.Minute, 2 * time.Hour, 24 * time.Hour}, levels)

	for text, level := range map[string]int{"": 1, "5": 1, "1s 500ms": 2, "1.5h": 1, "1s -1s": 2, "1h30m": 1, "1s 2s 999999d": 3} {
		_, err := ParseDelayLevels(text)
		require.ErrorIs(t, err, ErrInvalid, text)
		require.ErrorContains(t, err, fmt.Sprint("level ", level))
	}
}

func TestRocketMQRetries(t *testing.T) {
	cfg, total := RocketMQRetries(nil), time.Duration(0)
	for failures := 1; failures < cfg.MaxAttempts; failures++ {
		total += cfg.Backoff.wait(failures)
	}
	assert.Equal(t, []any{17, 10 * time.Second, "4h45m40s"}, []any{cfg.MaxAttempts, cfg.Backoff.wait(1), total.String()})
	assert.Equal(t, Steps(3, 4), RocketMQRetries([]time.Duration{1, 2, 3, 4}).Backoff)
	assert.Equal(t, Steps(1), RocketMQRetries([]time.Duration{1}).Backoff)
}

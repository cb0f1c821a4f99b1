package dueq

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"math/big"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq/internal/routing"
)

// eachSampleFrame calls add with the frames of a file of the sample store.
func eachSampleFrame(file []byte, add func(whole []byte, f frame)) {
	for f, ok := parseFrame(file); ok; f, ok = parseFrame(file) {
		add(file[:f.size()], f)
		file = file[f.size():]
	}
}

func FuzzFrame(f *testing.F) {
	im := readImage(f, "testdata/format/v1")
	eachSampleFrame(im[im.newest()], func(whole []byte, _ frame) { f.Add(whole) })
	f.Fuzz(func(t *testing.T, b []byte) {
		if got, ok := parseFrame(b); ok {
			require.LessOrEqual(t, got.size(), len(b))
			require.Zero(t, nextFrame(b, got.salt, got.position))
		}
		buf := endFrame(append(beginFrame(nil), b...))
		sealFrame(buf, 1, 2, 3)
		got, ok := parseFrame(buf)
		require.True(t, ok && bytes.HasPrefix(got.records, b))
	})
}

// Records that check but make no sense must give an error or a working store, never a panic.
func FuzzRecords(f *testing.F) {
	im := readImage(f, "testdata/format/v1")
	var last frame
	eachSampleFrame(im[im.newest()], func(_ []byte, got frame) {
		f.Add(got.records)
		last = got
	})
	dir := f.TempDir()
	f.Fuzz(func(t *testing.T, records []byte) {
		_ = decodeRecords(records, func(r *record) error {
			return decodeRecords(r.appendTo(nil), func(again *record) error {
				require.Equal(t, r, again)
				return nil
			})
		})
		commit := endFrame(append(beginFrame(nil), records...))
		sealFrame(commit, last.salt, last.position+int64(last.size()), 0)
		im.with(im.newest(), slices.Concat(im[im.newest()], commit)).write(t, dir)
		opts := Options{Logger: slog.New(slog.DiscardHandler), Now: func() time.Time { return sampleTime }}
		noSyncs(&opts)
		s, err := Open(dir, &opts)
		if err != nil {
			require.ErrorIs(t, err, ErrCorrupt)
			return
		}
		for _, q := range withDead(s.Queues()) {
			if d, err := q.TryReceive(bg); err == nil {
				require.NoError(t, d.Reject(bg, nil))
			}
		}
		checkInvariants(t, s)
		require.NoError(t, s.Close())
	})
}

func FuzzEnvelope(f *testing.F) {
	env := envelope{enqueuedAt: 1, route: Route{"x", "k"}, key: "k", lifetime: 1, headers: encodeHeaders(map[string]string{"a": "b"})}
	env.add(Death{Queue: "q", Reason: Expired, RoutingKeys: []string{"k"}})
	f.Add(env.appendTo(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		var env, again envelope
		if env.decode(b) == nil {
			require.NoError(t, again.decode(env.appendTo(nil)))
			require.Equal(t, env.appendTo(nil), again.appendTo(nil))
		}
		if headers, err := decodeHeaders(b); err == nil {
			back, err := decodeHeaders(encodeHeaders(headers))
			require.NoError(t, err)
			require.Equal(t, headers, back)
		}
		if list, err := decodeSegments(b); err == nil {
			require.NotEmpty(t, list)
		}
	})
}

func FuzzCheckpointAndRepair(f *testing.F) {
	im := readImage(f, "testdata/format/v1")
	f.Add(im[checkpointFile], im[im.newest()])
	scratch := f.TempDir()
	f.Fuzz(func(t *testing.T, checkpoint, segment []byte) {
		image{}.write(t, scratch)
		dir, repaired := filepath.Join(scratch, "from"), filepath.Join(scratch, "to")
		im.with(checkpointFile, checkpoint).with(im.newest(), segment).write(t, dir)
		if _, err := Verify(bg, dir); errors.Is(err, ErrCorrupt) {
			require.NoError(t, errorOf(Repair(bg, dir, repaired)))
			require.NoError(t, errorOf(Verify(bg, repaired)))
		} else if !errors.Is(err, ErrVersion) {
			require.NoError(t, err)
		}
	})
}

func FuzzDelayHeader(f *testing.F) {
	for _, value := range []string{"5000", " 5e3 ", "-1.0", "1.8e12"} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		delay, err := parseMilliseconds(delayHeader, value)
		if err != nil {
			require.ErrorIs(t, err, ErrInvalid)
			return
		}
		if exact, ok := new(big.Float).SetString(strings.TrimSpace(value)); ok {
			ms, _ := exact.Float64()
			require.InDelta(t, max(ms, 0), delay.Milliseconds(), 0.01)
		}
	})
}

func FuzzDelayLevels(f *testing.F) {
	f.Add("1s 5M  2 h 1d")
	f.Fuzz(func(t *testing.T, text string) {
		if levels, err := ParseDelayLevels(text); err == nil {
			require.NoError(t, errorOf((&Options{DelayLevels: levels}).withDefaults()))
		} else {
			require.ErrorIs(t, err, ErrInvalid)
		}
	})
}

func FuzzArguments(f *testing.F) {
	f.Add(`{"x-message-ttl": 1000, "x-delayed-retry-type": "all", "x-delayed-retry-min": 5, "x-dead-letter-exchange": "x", "x-max-length": 1}`)
	f.Fuzz(func(t *testing.T, text string) {
		var args map[string]any
		if json.Unmarshal([]byte(text), &args) != nil {
			return
		}
		if cfg, err := ConfigFromArguments(args); err == nil {
			require.NotErrorIs(t, cfg.validate(), ErrInvalid)
		} else {
			require.ErrorIs(t, err, ErrInvalid)
		}
	})
}

func FuzzCursorAndTags(f *testing.F) {
	f.Add("1f-2")
	f.Add("a || b")
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := Cursor(text).start(); err != nil {
			require.ErrorIs(t, err, ErrInvalid)
		}
		tags, _ := parseTags(text)
		for _, tag := range tags {
			require.True(t, tag != "" && tag == strings.TrimSpace(tag) && strings.Contains(text, tag))
		}
	})
}

// topicMatches is the rule as it is stated, in exponential time.
func topicMatches(pattern, words []string) bool {
	switch {
	case len(pattern) == 0:
		return len(words) == 0
	case pattern[0] == "#":
		return topicMatches(pattern[1:], words) || len(words) > 0 && topicMatches(pattern, words[1:])
	}
	return len(words) > 0 && (pattern[0] == "*" || pattern[0] == words[0]) && topicMatches(pattern[1:], words[1:])
}

func FuzzTopic(f *testing.F) {
	f.Add("a.#.*", "#.b", "a..b")
	f.Fuzz(func(t *testing.T, pattern, removed, key string) {
		if len(pattern)+len(key) > 40 {
			return
		}
		var table routing.Table
		table.Add(routing.Topic(removed), "q")
		table.Add(routing.Topic(pattern), "q")
		table.Remove(routing.Topic(removed), "q")
		require.Equal(t, topicMatches(routing.Split(pattern), routing.Split(key)), len(table.Match(routing.Split(key))) == 1)
	})
}

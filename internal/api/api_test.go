package api

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/dueq/dueq"
)

func TestParseTime(t *testing.T) {
	now := time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)
	for text, after := range map[string]time.Duration{
		"2030-01-02T03:04:05Z": 0, " 2030-01-02 04:04:05.5+01:00\r": time.Second / 2, "2030-01-02t03:04:05z": 0, "Now": 0,
		"2030-01-02T05:04:05+0200": 0, "2030-01-02 03:04:05+00": 0, "2030-01-02T03:04Z": -5 * time.Second,
		"1893553445000": 0, "1.893553445e12": 0, "90s": 90 * time.Second, "+1H 30m": 90 * time.Minute, "7d": 168 * time.Hour,
		"1.5d12h": 48 * time.Hour, "-5m": -5 * time.Minute,
	} {
		got, err := ParseTime(text, now)
		require.NoError(t, err, text)
		assert.Equal(t, after, got.Sub(now), text)
	}
	for _, text := range []string{"", "90", "1893553445", "1893553445000000", "2030-01-02", "2030-01-02T03:04:05", "01/02/2030", "200000d", "1d-1h", "1w"} {
		_, err := ParseTime(text, now)
		require.ErrorIs(t, err, dueq.ErrInvalid, text)
		require.ErrorContains(t, err, "ambiguous")
	}
}

func TestHandWrittenLines(t *testing.T) {
	m, err := DecodeMessage([]byte(`{"Body": {"id": 12345678901234567890}, "key": 7, "headers": {"x-delay": 5000}, "ttl": "1d", "deliver_at": null}`))
	require.NoError(t, err)
	assert.Equal(t, dueq.Message{
		Body: []byte(`{"id": 12345678901234567890}`), Key: "7", Headers: map[string]string{"x-delay": "5000"}, TTL: 24 * time.Hour,
	}, m.Message)

	for line, cause := range map[string]string{
		`{"deliverAt": "1h"}`: "deliverAt", `{"delay": 5}`: "ambiguous", `[{}]`: "not a JSON object", `{} {}`: "more after",
		"{\"body\": \"caf\xe9\"}": "UTF-8", `{"body": "a", "cut": true}`: "not whole", `{"body": {"base64": "!"}}`: "base64",
	} {
		_, err := DecodeMessage([]byte(line))
		require.ErrorIs(t, err, dueq.ErrInvalid, line)
		require.ErrorContains(t, err, cause)
	}
}

func FuzzLine(f *testing.F) {
	f.Add([]byte(`{"body": {"base64": "/w=="}, "key": "k", "headers": {"a": "b"}, "deliver_at": 1893553445000, "ttl": "7d", "x-death": [{"queue": "q"}]}`))
	f.Fuzz(func(t *testing.T, line []byte) {
		if _, err := DecodeMessage(line); err != nil {
			require.ErrorIs(t, err, dueq.ErrInvalid)
		}
		var sent dueq.StoredMessage
		sent.Body, sent.Key, sent.Headers = line, string(line), map[string]string{string(line): string(line)}
		text, err := json.Marshal(MessageOf(&sent))
		require.NoError(t, err)
		got, err := DecodeMessage(text)
		require.NoError(t, err)
		require.Equal(t, []any{string(line), sent.Key, sent.Headers}, []any{string(got.Body), got.Key, got.Headers})
	})
}

func FuzzTime(f *testing.F) {
	f.Add("1.5d 12h")
	f.Add("2030-01-02 03:04:05Z")
	f.Fuzz(func(t *testing.T, text string) {
		if _, err := ParseTime(text, time.Now()); err != nil {
			require.ErrorIs(t, err, dueq.ErrInvalid)
		}
		if d, err := ParseDuration(text); err == nil && d < 0 {
			require.Contains(t, text, "-", "it has wrapped")
		}
	})
}

func TestAStreamSaysHowItEnded(t *testing.T) {
	content := strings.Repeat("line\n", 100_000)
	for _, failure := range []error{nil, fmt.Errorf("%w: %s", dueq.ErrCorrupt, strings.Repeat("\x00", 10_000))} {
		var sent bytes.Buffer
		require.NoError(t, WriteStream(&sent, func(w io.Writer) error {
			_, err := io.WriteString(w, content)
			return errors.Join(err, failure)
		}))
		_, err := io.ReadAll(ReadStream(bytes.NewReader(sent.Bytes()[:len(content)])))
		require.ErrorContains(t, err, "cut short")

		got, err := io.ReadAll(ReadStream(&sent))
		assert.Equal(t, content, string(got))
		assert.Equal(t, failure != nil, errors.Is(err, dueq.ErrCorrupt), err)
	}
}

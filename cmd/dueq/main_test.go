package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/admin"
)

// A shell runs commands against one store.
type shell struct {
	t     *testing.T
	flags []string
	stdin string
}

func onDir(t *testing.T) shell {
	return shell{t: t, flags: []string{"--dir", filepath.Join(t.TempDir(), "data")}}
}

func (s shell) dir() string { return s.flags[1] }

func (s shell) given(stdin string) shell {
	s.stdin = stdin
	return s
}

func (s shell) exits(code int, args ...string) (stdout, stderr string) {
	s.t.Helper()
	var out, errs strings.Builder
	got := run(&app{ctx: s.t.Context(), stdin: strings.NewReader(s.stdin), stdout: &out, stderr: &errs}, append(args, s.flags...))
	require.Equal(s.t, code, got, "%s: %s", args, &errs)
	require.False(s.t, strings.ContainsFunc(strings.ReplaceAll(errs.String(), "\n", ""), steers), errs.String())
	return out.String(), errs.String()
}

func (s shell) ok(args ...string) string {
	s.t.Helper()
	stdout, _ := s.exits(0, args...)
	return stdout
}

func (s shell) fails(code int, cause string, args ...string) {
	s.t.Helper()
	_, stderr := s.exits(code, args...)
	require.Contains(s.t, stderr, cause)
}

// bothWays runs a test on a closed store and on a running service. Each starts with one dead letter in "mail.dead".
func bothWays(t *testing.T, test func(*testing.T, shell)) {
	for _, way := range []string{"dir", "url"} {
		t.Run(way, func(t *testing.T) {
			s := onDir(t)
			store, err := dueq.Open(s.dir(), nil)
			require.NoError(t, err)
			defer store.Close()
			q, err := store.Queue("mail", nil)
			require.NoError(t, err)
			_, err = q.Enqueue(t.Context(), dueq.Message{Body: []byte(`{"to":"a"}`), Key: "k", TTL: time.Hour})
			require.NoError(t, err)
			d, err := q.Receive(t.Context())
			require.NoError(t, err)
			require.NoError(t, d.Reject(t.Context(), errors.New("550 no such mailbox")))
			if way == "dir" {
				require.NoError(t, store.Close())
			} else {
				s.fails(4, "--url", "stats")
				server, err := admin.Listen(t.Context(), store, 0, admin.Anyone)
				require.NoError(t, err)
				defer server.Close()
				s.flags = []string{"--url", server.URL}
				shell{t: t, flags: []string{"--url", server.URL + "x"}}.fails(6, "token", "stats")
			}
			test(t, s)
		})
	}
}

func TestEverydayCommands(t *testing.T) {
	bothWays(t, func(t *testing.T, s shell) {
		assert.Contains(t, s.ok("enqueue", "--delay", "1h", "-k", "o1", "-H", "a=b,c", "orders", "order 4711"), "Stored message 2")
		assert.Contains(t, s.ok("enqueue", "-k", "o1", "orders", "again", "--json"), `"duplicate":true`)
		s.given("from stdin").ok("enqueue", "orders")
		assert.Regexp(t, `(?s)3 +ready .*from stdin\n2 +delayed .* o1 +order 4711\n$`, s.ok("list", "orders"))
		assert.Regexp(t, `orders +1 +1 +0 +0`, s.ok("stats"))
		assert.Contains(t, s.ok("stats", "--json"), `"name":"orders","ready":1,"delayed":1`)
		assert.Contains(t, s.ok("show", "orders", "--key", "o1"), "a: b,c")

		_, hint := s.exits(0, "list", "orders", "-n", "1")
		assert.Contains(t, s.ok("list", "orders", "--after", regexp.MustCompile(`--after (\S+),`).FindStringSubmatch(hint)[1]), "order 4711")

		s.ok("reschedule", "orders", "2", "--at", "now")
		s.ok("pause", "orders", "--for", "1d")
		assert.Empty(t, s.ok("consume", "orders"))
		s.ok("resume", "orders")
		assert.Equal(t, "from stdin\n", s.ok("consume", "orders", "-n", "1"))
		s.fails(6, "--yes", "cancel", "orders", "2")
		s.fails(6, "remove 1 message from orders", "purge", "orders")
		s.ok("cancel", "orders", "2", "--yes")
		s.fails(3, "no message 2", "show", "orders", "2")
		s.fails(3, "no queue", "list", "typo")
		s.fails(2, "ambiguous", "enqueue", "orders", "x", "--delay", "60")
		s.ok("enqueue", "orders", "x")
		assert.Equal(t, "Removed 1 message.\n", s.ok("purge", "orders", "-y"))
	})
}

func TestFindACauseAndRedrive(t *testing.T) {
	bothWays(t, func(t *testing.T, s shell) {
		assert.Regexp(t, `1 +rejected .* 550 no such mailbox`, s.ok("list", "mail.dead", "--reason", "Rejected"))
		assert.Regexp(t, `(?s)Died +in mail as rejected.*"to": "a"`, s.ok("show", "mail.dead", "1"))
		s.fails(2, "--all", "redrive", "mail.dead")
		assert.Contains(t, s.ok("redrive", "mail", "--all"), "are in mail.dead")
		assert.Contains(t, s.ok("redrive", "mail.dead", "--all", "--cause", "421"), "0 dead letters")
		assert.Contains(t, s.ok("redrive", "mail.dead", "--all", "--cause", "550"), "1 dead letter.")
		assert.Contains(t, s.ok("stats", "mail", "--json"), `"redriven":1`)
		assert.JSONEq(t, `{"to":"a"}`, s.ok("consume", "mail"))
	})
}

func TestExportImportAndBackupKeepEverything(t *testing.T) {
	bothWays(t, func(t *testing.T, s shell) {
		s.given("\x00\xff\r\n").ok("enqueue", "mail", "--delay", "7d", "--ttl", "1h", "-k", "\xfe", "-H", "\xfd=\xfc")
		copied, restored, backup := onDir(t), onDir(t), filepath.Join(t.TempDir(), "backup.tar")
		s.ok("backup", backup)
		s.fails(2, "overwrites nothing", "backup", backup)
		restored.ok("restore", backup)
		ids := regexp.MustCompile(`"id":\d+`)
		for _, queue := range []string{"mail.dead", "mail"} {
			lines := s.ok("export", queue)
			assert.Contains(t, copied.given(lines).ok("import", queue), "Stored 1 message,")
			assert.Equal(t, ids.ReplaceAllString(lines, ""), ids.ReplaceAllString(copied.ok("export", queue), ""))
			assert.Equal(t, lines, restored.ok("export", queue))
		}
		copied.ok("redrive", "mail.dead", "1")
	})
}

func TestControlCharactersNeverComeOutRaw(t *testing.T) {
	const evil = "\x1b]0;owned\a\u009b2J\u202e\x7f\r"
	s := onDir(t)
	s.ok("enqueue", evil, evil, "-k", evil, "-H", evil+"="+evil, "--routing-key", evil)
	s.given(fmt.Sprintf(`{"dead_letter": true, "x-death": [{"queue": %[1]s, "reason": "rejected", "cause": %[1]s}]}`, `"\u001b[2J\u009b"`)).ok("import", "q.dead")
	s.fails(3, "no queue", "list", evil+"?")
	for _, args := range [][]string{{"stats"}, {"list", evil}, {"show", evil, "1"}, {"export", evil}, {"list", "q.dead"}, {"show", "q.dead", "2"}} {
		for _, out := range []string{s.ok(args...), s.ok(append(args, "--json")...)} {
			assert.False(t, strings.ContainsFunc(strings.ReplaceAll(out, "\n", ""), steers), "%q", out)
		}
	}
	assert.Equal(t, fmt.Sprintf("%q\n", evil), s.ok("consume", evil))
}

func TestLookingCreatesAndChangesNothing(t *testing.T) {
	s := onDir(t)
	looks := [][]string{{"stats"}, {"list", "q"}, {"show", "q", "1"}, {"export", "q"}, {"verify"}, {"backup", "-"}}
	for _, args := range append(looks, []string{"purge", "q", "-y"}, []string{"consume", "q"}, []string{"serve"}) {
		s.fails(3, "no store", args...)
		assert.NoDirExists(t, s.dir())
	}
	store, err := dueq.Open(s.dir(), &dueq.Options{Now: func() time.Time { return time.Now().Add(-time.Hour) }})
	require.NoError(t, err)
	q, err := store.Queue("q", nil)
	require.NoError(t, err)
	_, err = q.Enqueue(t.Context(), dueq.Message{TTL: time.Minute})
	require.NoError(t, errors.Join(err, store.Close()))
	for _, args := range looks {
		s.ok(args...)
	}
	assert.Contains(t, s.ok("stats", "--json"), `"ready":1`, "long expired, but nobody has opened the store to work")
}

type brokenPipe struct{}

func (brokenPipe) Write([]byte) (int, error) { return 0, io.ErrClosedPipe }

func TestConsumeAcksOnlyWhatItHasWritten(t *testing.T) {
	s := onDir(t)
	s.ok("enqueue", "q", "a")
	assert.Equal(t, 1, run(&app{ctx: t.Context(), stdout: brokenPipe{}, stderr: io.Discard}, append([]string{"consume", "q"}, s.flags...)))
	assert.Contains(t, s.ok("consume", "q", "--json"), `"attempt":1`)
}

func TestImportTakesFilesAsPeopleSaveThem(t *testing.T) {
	const clean = "{\"body\": \"café\"}\n{\"body\": \"b\"}\n"
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for _, file := range []string{
		"\uFEFF" + clean, utf16, strings.TrimSpace(clean), "\n \t\n" + strings.ReplaceAll(clean, "\n", " \r\n\r\n"), strings.ReplaceAll(clean, "\n", "\r"),
	} {
		s := onDir(t)
		s.given(file).ok("import", "q")
		assert.Equal(t, "café\nb\n", s.ok("consume", "q"), "%q", file)
	}
}

func TestImportStopsAtABadLineAndSaysWhatWasStored(t *testing.T) {
	for bad, cause := range map[string]string{`{"deliver_at": "2030-01-02"}`: "ambiguous", `{"headers": {"x-delay": "soon"}}`: "x-delay", `{"body": `: "EOF"} {
		good := strings.Repeat("{}\r\n", batchLines+500)
		s := onDir(t).given(good + "\r\n" + bad + "\r\n{}\r\n")
		stdout, stderr := s.exits(2, "import", "q")
		assert.Contains(t, stdout, fmt.Sprint("Stored ", batchLines+500))
		assert.Regexp(t, fmt.Sprintf(`(?s)line %d: .*%s.*--from-line %[1]d`, batchLines+502, cause), stderr)
		assert.Contains(t, s.ok("import", "q", "--from-line", fmt.Sprint(batchLines+503)), "Stored 1 message,")
		assert.Contains(t, s.ok("stats", "--json"), fmt.Sprint(`"ready":`, batchLines+501))
	}
}

func TestVerifyAndRepair(t *testing.T) {
	s, repaired := onDir(t), onDir(t)
	s.ok("enqueue", "q", "fine")
	s.ok("enqueue", "q", "victim")
	assert.Contains(t, s.ok("verify"), "sound")
	segments, err := filepath.Glob(filepath.Join(s.dir(), "dueq.wal", "0*"))
	require.NoError(t, err)
	content, err := os.ReadFile(segments[0])
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(segments[0], bytes.Replace(content, []byte("victim"), []byte("Victim"), 1), 0))

	stdout, stderr := s.exits(5, "verify")
	assert.Contains(t, stdout, "at offset")
	assert.Contains(t, stderr, "dueq repair")
	assert.Contains(t, s.ok("repair", repaired.dir()), "1 message whole and 1 damaged")
	assert.Equal(t, "fine\n", repaired.ok("consume", "q"))
}

func TestServe(t *testing.T) {
	s := onDir(t)
	s.ok("enqueue", "q", "a")
	ctx, stop := context.WithCancel(t.Context())
	output, stdout := io.Pipe()
	code := make(chan int)
	go func() {
		code <- run(&app{ctx: ctx, stdout: stdout, stderr: io.Discard}, append([]string{"serve", "--read-only"}, s.flags...))
	}()
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	served := shell{t: t, flags: []string{"--url", regexp.MustCompile(`http://127\.0\.0\.1:\d+/\?token=\w+`).FindString(line)}}
	assert.Contains(t, served.ok("list", "q"), "ready")
	served.fails(6, "not act", "purge", "q", "-y")
	stop()
	assert.Zero(t, <-code)
}

func TestUsage(t *testing.T) {
	s := shell{t: t}
	assert.Contains(t, s.ok("--help"), "Exit codes")
	s.fails(2, "--help")
	s.fails(2, "--dir or --url", "stats")
	s.fails(2, "http://", "stats", "--url", "nowhere")
	s.fails(2, "needs --dir", "verify")
}

func TestArgumentsAreTakenExactly(t *testing.T) {
	s := onDir(t)
	for _, key := range []string{"k\xfe", "k\xfd"} {
		assert.Contains(t, s.ok("enqueue", "q\xff", "a\xffb", "-k", key, "-H", "h=\xff"), "Stored message")
	}
	assert.Contains(t, s.ok("show", "q\xff", "-k", "k\xfd"), `h: "\xff"`)
	assert.Equal(t, "a\xffb\n", s.ok("consume", "q\xff", "--raw", "-n", "1"))
	s.ok("enqueue", "q", "")
	for _, args := range [][]string{{"redrive", "q.dead", "--all", "--cause", ""}, {"pause", "q", "--for", ""}, {"purge", ""}} {
		s.fails(2, "empty", args...)
	}
	s.fails(2, "ID or --key", "cancel", "q")
}

func TestImportFillsALimitedQueueAndHonoursExpiry(t *testing.T) {
	s := onDir(t)
	store, err := dueq.Open(s.dir(), nil)
	require.NoError(t, err)
	_, err = store.Queue("q", &dueq.QueueConfig{MaxLength: 100, Overflow: dueq.RejectPublishDLX})
	require.NoError(t, errors.Join(err, store.Close()))
	s.given(strings.Repeat(`{"expires_at": "2100-01-01T00:00:00Z"}`+"\n", 150)).fails(7, "line 101", "import", "q")
	assert.Regexp(t, `q +100 +0 +0 +0`, s.ok("stats"))
	assert.Contains(t, s.ok("list", "q", "--json"), `"expires_at":"2100`)
}

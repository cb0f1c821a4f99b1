package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/term"
)

// isTerminal takes a reader or a writer.
func isTerminal[T any](stream T) bool {
	f, ok := any(stream).(*os.File)
	return ok && term.IsTerminal(int(f.Fd()))
}

// steers reports whether a terminal would act on r, or reorder text for it, instead of showing it.
func steers(r rune) bool {
	return unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.Is(unicode.Bidi_Control, r)
}

// safe returns text as it is if that is harmless and cannot be mistaken, and otherwise quoted as in Go.
func safe[T ~string](text T) string {
	if s := string(text); utf8.ValidString(s) && !strings.ContainsFunc(s, steers) && !strings.HasPrefix(s, `"`) {
		return s
	}
	return strconv.Quote(string(text))
}

// safeJSON escapes the characters that JSON allows raw but a terminal would act on.
func safeJSON(text []byte) []byte {
	unsafe := func(r rune) bool { return r > '~' && steers(r) }
	var out []byte
	for i := bytes.IndexFunc(text, unsafe); i >= 0; i = bytes.IndexFunc(text, unsafe) {
		r, size := utf8.DecodeRune(text[i:])
		out, text = fmt.Appendf(append(out, text[:i]...), `\u%04x`, r), text[i+size:]
	}
	if out == nil {
		return text
	}
	return append(out, text...)
}

func writeJSON(w io.Writer, v any) error {
	text, err := json.Marshal(v)
	if err == nil {
		_, err = w.Write(append(safeJSON(text), '\n'))
	}
	return err
}

// result writes v for --json, and otherwise a line for people.
func (a *app) result(v any, format string, args ...any) error {
	if a.JSON {
		return writeJSON(a.stdout, v)
	}
	_, err := fmt.Fprintf(a.stdout, format+"\n", args...)
	return err
}

func (a *app) note(format string, args ...any) { _, _ = fmt.Fprintf(a.stderr, format+"\n", args...) }

func (a *app) reportError(err error) {
	for line := range strings.SplitSeq(err.Error(), "\n") {
		a.note("dueq: %s", safe(strings.ReplaceAll(line, "dueq: ", "")))
	}
}

// writeTable aligns rows whose cells are safe already.
func writeTable(w io.Writer, rows [][]string) error {
	var aligned bytes.Buffer
	table := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, strings.Join(row, "\t")) // into memory
	}
	_ = table.Flush()
	_, err := aligned.WriteTo(w)
	return err
}

func clip(cell string, width int) string {
	if runes := []rune(cell); len(runes) > width {
		return string(runes[:width-1]) + "…"
	}
	return cell
}

func clock(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(time.RFC3339)
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

var errNotConfirmed = errors.New("nothing was changed")

// confirm asks before something that cannot be undone.
func (a *app) confirm(format string, args ...any) error {
	if a.Yes {
		return nil
	}
	what := fmt.Sprintf(format, args...)
	if !isTerminal(a.stdin) {
		return fmt.Errorf("%w: this would %s, and there is no terminal to ask on; add --yes", errNotConfirmed, what)
	}
	_, _ = fmt.Fprintf(a.stderr, "This will %s. Go on? [y/N] ", what)
	answered := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(a.stdin).ReadString('\n')
		answered <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case answer := <-answered:
		if answer == "y" || answer == "yes" {
			return nil
		}
	case <-a.ctx.Done():
	}
	return errNotConfirmed
}

// A progress shows on the terminal that long work is going on, and how far it is.
type progress struct {
	atomic.Int64
	stop func()
}

// Write counts bytes.
func (p *progress) Write(b []byte) (int, error) {
	p.Add(int64(len(b)))
	return len(b), nil
}

func (a *app) showProgress(doing, unit string) *progress {
	p, done := &progress{stop: func() {}}, make(chan struct{})
	if !isTerminal(a.stderr) {
		return p
	}
	var showing sync.WaitGroup
	showing.Go(func() {
		const clearLine = "\r\x1b[K"
		for start, ticks, end := time.Now(), time.Tick(500*time.Millisecond), ""; ; end = clearLine {
			select {
			case <-done:
				_, _ = fmt.Fprint(a.stderr, end)
				return
			case <-ticks:
			}
			_, _ = fmt.Fprintf(a.stderr, "%s%s, %v", clearLine, doing, time.Since(start).Round(time.Second))
			if unit != "" {
				_, _ = fmt.Fprintf(a.stderr, ": %d %s", p.Load(), unit)
			}
		}
	})
	p.stop = sync.OnceFunc(func() {
		close(done)
		showing.Wait()
	})
	return p
}

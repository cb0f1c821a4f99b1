package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

func lineScanner(r io.Reader) *bufio.Scanner {
	lines := bufio.NewScanner(r)
	lines.Buffer(make([]byte, 256<<10), api.LongestLine)
	lines.Split(scanAnyLine)
	return lines
}

// scanAnyLine is bufio.ScanLines for which a lone CR ends a line too. JSON has none inside a string.
func scanAnyLine(data []byte, atEOF bool) (int, []byte, error) {
	if i := bytes.IndexAny(data, "\r\n"); i >= 0 && data[i] == '\r' && i+1 < len(data) && data[i+1] != '\n' {
		return i + 1, data[:i], nil
	}
	return bufio.ScanLines(data, atEOF)
}

type exportCmd struct{ selection }

func (cmd *exportCmd) Run(a *app) error {
	return a.connect(toLook, func(c *client) error {
		progress := a.showProgress("Exporting", "messages")
		defer progress.stop()
		if isTerminal(a.stdout) {
			progress.stop()
		}
		return c.download("export", cmd.params(), func(r io.Reader) error {
			lines, out := bufio.NewReader(r), bufio.NewWriterSize(a.stdout, 256<<10)
			for {
				line, err := lines.ReadBytes('\n') // half a line is never written
				if err == nil {
					_, err = out.Write(safeJSON(line))
				}
				if errors.Is(err, io.EOF) {
					return out.Flush()
				} else if err != nil {
					return errors.Join(err, out.Flush())
				}
				progress.Add(1)
			}
		})
	})
}

// input opens a file, or returns standard input for "-".
func (a *app) input(name string) (io.ReadCloser, error) {
	if name != "-" {
		f, err := os.Open(name)
		if err != nil {
			return nil, api.Invalidf("%v", err)
		}
		return f, nil
	}
	if isTerminal(a.stdin) {
		return nil, api.Invalidf("name a file, or give one on standard input")
	}
	return io.NopCloser(a.stdin), nil
}

type importCmd struct {
	Queue    string `arg:""`
	File     string `arg:"" optional:"" default:"-" help:"Standard input, if left out."`
	FromLine int    `placeholder:"N" help:"Pass over the lines before this one, to go on after a failure."`
}

// An importer sends lines in batches, each of which is stored whole or not at all.
type importer struct {
	client      *client
	queue       string
	interrupted func() error

	Stored     int `json:"stored"`
	Duplicates int `json:"duplicates"`
}

type numberedLine struct {
	number int
	text   []byte
}

const (
	batchLines = 2000
	batchBytes = 4 << 20
)

func (cmd *importCmd) Run(a *app) error {
	file, err := a.input(cmd.File)
	if err != nil {
		return err
	}
	defer file.Close()
	return a.connect(toCreate, func(c *client) error {
		c.ctx = context.WithoutCancel(a.ctx) // an interrupt must not leave a batch in doubt
		im, progress := &importer{client: c, queue: cmd.Queue, interrupted: a.ctx.Err}, a.showProgress("Importing", "lines")
		// A byte order mark says whether it is UTF-8 or, as from PowerShell, UTF-16.
		err := im.run(lineScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop))), cmd.FromLine, progress)
		progress.stop()
		return errors.Join(err, a.result(im, "Stored %s, and passed over %s.", plural(im.Stored, "message"), plural(im.Duplicates, "duplicate")))
	})
}

func (im *importer) run(lines *bufio.Scanner, fromLine int, progress *progress) error {
	var batch []numberedLine
	number, size := 0, 0
	for lines.Scan() {
		number++
		progress.Add(1)
		text := bytes.TrimSpace(lines.Bytes())
		if number < fromLine || len(text) == 0 {
			continue
		}
		if len(batch) == batchLines || size+len(text) > batchBytes {
			if err := im.send(batch); err != nil {
				return err
			}
			batch, size = batch[:0], 0
		}
		batch, size = append(batch, numberedLine{number, append(bytes.Clone(text), '\n')}), size+len(text)
	}
	if err := im.send(batch); err != nil || lines.Err() == nil {
		return err
	}
	if errors.Is(lines.Err(), bufio.ErrTooLong) {
		return stoppedAt(number+1, fmt.Errorf("%w: it has over %d bytes", dueq.ErrTooLarge, api.LongestLine))
	}
	return stoppedAt(number+1, lines.Err())
}

// send stores lines up to the first that is refused, which it finds by halving.
func (im *importer) send(batch []numberedLine) error {
	if len(batch) == 0 {
		return nil
	}
	if im.interrupted() != nil {
		return stoppedAt(batch[0].number, errInterrupted)
	}
	var body bytes.Buffer
	for _, line := range batch {
		body.Write(line.text)
	}
	receipts, err := call[[]api.Receipt](im.client, http.MethodPost, "enqueue", params{"queue": im.queue}, &body)
	_, answered := errors.AsType[*api.Error](err)
	switch {
	case err == nil:
	case !answered || errors.Is(err, dueq.ErrOutcomeUnknown):
		return fmt.Errorf("%w\nlines %d to %d may have been stored, all or none; those before were, and those after were not",
			err, batch[0].number, batch[len(batch)-1].number)
	case len(batch) > 1 && (errors.Is(err, dueq.ErrInvalid) || errors.Is(err, dueq.ErrTooLarge) || errors.Is(err, dueq.ErrQueueFull)):
		if err := im.send(batch[:len(batch)/2]); err != nil {
			return err
		}
		return im.send(batch[len(batch)/2:])
	default:
		return stoppedAt(batch[0].number, err)
	}
	for _, r := range receipts {
		if r.Duplicate {
			im.Duplicates++
		} else {
			im.Stored++
		}
	}
	return nil
}

func stoppedAt(line int, err error) error {
	return fmt.Errorf("line %d: %w. Nothing from that line on was stored; to go on from it, add --from-line %d", line, err, line)
}

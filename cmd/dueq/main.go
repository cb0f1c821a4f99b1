// Command dueq looks at and operates a dueq store: a closed one through --dir,
// or that of a running service through its admin API and --url.
package main

import (
	"context"
	"errors"
	"io"
	"os"
	"os/signal"
	"reflect"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

type commandLine struct {
	globals

	Stats  statsCmd  `cmd:"" group:"Look" help:"Show each queue's depths and ages."`
	List   listCmd   `cmd:"" group:"Look" help:"List a queue's messages in due order. QUEUE.dead has its dead letters."`
	Show   showCmd   `cmd:"" group:"Look" help:"Show one message with its history."`
	Export exportCmd `cmd:"" group:"Look" help:"Write a queue's messages as JSON Lines."`

	Enqueue    enqueueCmd    `cmd:"" group:"Act" help:"Store a message. Creates the store and the queue if need be."`
	Import     importCmd     `cmd:"" group:"Act" help:"Store the messages of a JSON Lines file. Creates the store and the queue if need be."`
	Consume    consumeCmd    `cmd:"" group:"Act" help:"Write out the messages that are due, acking each once it is written. A pipe counts as written: use --limit, not head."`
	Cancel     cancelCmd     `cmd:"" group:"Act" help:"Remove a message for good."`
	Reschedule rescheduleCmd `cmd:"" group:"Act" help:"Give a waiting message a new due time."`
	Redrive    redriveCmd    `cmd:"" group:"Act" help:"Send dead letters back to where they died."`
	Purge      purgeCmd      `cmd:"" group:"Act" help:"Remove all of a queue's waiting messages for good."`
	Pause      pauseCmd      `cmd:"" group:"Act" help:"Stop a queue's deliveries."`
	Resume     resumeCmd     `cmd:"" group:"Act" help:"End a pause."`

	Verify  verifyCmd  `cmd:"" group:"Maintain" help:"Check a closed store for damage."`
	Repair  repairCmd  `cmd:"" group:"Maintain" help:"Copy all that can be read of a damaged store to a new directory."`
	Backup  backupCmd  `cmd:"" group:"Maintain" help:"Write a consistent copy of the store to a new file."`
	Restore restoreCmd `cmd:"" group:"Maintain" help:"Make a store in --dir from a backup."`
	Serve   serveCmd   `cmd:"" group:"Maintain" help:"Open the store with its dashboard on loopback."`
}

type globals struct {
	Dir   string `short:"d" xor:"store" placeholder:"DIR" help:"The directory of a store that no service has open."`
	URL   string `short:"u" xor:"store" help:"Where a running service has mounted its admin handler."`
	Token string `env:"DUEQ_TOKEN" help:"A bearer token for a --url that has none."`
	JSON  bool   `help:"Write JSON instead of text."`
	Yes   bool   `short:"y" help:"Do not ask before removing messages."`
}

const description = `Look at and operate a dueq store.

A TIME is RFC 3339 with a zone, Unix milliseconds, "now", or a DURATION from now, such as 90s, 1h30m or 7d.

Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 not found, 4 the directory is in use,
5 the store is damaged, 6 not allowed or not confirmed, 7 no room in the queue or on the disk, or the key is taken.`

var exitCodes = []struct {
	err  error
	code int
}{
	{dueq.ErrInvalid, 2}, {dueq.ErrTooLarge, 2}, {dueq.ErrNotFound, 3}, {dueq.ErrLocked, 4}, {dueq.ErrCorrupt, 5},
	{api.ErrDenied, 6}, {errNotConfirmed, 6}, {dueq.ErrQueueFull, 7}, {dueq.ErrDiskFull, 7}, {dueq.ErrKeyTaken, 7},
}

var errInterrupted = errors.New("interrupted")

// An app is what a command runs in.
type app struct {
	globals
	ctx            context.Context
	stdin          io.Reader
	stdout, stderr io.Writer
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second interrupt ends even a blocked read
	// A closed pipe must be an error that lets the store close, not a crash that costs a message an attempt.
	signal.Ignore(syscall.SIGPIPE)
	os.Exit(run(&app{ctx: ctx, stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr}, os.Args[1:]))
}

func run(a *app, args []string) int {
	var cli commandLine
	helped := false
	parser := kong.Must(&cli, kong.Name("dueq"), kong.Description(description), kong.Writers(a.stdout, a.stderr),
		kong.KindMapper(reflect.String, kong.MapperFunc(exactString)),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true}), kong.Exit(func(int) { helped = true }))
	command, err := parser.Parse(args)
	if helped {
		return 0
	}
	if err != nil {
		err = api.Invalidf("%v (see dueq --help)", err)
	} else {
		a.globals = cli.globals
		err = command.Run(a)
	}
	if err == nil {
		return 0
	}
	switch {
	case errors.Is(err, syscall.EPIPE): // the reader, such as head, has had enough
	case errors.Is(err, context.Canceled):
		a.reportError(errInterrupted)
	default:
		a.reportError(err)
	}
	for _, c := range exitCodes {
		if errors.Is(err, c.err) {
			return c.code
		}
	}
	return 1
}

// exactString replaces kong's decoding, which would change bytes that are not
// UTF-8. It refuses an empty value: an unset shell variable must not widen an action.
func exactString(ctx *kong.DecodeContext, target reflect.Value) error {
	token, err := ctx.Scan.PopValue("value")
	if err != nil {
		return err
	}
	if token.String() == "" && ctx.Value.Name != "body" && ctx.Value.Name != "token" {
		return errors.New("it is empty")
	}
	target.SetString(token.String())
	return nil
}

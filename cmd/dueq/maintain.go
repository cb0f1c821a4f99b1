package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/admin"
	"github.com/dueq/dueq/internal/api"
	"github.com/dueq/dueq/internal/disk"
)

// onDir runs work that needs the directory itself.
func (a *app) onDir(doing string, work func() error) error {
	if a.Dir == "" {
		return api.Invalidf("this command needs --dir, and a store that no service has open")
	}
	defer a.showProgress(doing, "").stop()
	err := work()
	if errors.Is(err, dueq.ErrLocked) {
		return fmt.Errorf("%w; this command needs the store to itself, so stop the service, or use --url with another", err)
	}
	return err
}

func (a *app) writeReport(r *dueq.Report, ending string) error {
	type problem struct {
		File    string `json:"file"`
		Offset  int64  `json:"offset"`
		Problem string `json:"problem"`
	}
	var text strings.Builder
	problems := []problem{}
	for _, p := range r.Problems {
		problems = append(problems, problem(*p))
		fmt.Fprintf(&text, "%s at offset %d: %s\n", safe(p.File), p.Offset, safe(p.Problem))
	}
	if r.TornBytes > 0 {
		fmt.Fprintf(&text, "A crash left %s that were never confirmed; opening the store cuts them.\n", plural(r.TornBytes, "byte"))
	}
	if r.Messages+len(r.Damaged) == 0 && len(problems) > 0 {
		text.WriteString("No message could be checked past that.")
	} else {
		fmt.Fprintf(&text, "%s whole and %d damaged; %s.", plural(r.Messages, "message"), len(r.Damaged), plural(len(problems), "problem"))
	}
	return a.result(struct {
		Messages  int       `json:"messages"`
		Damaged   []dueq.ID `json:"damaged"`
		Problems  []problem `json:"problems"`
		TornBytes int       `json:"torn_bytes"`
	}{r.Messages, append([]dueq.ID{}, r.Damaged...), problems, r.TornBytes}, "%s%s", &text, ending)
}

type verifyCmd struct{}

func (*verifyCmd) Run(a *app) error {
	var report *dueq.Report
	err := a.onDir("Verifying", func() (err error) {
		report, err = dueq.Verify(a.ctx, a.Dir)
		return err
	})
	if report == nil {
		return err
	}
	if err != nil {
		return errors.Join(a.writeReport(report, ""), fmt.Errorf("%w; dueq repair copies what can be read to a new directory", dueq.ErrCorrupt))
	}
	return a.writeReport(report, " The store is sound.")
}

type repairCmd struct {
	To string `arg:"" help:"A new or empty directory. The damaged store is left as it is."`
}

func (cmd *repairCmd) Run(a *app) error {
	var report *dueq.Report
	if err := a.onDir("Repairing", func() (err error) {
		report, err = dueq.Repair(a.ctx, a.Dir, cmd.To)
		return err
	}); err != nil {
		return err
	}
	return a.writeReport(report, " The new store is in "+safe(cmd.To)+".")
}

type backupCmd struct {
	File string `arg:"" help:"A file that does not exist yet, or - for standard output."`
}

func (cmd *backupCmd) Run(a *app) error {
	if cmd.File == "-" && isTerminal(a.stdout) {
		return api.Invalidf("a backup is binary; name a file, or redirect standard output")
	}
	return a.connect(toLook, func(c *client) error {
		progress := a.showProgress("Backing up", "bytes")
		defer progress.stop()
		copyTo := func(w io.Writer) error {
			return c.download("backup", nil, func(r io.Reader) error {
				_, err := io.Copy(io.MultiWriter(w, progress), r)
				return err
			})
		}
		if cmd.File == "-" {
			return copyTo(a.stdout)
		}
		if err := writeNewFile(cmd.File, copyTo); err != nil {
			return err
		}
		progress.stop()
		return a.result(map[string]int64{"bytes": progress.Load()}, "Wrote %d bytes to %s.", progress.Load(), safe(cmd.File))
	})
}

// writeNewFile leaves a durable file, or none.
func writeNewFile(name string, fill func(io.Writer) error) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, disk.FilePerm)
	if errors.Is(err, fs.ErrExist) {
		return api.Invalidf("%s exists, and a backup overwrites nothing", name)
	} else if err != nil {
		return err
	}
	if err := errors.Join(fill(f), f.Sync(), f.Close()); err != nil {
		return errors.Join(err, os.Remove(name))
	}
	return disk.FS{}.SyncParent(name)
}

type restoreCmd struct {
	File string `arg:"" help:"A backup, or - for standard input."`
}

func (cmd *restoreCmd) Run(a *app) error {
	file, err := a.input(cmd.File)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := a.onDir("Restoring", func() error { return dueq.Restore(a.ctx, file, a.Dir) }); err != nil {
		return err
	}
	return a.result(map[string]string{"dir": a.Dir}, "Restored and verified %s.", safe(a.Dir))
}

type serveCmd struct {
	Port     uint16 `help:"A port on 127.0.0.1; any free one, if left out."`
	ReadOnly bool   `help:"Only look: offer no actions, and expire nothing."`
}

func (cmd *serveCmd) Run(a *app) (err error) {
	opts, act := toChange, admin.Anyone
	if cmd.ReadOnly {
		opts, act = toLook, admin.Nobody
	}
	var store *dueq.Store
	if err := a.onDir("Opening", func() (err error) {
		store, err = a.open(opts)
		return err
	}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	server, err := admin.Listen(a.ctx, store, int(cmd.Port), act)
	if err != nil {
		return err
	}
	if err = a.result(map[string]string{"url": server.URL}, "The dashboard is at %s\nPress Ctrl-C to stop.", server.URL); err == nil {
		<-a.ctx.Done()
	}
	return errors.Join(err, server.Close())
}

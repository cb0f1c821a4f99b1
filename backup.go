package dueq

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"time"

	"github.com/dueq/dueq/internal/disk"
)

// Backup writes the store as it is at one instant to w, as a tar archive for
// [Restore]. Producers and consumers go on meanwhile, but no space is reclaimed
// until it ends. Messages that are in flight are restored as after a crash.
func (s *Store) Backup(ctx context.Context, w io.Writer) error {
	if err := s.view(ctx, func() error { return nil }); err != nil {
		return err
	}
	s.compacting.Lock() // so that no pass is under way that has not seen this
	s.addBackups(+1)
	s.compacting.Unlock()
	defer s.addBackups(-1)
	err := s.withSnapshot(func(snap *snapshot) error {
		archive := tar.NewWriter(stoppableWriter{stoppableWriter{w, s.closing.done}, ctx.Done()})
		if err := s.writeBackup(archive, *snap); err != nil {
			return err
		}
		return archive.Close()
	})
	if errors.Is(err, ErrClosed) && ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

func (s *Store) addBackups(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backups += n
	s.considerCompaction()
}

func (s *Store) writeBackup(archive *tar.Writer, snap snapshot) error {
	begin := func(name string, size int64) error {
		return archive.WriteHeader(&tar.Header{Name: name, Size: size, Mode: disk.FilePerm, ModTime: time.Now()})
	}
	var needed []segment
	for i, live := range snap.liveBytes() {
		if g := snap.segments[i]; live > 0 || g == snap.newest() {
			needed = append(needed, g)
		}
	}
	snap.segments = needed
	for _, g := range needed {
		if err := begin(path.Join(logDir, segmentName(g.index)), g.size); err != nil {
			return err
		}
		for at := g.base; at < g.end(); at += scanBufferSize {
			b, err := s.segments.read(span{at, int(min(scanBufferSize, g.end()-at))})
			if err == nil {
				_, err = archive.Write(b)
			}
			if err != nil {
				return err
			}
		}
	}
	// The checkpoint comes last, so an archive that is cut short is no store.
	var size byteCounter
	_ = snap.writeCheckpoint(&size) // counting cannot fail
	if err := begin(checkpointFile, int64(size)); err != nil {
		return err
	}
	return snap.writeCheckpoint(archive)
}

// Restore makes a store in dir, which must be new or empty, from what
// [Store.Backup] wrote, and verifies it. If the backup is damaged, dir gets what
// [Repair] can read of it, and the error matches [ErrCorrupt]. After any other
// error, dir is as it was.
func Restore(ctx context.Context, r io.Reader, dir string) error {
	var report *Report
	err := buildStore(dir, func(scratch string) (string, error) {
		unpacked, repaired := filepath.Join(scratch, "backup"), filepath.Join(scratch, "repaired")
		err := unpack(ctx, tar.NewReader(r), unpacked)
		if err == nil {
			_, err = Verify(ctx, unpacked)
		}
		if !errors.Is(err, ErrCorrupt) {
			return unpacked, err
		}
		report, err = Repair(ctx, unpacked, repaired)
		return repaired, err
	})
	if err == nil && report != nil {
		return errorf(ErrCorrupt, "so was the backup; %s has what could be read (whole messages: %d; damaged, and now dead letters: %d)",
			dir, report.Messages, len(report.Damaged))
	}
	return err
}

func unpack(ctx context.Context, archive *tar.Reader, dir string) error {
	var d disk.FS
	if err := d.MkdirAll(filepath.Join(dir, logDir)); err != nil {
		return diskError(err)
	}
	for name := ""; name != checkpointFile; {
		if err := ctx.Err(); err != nil {
			return err
		}
		header, err := archive.Next()
		if err != nil {
			return errorf(ErrInvalid, "the backup is cut short, or is none: %w", err)
		}
		name = header.Name
		if _, ok := parseSegmentName(path.Base(name)); name != checkpointFile && (!ok || name != path.Join(logDir, path.Base(name))) {
			return errorf(ErrInvalid, "the backup holds %.100q, which is no file of a store", name)
		}
		err = d.WriteFile(filepath.Join(dir, filepath.FromSlash(name)), func(w io.Writer) error {
			_, err := io.CopyBuffer(w, archive, make([]byte, scanBufferSize))
			return err
		})
		if errors.Is(err, io.ErrUnexpectedEOF) {
			return errorf(ErrInvalid, "the backup is cut short in %s", name)
		} else if err != nil {
			return diskError(err)
		}
	}
	return nil
}

// buildStore has build make a store somewhere in a scratch directory inside dir,
// which may be a mount point, and then moves its files up. The checkpoint goes
// last, so a half-built store never passes for a whole one.
func buildStore(dir string, build func(scratch string) (built string, err error)) (err error) {
	if dir == "" {
		return errorf(ErrInvalid, "the directory's name is empty")
	}
	var d disk.FS
	files, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		defer func() {
			if err != nil {
				_ = os.Remove(dir) // if it is still empty
			}
		}()
		err = d.MkdirAll(dir)
	}
	if err != nil {
		return diskError(err)
	}
	if i := slices.IndexFunc(files, func(f fs.DirEntry) bool { return f.Name() != "lost+found" }); i >= 0 {
		return errorf(ErrInvalid, "%s is not empty: it has %q", dir, files[i].Name())
	}
	scratch, err := os.MkdirTemp(dir, "dueq.unfinished-")
	if err != nil {
		return diskError(err)
	}
	defer os.RemoveAll(scratch)
	built, err := build(scratch)
	for _, name := range []string{logDir, checkpointFile} {
		if err == nil {
			err = diskError(d.Rename(filepath.Join(built, name), filepath.Join(dir, name)))
		}
		if err == nil {
			err = diskError(d.SyncParent(filepath.Join(dir, name)))
		}
	}
	return err
}

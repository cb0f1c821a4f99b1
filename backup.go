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

type byteCounter int64

func (n *byteCounter) Write(b []byte) (int, error) {
	*n += byteCounter(len(b))
	return len(b), nil
}

// Restore makes a store in dir, which must be new or empty, from what
// [Store.Backup] wrote. It verifies the result, and leaves nothing if it fails.
func Restore(ctx context.Context, r io.Reader, dir string) error {
	return buildStore(dir, func(temp string) error {
		var d disk.FS
		if err := d.MkdirAll(filepath.Join(temp, logDir)); err != nil {
			return diskError(err)
		}
		for archive, name := tar.NewReader(r), ""; name != checkpointFile; {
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
			err = d.WriteFile(filepath.Join(temp, filepath.FromSlash(name)), func(w io.Writer) error {
				_, err := io.CopyBuffer(w, archive, make([]byte, scanBufferSize))
				return err
			})
			if errors.Is(err, io.ErrUnexpectedEOF) {
				return errorf(ErrInvalid, "the backup is cut short in %s", name)
			} else if err != nil {
				return diskError(err)
			}
		}
		_, err := Verify(ctx, temp)
		return err
	})
}

// buildStore has fill make a store beside dir, and then puts that in its place,
// so that a half-built store never passes for a whole one.
func buildStore(dir string, fill func(temp string) error) error {
	if dir == "" {
		return errorf(ErrInvalid, "the directory's name is empty")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return diskError(err)
	}
	files, err := os.ReadDir(dir)
	if len(files) > 0 {
		return errorf(ErrInvalid, "%s is not empty", dir)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return diskError(err)
	}
	var d disk.FS
	if err := errors.Join(d.Remove(dir), d.MkdirAll(filepath.Dir(dir))); err != nil {
		return diskError(err)
	}
	temp, err := os.MkdirTemp(filepath.Dir(dir), filepath.Base(dir)+disk.TempSuffix)
	if err != nil {
		return diskError(err)
	}
	defer os.RemoveAll(temp) // gone already, unless there is an error to report
	if err := fill(temp); err != nil {
		return err
	}
	if err := d.Rename(temp, dir); err != nil {
		return diskError(err)
	}
	return diskError(d.SyncParent(dir))
}

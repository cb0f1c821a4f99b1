package disk

import (
	"errors"
	"io"
	"os"
)

// TempSuffix marks a file that WriteFile has not finished.
const TempSuffix = ".tmp"

// syncEvery bounds a large file's unsynced bytes, since another file's fsync
// may have to wait for them.
const syncEvery = 2 << 20

// WriteFile replaces path, durably and all at once, with what fill writes.
func (d FS) WriteFile(path string, fill func(io.Writer) error) error {
	temp := path + TempSuffix
	f, err := d.Open(temp, os.O_TRUNC)
	if err != nil {
		return err
	}
	if err = fill(&pacedWriter{fs: d, file: f}); err == nil {
		err = d.Sync(f)
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = d.Rename(temp, path)
	}
	if err != nil {
		return errors.Join(err, d.Remove(temp))
	}
	return d.SyncParent(path)
}

// WriteBytes is WriteFile for contents that are at hand.
func (d FS) WriteBytes(path string, b []byte) error {
	return d.WriteFile(path, func(w io.Writer) error {
		_, err := w.Write(b)
		return err
	})
}

type pacedWriter struct {
	fs           FS
	file         *os.File
	size, synced int64
}

func (w *pacedWriter) Write(b []byte) (int, error) {
	if err := w.fs.WriteAt(w.file, b, w.size); err != nil {
		return 0, err
	}
	w.size += int64(len(b))
	if w.size-w.synced < syncEvery {
		return len(b), nil
	}
	w.synced = w.size
	return len(b), w.fs.Sync(w.file)
}

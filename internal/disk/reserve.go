package disk

import (
	"crypto/rand"
	"errors"
	"os"
	"sync"
	"sync/atomic"
)

// reserveStep is the least by which a Reserve changes size.
const reserveStep = 64 << 10

// filler is random, so that a compressing file system cannot shrink it.
var filler = sync.OnceValue(func() []byte {
	b := make([]byte, reserveStep)
	_, _ = rand.Read(b) // never fails
	return b
})

// A Reserve is a file that takes up space in order to give it back when the
// disk is full. Its contents mean nothing. It is safe for concurrent use.
type Reserve struct {
	fs   FS
	file *os.File
	mu   sync.Mutex // serialises changes of size
	size atomic.Int64
}

// OpenReserve opens or creates the reserve at path.
func (d FS) OpenReserve(path string) (*Reserve, error) {
	f, err := d.Open(path, 0)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	r := &Reserve{fs: d, file: f}
	r.size.Store(info.Size())
	return r, nil
}

// Size returns the bytes held back.
func (r *Reserve) Size() int64 { return r.size.Load() }

// Grow holds back at least size bytes. On failure it keeps what it got.
func (r *Reserve) Grow(size int64) error {
	for r.Size() < size {
		if err := r.growStep(); err != nil {
			return err
		}
	}
	return nil
}

func (r *Reserve) growStep() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.fs.WriteAt(r.file, filler(), r.Size()); err != nil {
		return errors.Join(err, r.fs.Truncate(r.file, r.Size()))
	}
	r.size.Add(reserveStep)
	return nil
}

// Shrink gives back what is held beyond size.
func (r *Reserve) Shrink(size int64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if size >= r.Size() {
		return nil
	}
	if err := r.fs.Truncate(r.file, size); err != nil {
		return err
	}
	r.size.Store(size)
	return nil
}

// Spend calls write, which needs about n bytes and leaves nothing behind if it
// fails, giving back space for as long as it finds the disk full. The space
// goes in parts, and what is left of them is taken back, because whoever filled
// the disk will take what is free.
func (r *Reserve) Spend(n int64, write func() error) error {
	err := write()
	if !IsFull(err) {
		return err
	}
	defer r.Grow(r.Size()) //nolint:errcheck // as far as it goes
	for part := n + reserveStep; IsFull(err) && r.Size() > 0; part *= 2 {
		if err := r.Shrink(max(0, r.Size()-part)); err != nil {
			return err
		}
		err = write()
	}
	return err
}

// Close closes the file and leaves the space held.
func (r *Reserve) Close() error { return r.file.Close() }

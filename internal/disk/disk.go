// Package disk holds the file operations that durability depends on.
package disk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Permissions keep a store private to its owner.
const (
	FilePerm = 0o600
	DirPerm  = 0o700
)

// An Op is a kind of change to the file system.
type Op string

// The operations that a Hook sees.
const (
	OpCreate   Op = "create"
	OpWrite    Op = "write"
	OpTruncate Op = "truncate"
	OpSync     Op = "sync"
	OpSyncDir  Op = "syncdir"
	OpRename   Op = "rename"
	OpRemove   Op = "remove"
)

// A Hook stands between an operation and the file system, so that tests can
// fail it or cut the power around it. It calls do to let it happen.
type Hook func(op Op, path string, do func() error) error

// FS changes files. The zero value does so directly.
type FS struct{ Hook Hook }

// Do runs an operation that has no method here.
func (d FS) Do(op Op, path string, do func() error) error {
	if d.Hook == nil {
		return do()
	}
	return d.Hook(op, path, do)
}

// Open opens path for reading and writing, creating it if need be.
func (d FS) Open(path string, flag int) (f *os.File, err error) {
	err = d.Do(OpCreate, path, func() error {
		f, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE|flag, FilePerm)
		return err
	})
	return f, err
}

// WriteAt writes all of b to f.
func (d FS) WriteAt(f *os.File, b []byte, offset int64) error {
	return d.Do(OpWrite, f.Name(), func() error {
		_, err := f.WriteAt(b, offset)
		return err
	})
}

// Truncate sets the size of f.
func (d FS) Truncate(f *os.File, size int64) error {
	return d.Do(OpTruncate, f.Name(), func() error { return f.Truncate(size) })
}

// Sync makes the contents and size of f durable.
func (d FS) Sync(f *os.File) error {
	return d.Do(OpSync, f.Name(), func() error { return syncData(f) })
}

// SyncDir makes the entries of an open directory durable.
func (d FS) SyncDir(dir *os.File) error {
	return d.Do(OpSyncDir, dir.Name(), func() error { return syncDir(dir) })
}

// SyncParent makes the name of path durable.
func (d FS) SyncParent(path string) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(d.SyncDir(dir), dir.Close())
}

// Rename moves a file, replacing any at the new path.
func (d FS) Rename(from, to string) error {
	return d.Do(OpRename, to, func() error { return os.Rename(from, to) })
}

// Remove deletes path if it exists.
func (d FS) Remove(path string) error {
	err := d.Do(OpRemove, path, func() error { return os.Remove(path) })
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// MkdirAll creates path and its missing parents, durably.
func (d FS) MkdirAll(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) || filepath.Dir(path) == path {
		return err
	}
	if err := d.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	err := d.Do(OpCreate, path, func() error { return os.MkdirAll(path, DirPerm) })
	if err != nil {
		return err
	}
	return d.SyncParent(path)
}

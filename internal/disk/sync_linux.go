package disk

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// syncData skips the write of timestamps that fsync would add.
func syncData(f *os.File) error {
	conn, err := f.SyscallConn()
	if err != nil {
		return err
	}
	var syncErr error = unix.EINTR
	err = conn.Control(func(fd uintptr) {
		for errors.Is(syncErr, unix.EINTR) {
			syncErr = unix.Fdatasync(int(fd))
		}
	})
	if err != nil {
		syncErr = os.ErrClosed // the only way in which Control fails, but it does not say so
	}
	if syncErr != nil {
		return &os.PathError{Op: "sync", Path: f.Name(), Err: syncErr}
	}
	return nil
}

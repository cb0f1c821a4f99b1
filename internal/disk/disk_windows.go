package disk

import (
	"errors"
	"os"

	"golang.org/x/sys/windows"
)

// IsFull reports whether err says that there is no room to write.
func IsFull(err error) bool {
	return errors.Is(err, windows.ERROR_DISK_FULL) || errors.Is(err, windows.ERROR_HANDLE_DISK_FULL)
}

// Free returns the bytes that can still be written under dir.
func Free(dir string) (int64, error) {
	path, err := windows.UTF16PtrFromString(dir)
	if err != nil {
		return 0, err
	}
	var free uint64
	err = windows.GetDiskFreeSpaceEx(path, &free, nil, nil)
	return int64(free), err
}

// OpenFileLimit returns how many files the process may have open.
func OpenFileLimit() uint64 { return 1 << 24 }

// Windows cannot flush a directory that os.Open opened; NTFS journals its entries.
func syncDir(*os.File) error { return nil }

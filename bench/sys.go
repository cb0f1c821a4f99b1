package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/dueq/dueq/bench/peers"
)

func millis(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// probeSync measures plain append+fsync calls per second, as a record of the disk's state.
func probeSync(dir string) float64 {
	f, err := os.Create(filepath.Join(dir, "probe"))
	must(err)
	defer f.Close()
	n, start := 0, time.Now()
	for ; time.Since(start) < 100*time.Millisecond; n++ {
		_, err := f.Write(make([]byte, bodySize))
		must(err)
		must(f.Sync())
	}
	return float64(n) / time.Since(start).Seconds()
}

// residentMB is the RSS of this process, after a forced collection, plus that of q's server.
func residentMB(q peers.Queue) float64 {
	debug.FreeOSMemory()
	pids := []int{os.Getpid()}
	if e, ok := q.(peers.External); ok {
		pids = append(pids, e.ServerPID())
	}
	pages := 0
	for _, pid := range pids {
		text, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
		must(err)
		n, err := strconv.Atoi(strings.Fields(string(text))[1])
		must(err)
		pages += n
	}
	return float64(pages*os.Getpagesize()) / 1e6
}

// diskMB is the space allocated to the files under dir.
func diskMB(dir string) float64 {
	var blocks int64
	must(filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil { // a compaction may remove files under us
			blocks += info.Sys().(*syscall.Stat_t).Blocks
		}
		return nil
	}))
	return float64(blocks*512) / 1e6
}

// machineCPU is the user, nice and system time of the whole machine.
func machineCPU() time.Duration {
	text, err := os.ReadFile("/proc/stat")
	must(err)
	var user, nice, system time.Duration
	_, err = fmt.Sscanf(string(text), "cpu %d %d %d", &user, &nice, &system)
	must(err)
	return (user + nice + system) * 10 * time.Millisecond
}

func childrenCPU() time.Duration {
	var u syscall.Rusage
	must(syscall.Getrusage(syscall.RUSAGE_CHILDREN, &u))
	return time.Duration(u.Utime.Nano() + u.Stime.Nano())
}

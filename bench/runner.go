package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// runner is the parent side: it gives each measurement a fresh directory and process.
type runner struct {
	root      string
	retakes   int
	strace    bool
	syncDelay time.Duration
}

// runQuiet retakes disturbed measurements. It looks only at foreign load, never at the result.
func (r runner) runQuiet(ctx context.Context, s Spec) Result {
	for n := 0; ; n++ {
		res := r.run(ctx, s)
		if n >= r.retakes || res.Error != "" || res.Metrics["other_cores"] <= 0.1 {
			res.Metrics["retakes"] = float64(n)
			return res
		}
	}
}

func (r runner) run(ctx context.Context, s Spec) Result {
	began := time.Now()
	tmp, err := os.MkdirTemp(r.root, "dueq-bench-")
	must(err)
	defer func() {
		os.RemoveAll(tmp)
		syscall.Sync() // so that this run's writeback is not charged to the next
	}()
	s.Dir = filepath.Join(tmp, "data")
	must(os.Mkdir(s.Dir, 0o755))
	probe := probeSync(tmp)

	var res Result
	if s.Workload == "backlog" {
		res = r.backlog(ctx, s)
	} else {
		busy, ours := machineCPU(), childrenCPU()
		res = r.spawn(ctx, s, false)
		// CPU used by anything else (kernel threads included), in cores: was the machine quiet?
		res.Metrics["other_cores"] = max(0, (machineCPU()-busy-(childrenCPU()-ours)).Seconds()/time.Since(began).Seconds())
	}
	res.Metrics["raw_fsync_per_s"] = probe
	res.Metrics["wall_s"] = time.Since(began).Seconds()
	if fastest, ok := res.Metrics["min_call_ms"]; ok && fastest < millis(r.syncDelay) {
		res.Error = "an enqueue returned without waiting for an fsync"
	}
	return res
}

// spawn runs one child in its own process group, which holds any server it
// starts. With crash set, the group gets SIGKILL as soon as the child has reported.
func (r runner) spawn(ctx context.Context, s Spec, crash bool) Result {
	limit := time.Duration(max(1, s.Scale)*float64(time.Minute)) + s.Lead
	if s.Workload == "backlog" {
		limit *= 3
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()

	self, err := os.Executable()
	must(err)
	spec, err := json.Marshal(s)
	must(err)
	argv := []string{self, "-child", string(spec)}
	trace, traced := s.Dir+".strace", r.strace || r.syncDelay > 0
	if traced {
		pre := []string{"strace", "-f", "-qq", "-ttt", "--seccomp-bpf", "-e", "signal=none", "-e", "trace=fsync,fdatasync", "-o", trace}
		if r.syncDelay > 0 {
			pre = append(pre, "-e", fmt.Sprintf("inject=fsync,fdatasync:delay_exit=%d", r.syncDelay.Microseconds()))
		}
		argv = append(pre, argv...)
	}
	stderr, err := os.Create(s.Dir + ".log")
	must(err)
	defer stderr.Close()

	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Stderr = stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	stdout, err := cmd.StdoutPipe()
	must(err)
	must(cmd.Start())

	res := Result{Peer: s.Peer, Workload: s.Workload, Metrics: map[string]float64{}}
	readErr := json.NewDecoder(stdout).Decode(&res)
	if crash || readErr != nil {
		_ = cmd.Cancel() // fails only if it has exited
	}
	if err := cmd.Wait(); readErr != nil || err != nil && !crash {
		text, _ := os.ReadFile(stderr.Name())
		res.Error = fmt.Sprintf("child failed (%v): %s", cmp.Or(ctx.Err(), err, readErr), text[max(0, len(text)-600):])
	}
	if traced && res.Metrics["n"] > 0 {
		res.Metrics["syncs_per_msg"] = float64(countSyncs(trace, res.Start, res.End)) / res.Metrics["n"]
	}
	return res
}

// countSyncs counts the calls in a strace log that began inside the timed window.
func countSyncs(path string, from, to time.Time) (n int) {
	text, err := os.ReadFile(path)
	must(err)
	for line := range strings.Lines(string(text)) {
		f := strings.Fields(line) // pid, time, call
		if len(f) < 3 || !strings.Contains(f[2], "sync(") {
			continue
		}
		sec, _ := strconv.ParseFloat(f[1], 64)
		if t := time.UnixMicro(int64(sec * 1e6)); !t.Before(from) && !t.After(to) {
			n++
		}
	}
	return n
}

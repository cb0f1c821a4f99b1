package dueq

import (
	"bufio"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func execute(command ...string) error {
	if output, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", command[0], err, output)
	}
	return nil
}

// orSkip skips a test that this machine cannot run, unless DUEQ_NO_SKIP forbids that.
func orSkip(t *testing.T, err error) {
	t.Helper()
	if err != nil && os.Getenv("DUEQ_NO_SKIP") == "" {
		t.Skipf("this test needs root, to mount a file system: %v", err)
	}
	require.NoError(t, err)
}

// mount mounts a file system on a new directory for the rest of the test.
func mount(t *testing.T, args ...string) string {
	t.Helper()
	dir := t.TempDir()
	orSkip(t, execute(append(append([]string{"mount"}, args...), dir)...))
	t.Cleanup(func() { assert.NoError(t, execute("umount", dir)) })
	return dir
}

// The image file has only what ext4 has sent to its device, so a copy of it is the disk after a power cut.
func TestPowerCutOnExt4(t *testing.T) {
	if dir := os.Getenv(childDirEnv); dir != "" {
		runLoad(t, dir, baseSeed(t))
	}
	for round := range effort(2, 20) {
		scratch, l := t.TempDir(), newLedger()
		live, cut := filepath.Join(scratch, "live.img"), filepath.Join(scratch, "cut.img")
		orSkip(t, execute("mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", live, "32M"))
		cmd := child(t, filepath.Join(mount(t, "-o", "loop,commit=600", live), "store"), 4*uint64(round)+1)
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		var said strings.Builder
		lines := bufio.NewScanner(stdout)
		for n := 0; lines.Scan(); n++ {
			if said.WriteString(lines.Text() + "\n"); n == 3000+1000*round {
				require.NoError(t, cmd.Process.Signal(syscall.SIGSTOP))
				require.NoError(t, errorOf(syscall.Wait4(cmd.Process.Pid, nil, syscall.WUNTRACED, nil)))
				require.NoError(t, execute("cp", live, cut))
				require.NoError(t, cmd.Process.Kill())
			}
		}
		require.Error(t, cmd.Wait())

		dir := filepath.Join(mount(t, "-o", "loop", cut), "store")
		l.read(t, said.String())
		l.audit(t, dir)
		assert.Positive(t, l.removed)
		require.NoError(t, errorOf(Verify(bg, dir)))
		s, err := Open(dir, &Options{Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		require.NoError(t, s.Close())
	}
}

package peers

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	_ "github.com/mattn/go-sqlite3"
)

// pollInterval is given to every peer that polls for due messages.
const pollInterval = 10 * time.Millisecond

// fanWidth is the concurrency that stands in for a batch call where a peer has none.
const fanWidth = 64

var bg = context.Background()

// background is a set of goroutines that can be stopped together.
type background struct {
	ctx    context.Context
	cancel context.CancelFunc
	sync.WaitGroup
}

func newBackground() *background {
	b := &background{}
	b.ctx, b.cancel = context.WithCancel(bg)
	return b
}

func (b *background) stop() { b.cancel(); b.Wait() }

// check fails the run on a consumer-side error, unless the queue is closing.
func (b *background) check(what string, err error) {
	if err != nil && b.ctx.Err() == nil {
		log.Fatalf("%s: %v", what, err)
	}
}

// dispatch hands what one goroutine gets from next, until that fails, to n that work on it.
func dispatch[T any](b *background, what string, n, buffer int, next func() (T, error), work func(T) error) {
	items := make(chan T, buffer)
	b.Go(func() {
		defer close(items)
		for b.ctx.Err() == nil {
			item, err := next()
			if err != nil {
				b.check(what+" receive", err)
				return
			}
			items <- item
		}
	})
	for range n {
		b.Go(func() {
			for item := range items {
				b.check(what+" ack", work(item))
			}
		})
	}
}

func fanOut(ms []Msg, enqueue func(Msg) error) error {
	var wg sync.WaitGroup
	errs := make([]error, fanWidth)
	for w := range fanWidth {
		wg.Go(func() {
			for i := w; i < len(ms) && errs[w] == nil; i += fanWidth {
				errs[w] = enqueue(ms[i])
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

// delay converts a due time for APIs that take a non-negative duration.
func delay(m Msg) time.Duration {
	if m.Due.IsZero() {
		return 0
	}
	return max(0, time.Until(m.Due))
}

// openSQLite opens a WAL, synchronous=FULL database on one connection, as both
// River and goqite advise, with a 64 MB page cache and cached statements.
func openSQLite(dir string) (db *sql.DB, fresh bool, err error) {
	path := filepath.Join(dir, "queue.db")
	_, statErr := os.Stat(path)
	db, err = sql.Open("sqlite3", path+"?_journal=WAL&_sync=FULL&_timeout=5000&_txlock=immediate&_cache_size=-64000&_stmt_cache_size=64")
	if err != nil {
		return nil, false, err
	}
	db.SetMaxOpenConns(1)
	var level int
	if err := db.QueryRow("pragma synchronous").Scan(&level); err != nil || level != 2 {
		return nil, false, fmt.Errorf("synchronous=%d, want 2 (FULL): %w", level, err)
	}
	return db, statErr != nil, nil
}

// daemon is a server process that listens on loopback.
type daemon struct {
	addr   string
	cmd    *exec.Cmd
	exited chan struct{}
}

// startDaemon runs argv(port) on a free loopback port and waits until ping succeeds.
func startDaemon(argv func(port string) []string, ping func(addr string) error) (*daemon, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	d := &daemon{addr: l.Addr().String(), exited: make(chan struct{})}
	l.Close()
	_, port, _ := net.SplitHostPort(d.addr)
	args := argv(port)
	d.cmd = exec.Command(args[0], args[1:]...)
	d.cmd.Stdout, d.cmd.Stderr = os.Stderr, os.Stderr
	if err := d.cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		defer close(d.exited)
		_ = d.cmd.Wait() // ProcessState has the result
	}()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); {
		select {
		case <-d.exited:
			return nil, fmt.Errorf("%s exited: %v", args[0], d.cmd.ProcessState)
		case <-time.After(2 * time.Millisecond):
		}
		if err = ping(d.addr); err == nil {
			return d, nil
		}
	}
	return nil, fmt.Errorf("%s not ready: %w", args[0], errors.Join(err, d.stop()))
}

func (d *daemon) ServerPID() int { return d.cmd.Process.Pid }

func (d *daemon) stop() error {
	_ = d.cmd.Process.Signal(syscall.SIGTERM) // fails only if it has exited
	select {
	case <-d.exited:
		return nil
	case <-time.After(20 * time.Second):
		return errors.Join(errors.New("server ignored SIGTERM"), d.cmd.Process.Kill())
	}
}

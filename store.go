package dueq

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/dueq/dueq/internal/disk"
)

// A Store is a directory of queues. All its methods, and those of its queues
// and deliveries, are safe for concurrent use.
type Store struct {
	dir      string
	opts     Options
	salt     uint32
	lock     *flock.Flock
	segments *segmentSet
	log      *commitLog    // nil if read-only
	reserve  *disk.Reserve // likewise

	mu sync.Mutex // guards what follows, except where those structs say otherwise
	state
	pipeline
	schedule
	leaseTable
	compactor
	space
	tx      txn
	scratch []byte
	nextID  ID

	running bool // Open has finished, and Close has not begun
	closed  bool

	lifecycle
	background sync.WaitGroup
}

// Open opens the store in dir, creating it if there is none, and recovers from
// a crash if there was one. Nil options are the safe defaults. Only one Store
// can have a directory at a time; another gets [ErrLocked].
func Open(dir string, opts *Options) (*Store, error) {
	s, err := lockStore(dir, opts)
	if err != nil {
		return nil, err
	}
	if err := s.start(); err != nil {
		_ = s.closeFiles() // err says more
		return nil, err
	}
	return s, nil
}

// lockStore returns an empty Store that holds the directory's lock.
func lockStore(dir string, o *Options) (*Store, error) {
	opts, err := o.withDefaults()
	if err != nil {
		return nil, err
	}
	if dir == "" {
		return nil, errorf(ErrInvalid, "the directory's name is empty")
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, diskError(err)
	}
	s := &Store{
		dir: dir, opts: opts,
		lock:     flock.New(filepath.Join(dir, lockFile), flock.SetPermissions(disk.FilePerm)),
		segments: newSegmentSet(filepath.Join(dir, logDir)),
	}
	s.init(opts.Logger)
	s.state, s.tx.Store = newState(s), s
	s.schedule = schedule{opened: time.Now(), wakeUp: newAlarm(), flushUp: newAlarm()}
	s.leases, s.compactionDue, s.lookAgain = map[ID]*lease{}, make(chan struct{}, 1), newAlarm()

	if opts.ReadOnly || opts.MustExist {
		var exists bool
		if exists, err = s.exists(); err == nil && !exists {
			return nil, errorf(ErrNotFound, "there is no store in %s", dir)
		}
	} else {
		err = opts.fs.MkdirAll(dir)
	}
	if err != nil {
		return nil, diskError(err)
	}
	tryLock := s.lock.TryLock
	if opts.ReadOnly {
		tryLock = s.lock.TryRLock
	}
	if locked, err := tryLock(); !locked {
		return nil, cmp.Or(diskError(err), errorf(ErrLocked, "%s is already open", dir))
	}
	return s, nil
}

func (s *Store) start() error {
	exists, err := s.exists()
	if err == nil && !exists {
		err = s.create()
	}
	if err != nil {
		return diskError(err)
	}
	tail, err := s.load()
	if err != nil {
		return diskError(err)
	}
	if len(tail.torn) > 0 {
		s.idLimit += idBlock // in case the commit that set IDs aside is among the losses
	}
	s.nextID, s.writtenIDs, s.syncedIDLimit = s.idLimit, s.idLimit, s.idLimit
	s.written, s.synced, s.visible = tail.newest.end(), tail.newest.end(), tail.newest.end()
	s.openCommit(s.written)
	for _, g := range s.segments.all() {
		s.logBytes += g.size
	}
	s.observe()
	s.build(s.messages.all())
	if s.opts.ReadOnly {
		return nil
	}

	if err := s.mend(tail); err != nil {
		return diskError(err)
	}
	if err := s.requeueCrashed(); err != nil {
		return err
	}
	s.mu.Lock() // OnDeadLetter may be running already
	defer s.mu.Unlock()
	s.measureRoom()
	s.running = true
	s.rearm()
	s.considerCompaction()
	s.background.Go(s.runScheduler)
	s.background.Go(s.runFlusher)
	s.background.Go(s.runCompactor)
	return nil
}

// Err returns nil, or the failure after which the store refuses every write
// until it is reopened: in practice, a failed fsync.
func (s *Store) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil {
		return nil
	}
	return s.outcomeUnknown()
}

// Shutdown stops deliveries, waits for running handlers to finish, and closes
// the store. Handlers can use the store meanwhile. If ctx ends first, Shutdown
// closes the store at once and returns the context's error.
func (s *Store) Shutdown(ctx context.Context) error { return s.shutdown(ctx, s.Close) }

// Close makes every change durable and releases the directory. Blocked calls
// and Consume return [ErrClosed]. It does not wait for handlers: their contexts
// end, and unacked messages go back at no cost of an attempt. Further calls of
// Close return nil.
func (s *Store) Close() (err error) {
	s.closeOnce.Do(func() {
		s.closing.reach()
		err = s.releaseAll()
		s.background.Wait()
		s.compacting.Lock()
		defer s.compacting.Unlock()
		if err == nil && s.log != nil && s.log.newest != s.checkpointed {
			err = s.withSnapshot(func(snap *snapshot) error { return s.checkpoint(snap, nil) })
		}
		if err == nil && s.log != nil {
			err = diskError(s.log.trim())
		}
		err = cmp.Or(err, diskError(s.closeFiles()))
		<-s.logs.drained()
	})
	return err
}

// releaseAll is the store's last transaction.
func (s *Store) releaseAll() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.released.reach()
	s.closed, s.running = true, false
	s.stopDelivering()
	if s.opts.ReadOnly {
		return nil
	}
	for range writeTries {
		if s.failure != nil {
			return s.outcomeUnknown()
		}
		var answer error
		answer, err = s.runAndUnlock(synced, func(tx *txn) error {
			if tx.nextID != tx.idLimit {
				tx.record(&record{kind: recordIDs, entry: entry{id: tx.nextID}})
			}
			return tx.releaseLeases()
		})
		s.mu.Lock()
		if err == nil {
			return answer
		}
	}
	return err
}

func (s *Store) closeFiles() error {
	s.syncMu.Lock()
	defer s.syncMu.Unlock()
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	var errs []error
	if s.log != nil {
		errs = append(errs, s.log.close())
	}
	if s.reserve != nil {
		errs = append(errs, s.reserve.Close())
	}
	s.segments.close()
	return errors.Join(append(errs, s.lock.Unlock())...)
}

package dueq

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"
)

// A lifecycle is the stages by which a store of either kind winds down, and
// its calls of the user's Logger and OnDeadLetter.
type lifecycle struct {
	logger        *slog.Logger
	logs, notices mailbox

	stopping stage // no more deliveries
	idle     stage // stopping, and no Consume is running
	closing  stage // Close has begun
	released stage // no handler's result can be stored any more

	consumersMu sync.Mutex
	consumers   int
	closeOnce   sync.Once
}

// A stage is reached once.
type stage struct {
	done  chan struct{}
	reach func()
}

func (s stage) reached() bool { return isClosed(s.done) }

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// signal leaves a token in a channel of capacity one.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (l *lifecycle) init(logger *slog.Logger) {
	l.logger = logger
	for _, s := range []*stage{&l.stopping, &l.idle, &l.closing, &l.released} {
		s.done = make(chan struct{})
		s.reach = sync.OnceFunc(func() { close(s.done) })
	}
}

// addConsumers reports whether the store is still delivering.
func (l *lifecycle) addConsumers(n int) bool {
	l.consumersMu.Lock()
	defer l.consumersMu.Unlock()
	stopping := l.stopping.reached()
	if l.consumers += n; stopping && l.consumers == 0 {
		l.idle.reach()
	}
	return !stopping
}

func (l *lifecycle) stopDelivering() {
	l.stopping.reach()
	l.addConsumers(0)
}

func (l *lifecycle) shutdown(ctx context.Context, closeStore func() error) error {
	l.stopDelivering()
	err := waitFor(ctx, l.idle.done)
	if err == nil {
		err = waitFor(ctx, l.notices.drained())
	}
	if closeErr := closeStore(); closeErr != nil {
		return errors.Join(err, closeErr)
	}
	return err
}

func waitFor(ctx context.Context, done <-chan struct{}) error {
	select {
	case <-done:
	case <-ctx.Done():
		if !isClosed(done) {
			return ctx.Err()
		}
	}
	return nil
}

// logLater logs from under a lock: the Logger may be slow, or use the store.
func (l *lifecycle) logLater(level slog.Level, msg string, attrs ...slog.Attr) {
	l.logs.post(func() { l.logger.LogAttrs(context.Background(), level, msg, attrs...) })
}

// notify has tell called with a dead letter, in its turn.
func (l *lifecycle) notify(tell func(DeadLetter), letter DeadLetter) {
	posted := l.notices.post(func() {
		defer func() {
			if v := recover(); v != nil {
				l.logger.Error("dueq: OnDeadLetter panicked", "panic", v)
			}
		}()
		tell(letter)
	})
	if !posted {
		l.logLater(slog.LevelError, "dueq: OnDeadLetter is too far behind to be told of a death", slog.Uint64("id", uint64(letter.ID)))
	}
}

// sleep waits for a timer, and reports whether the store is still open.
func (l *lifecycle) sleep(t *time.Timer) bool {
	select {
	case <-t.C:
		return true
	case <-l.closing.done:
		t.Stop()
		return false
	}
}

// pause logs a failure and waits before the next try. It reports whether the store is still open.
func (l *lifecycle) pause(work string, err error) bool {
	if l.closing.reached() {
		return false
	}
	l.logger.Error("dueq: "+work+" failed; trying again", "error", err)
	return l.sleep(time.NewTimer(retryPause))
}

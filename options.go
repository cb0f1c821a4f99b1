package dueq

import (
	"cmp"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"github.com/dueq/dueq/internal/disk"
)

// Options configure a [Store]. The zero value is the safe default.
type Options struct {
	// Sync says when changes reach the disk. By default a call returns once they are fsynced.
	Sync SyncPolicy
	// MaxMessageSize bounds a message's body, headers and keys together. Zero
	// means 16 MiB; the most is 1 GiB.
	MaxMessageSize int
	// DelayLevels are the delays for Message.DelayLevel, from level 1. Nil means RocketMQ's 18.
	DelayLevels []time.Duration
	// Logger hears of recoveries, panics, hung handlers and storage errors. Nil means [slog.Default].
	Logger *slog.Logger
	// Now is the wall clock. Nil means [time.Now]. It must not call into the store.
	Now func() time.Time
	// OnDeadLetter is told of each death once that is confirmed, in order, on a
	// goroutine of its own; it may use the store. Notices are not stored, so a
	// crash loses those not yet given, as does falling a million behind.
	OnDeadLetter func(DeadLetter)
	// ReadOnly opens an existing store for looking only: nothing is delivered,
	// expired or mended, and calls that would change it return [ErrInvalid].
	ReadOnly bool
	// MustExist makes Open return [ErrNotFound] instead of creating a store. ReadOnly implies it.
	MustExist bool

	// For tests.
	fs          disk.FS
	segmentSize int
}

// A SyncPolicy says when changes are fsynced. With the zero value, a call that
// changes something returns only once the change would survive a power cut.
type SyncPolicy struct{ interval time.Duration }

// SyncEvery returns the policy that fsyncs in the background, at most d after a
// change. A power cut can then lose the last d of changes. A killed process
// still loses nothing.
func SyncEvery(d time.Duration) SyncPolicy { return SyncPolicy{d} }

func (o *Options) withDefaults() (Options, error) {
	var opts Options
	if o != nil {
		opts = *o
	}
	opts.MaxMessageSize = cmp.Or(opts.MaxMessageSize, defaultMessageSize)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	opts.segmentSize = cmp.Or(opts.segmentSize, defaultSegmentSize)
	opts.DelayLevels = slices.Clone(levelsOrDefault(opts.DelayLevels))
	switch {
	case opts.Sync.interval < 0:
		return opts, errorf(ErrInvalid, "SyncEvery(%v) is negative", opts.Sync.interval)
	case opts.MaxMessageSize < 0 || opts.MaxMessageSize > largestMessageSize:
		return opts, errorf(ErrInvalid, "MaxMessageSize %d is not between 0 and %d", opts.MaxMessageSize, largestMessageSize)
	case opts.Now != nil && opts.Now().Unix() < 0:
		return opts, errorf(ErrInvalid, "Now returns %v; times before 1970 cannot be stored", opts.Now())
	case len(opts.DelayLevels) == 0:
		return opts, errorf(ErrInvalid, "DelayLevels is empty; leave it nil for the default levels")
	case slices.Min(opts.DelayLevels) < 0:
		return opts, errorf(ErrInvalid, "DelayLevels has the negative delay %v", slices.Min(opts.DelayLevels))
	}
	return opts, nil
}

// Unlimited lifts the limit of QueueConfig.MaxAttempts or QueueConfig.AckTimeout.
const Unlimited = -1

// QueueConfig is a queue's settings. It is stored with the queue.
type QueueConfig struct {
	// MaxLength bounds the waiting messages, ready and delayed; unacked ones do
	// not count. Zero means no limit.
	MaxLength int
	// MaxBytes bounds the sum of the waiting messages' bodies. Zero means no limit.
	MaxBytes int64
	// Overflow says what happens at a limit.
	Overflow Overflow
	// TTL is how long a message may wait after it first falls due. A change
	// applies to messages that arrive later. Zero means no limit.
	TTL time.Duration
	// MaxAttempts is how many failed attempts make a dead letter. Zero means 20,
	// or [Unlimited] in a dead queue.
	MaxAttempts int
	// Backoff is the wait after a failed attempt. Zero means Exponential(time.Second, time.Hour).
	Backoff Backoff
	// AckTimeout is how long a consumer may hold a message before that counts as
	// a failed attempt. Zero means 30 minutes; it may be [Unlimited].
	AckTimeout time.Duration
	// DeadLetter is where dead letters go. Zero means the queue's own dead queue; see also [Discard].
	DeadLetter Route
	// DedupWindow is how long a Key still counts as taken after its message is
	// acked, which makes a producer's late retry harmless. Zero frees it at once.
	DedupWindow time.Duration
}

const (
	defaultMaxAttempts = 20
	defaultAckTimeout  = 30 * time.Minute
)

// An Overflow is what a queue does with a message that would take it over a limit.
type Overflow int

const (
	// DropHead accepts the message, and makes dead letters from the head of the due order until the limits hold.
	DropHead Overflow = iota
	// RejectPublish refuses the message, or the whole batch, with [ErrQueueFull].
	RejectPublish
	// RejectPublishDLX is RejectPublish that also keeps what it refused as dead letters.
	RejectPublishDLX
)

var overflowNames = []string{"drop-head", "reject-publish", "reject-publish-dlx"}

// String returns RabbitMQ's name for the mode.
func (o Overflow) String() string { return nameOf(overflowNames, int(o)) }

func nameOf(names []string, i int) string {
	if i < 0 || i >= len(names) {
		return "unknown"
	}
	return names[i]
}

// A Route says where dead letters go. With no Exchange, RoutingKey names a
// queue. With no RoutingKey, the message keeps its own.
type Route struct{ Exchange, RoutingKey string }

// Discard is the Route that drops dead letters. They are counted in Stats.Discarded.
var Discard = Route{Exchange: discardExchange}

const discardExchange = "(discard)"

func (cfg *QueueConfig) validate() error {
	switch {
	case cfg.MaxLength < 0:
		return errorf(ErrInvalid, "MaxLength %d is negative; zero means no limit", cfg.MaxLength)
	case cfg.MaxBytes < 0:
		return errorf(ErrInvalid, "MaxBytes %d is negative; zero means no limit", cfg.MaxBytes)
	case cfg.Overflow < DropHead || cfg.Overflow > RejectPublishDLX:
		return errorf(ErrInvalid, "Overflow %d is not a known mode", cfg.Overflow)
	case cfg.MaxAttempts < Unlimited:
		return errorf(ErrInvalid, "MaxAttempts %d is negative and not Unlimited", cfg.MaxAttempts)
	}
	return cmp.Or(
		checkLength("DeadLetter.RoutingKey", cfg.DeadLetter.RoutingKey, maxRoutingKeyLength),
		cfg.Backoff.validate(),
		cfg.checkPeriods(checkPeriod),
	)
}

func (cfg *QueueConfig) equal(other QueueConfig) bool { return reflect.DeepEqual(*cfg, other) }

// checkStorable makes sure that each period, begun now, ends at a time that can be stored.
func (cfg *QueueConfig) checkStorable(now int64) error {
	return cfg.checkPeriods(func(what string, d time.Duration) error {
		_, err := later(now, d, what)
		return err
	})
}

func (cfg *QueueConfig) checkPeriods(check func(what string, d time.Duration) error) error {
	err := cmp.Or(check("TTL", cfg.TTL), check("DedupWindow", cfg.DedupWindow))
	if err == nil && cfg.AckTimeout != Unlimited {
		return check("AckTimeout", cfg.AckTimeout)
	}
	return err
}

// checkPeriod catches a bare number that was meant as seconds or milliseconds.
func checkPeriod(what string, d time.Duration) error {
	switch {
	case d < 0:
		return errorf(ErrInvalid, "%s %v is negative", what, d)
	case d > 0 && d < time.Millisecond:
		return errorf(ErrInvalid, "%s %v is under a millisecond; a time.Duration counts nanoseconds", what, d)
	}
	return nil
}

// ConsumeOptions configure [Queue.Consume].
type ConsumeOptions struct {
	// Workers is how many handlers run at once. Zero means 1.
	Workers int
	// ShutdownGrace is how long running handlers get once Consume's context has
	// ended. Zero means 5 seconds, well inside the 10 that a container gets.
	ShutdownGrace time.Duration
}

const (
	defaultShutdownGrace = 5 * time.Second
	maxWorkers           = 1 << 20
)

func (o *ConsumeOptions) withDefaults() (ConsumeOptions, error) {
	var opts ConsumeOptions
	if o != nil {
		opts = *o
	}
	opts.Workers = cmp.Or(opts.Workers, 1)
	opts.ShutdownGrace = cmp.Or(opts.ShutdownGrace, defaultShutdownGrace)
	switch {
	case opts.Workers < 0 || opts.Workers > maxWorkers:
		return opts, errorf(ErrInvalid, "Workers %d is not between 0 and %d", opts.Workers, maxWorkers)
	case opts.ShutdownGrace < 0:
		return opts, errorf(ErrInvalid, "ShutdownGrace %v is negative", opts.ShutdownGrace)
	}
	return opts, nil
}

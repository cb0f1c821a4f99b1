// Package dueq is a durable delayed queue that a Go service embeds. It keeps
// its messages in one directory, delivers each no earlier than its due time,
// retries failures, and keeps what cannot be delivered as a dead letter.
//
// [Open] returns a [Store], and [Store.Queue] one of its queues.
// [Queue.Enqueue] stores a [Message]; [Queue.Consume] runs a [Handler] on those
// that are due, and [Queue.Receive] hands one out to be settled by hand.
//
// # Promises
//
//   - A call that changes something returns nil only once the change would
//     survive a power cut, and each is atomic across a crash. An error means
//     that nothing was stored, except for [ErrOutcomeUnknown].
//   - A queue delivers in order of due time, then of arrival, and never early.
//   - Delivery is at least once, so handlers must be idempotent.
//   - Nothing is dropped silently: what fails, expires or overflows goes to the
//     queue's [Queue.Dead] queue with its history.
//
// The whole package works inside [testing/synctest], so a test of a 30-minute
// delay takes no time.
package dueq

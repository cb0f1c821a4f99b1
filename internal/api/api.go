// Package api is the wire format of the admin API and of export files, shared
// by the server in package admin and by the command line.
package api

import (
	"time"

	"github.com/dueq/dueq"
)

// Overview is the answer to GET api/overview.
type Overview struct {
	Time      time.Time `json:"time"`
	DiskBytes int64     `json:"disk_bytes"`
	LiveBytes int64     `json:"live_bytes"`
	DiskFull  bool      `json:"disk_full"`
	Failure   string    `json:"failure,omitempty"`
	MayAct    bool      `json:"may_act"`
	Queues    []Stats   `json:"queues"`
}

// Stats is a queue's figures, with the size and the redrives of its dead queue.
type Stats struct {
	Name          string    `json:"name"`
	Ready         int       `json:"ready"`
	Delayed       int       `json:"delayed"`
	Unacked       int       `json:"unacked"`
	Dead          int       `json:"dead"`
	DeadByReason  ByReason  `json:"dead_by_reason"`
	Bytes         int64     `json:"bytes"`
	OldestReady   float64   `json:"oldest_ready_seconds"`
	OldestUnacked float64   `json:"oldest_unacked_seconds"`
	Paused        bool      `json:"paused"`
	PausedUntil   time.Time `json:"paused_until,omitzero"`
	Enqueued      int64     `json:"enqueued"`
	Delivered     int64     `json:"delivered"`
	Acked         int64     `json:"acked"`
	Retried       int64     `json:"retried"`
	Cancelled     int64     `json:"cancelled"`
	Redriven      int64     `json:"redriven"`
	Died          int64     `json:"died"`
	Discarded     int64     `json:"discarded"`
}

// ByReason is dueq.ByReason with the reasons' own names.
type ByReason struct {
	Rejected      int64 `json:"rejected"`
	Expired       int64 `json:"expired"`
	MaxLen        int64 `json:"maxlen"`
	DeliveryLimit int64 `json:"delivery_limit"`
	Corrupt       int64 `json:"corrupt"`
}

// StatsOf returns a queue's figures.
func StatsOf(q *dueq.Queue) Stats {
	s, dead := q.Stats(), q.Dead().Stats()
	if q.Dead() != q {
		s.Redriven += dead.Redriven
	}
	return Stats{
		Name: q.Name(), Ready: s.Ready, Delayed: s.Delayed, Unacked: s.Unacked, Dead: dead.Total,
		DeadByReason: ByReason(dead.DeadLetters), Bytes: s.Bytes,
		OldestReady: s.OldestReady.Seconds(), OldestUnacked: s.OldestUnacked.Seconds(), Paused: s.Paused, PausedUntil: s.PausedUntil,
		Enqueued: s.Enqueued, Delivered: s.Delivered, Acked: s.Acked, Retried: s.Retried,
		Cancelled: s.Cancelled, Redriven: s.Redriven, Died: s.Died.Total(), Discarded: s.Discarded,
	}
}

// Page is the answer to GET api/messages.
type Page struct {
	Messages []Message `json:"messages"`
	// Next is the cursor for the next page, if there may be one.
	Next dueq.Cursor `json:"next,omitempty"`
}

// Received is the answer to POST api/receive.
type Received struct {
	Message Message `json:"message"`
	// Token settles the delivery through api/ack or api/requeue.
	Token string `json:"token"`
}

// Receipt is one element of the answer to POST api/enqueue.
type Receipt struct {
	ID        dueq.ID   `json:"id"`
	Queue     string    `json:"queue"`
	DeliverAt time.Time `json:"deliver_at"`
	Duplicate bool      `json:"duplicate"`
}

// Done is the answer to an action.
type Done struct {
	// Messages is how many it applied to.
	Messages int `json:"messages"`
	// InFlight says that a consumer already had the message that was cancelled.
	InFlight bool `json:"in_flight,omitempty"`
}

// DeadSuffix ends the name of a dead queue.
const DeadSuffix = ".dead"

package dueq

import (
	"sync"

	"github.com/dueq/dueq/internal/codec"
)

// A note tells every replica that a version of a message has been removed. One
// may have it in flight, or be about to get it from a server that is behind.
type note struct {
	messageName
	why removal
}

type messageName struct {
	queue string
	id    ID
}

// A removal is why a version was removed. The values are sent.
type removal uint8

const (
	removedByCancel removal = iota
	removedByReplace
	removedByMove // to another due time or queue
)

func (n *note) code(c *codec.Coder) {
	c.String(&n.queue)
	codec.Int(c, &n.id)
	codec.Int(c, &n.why)
}

func (q *RemoteQueue) broadcast(id ID, why removal) {
	n := note{messageName{q.name, id}, why}
	q.store.recent.add(n.messageName)                  // before the caller can go on to receive
	_ = q.store.driver.Broadcast(encodeRemote(n.code)) // without it, the holder learns when it settles
}

func (s *RemoteStore) hear(b []byte) {
	var n note
	if decodeRemote(b, n.code) != nil {
		return
	}
	s.recent.add(n.messageName)
	for _, c := range s.openClaims() {
		switch {
		case c.id != n.id || c.queue.name != n.queue:
		case n.why == removedByReplace:
			c.replaced.Store(true)
		case n.why == removedByCancel:
			c.interrupt(errCancelled)
		}
	}
}

// recentNotes are the messages that must be looked up before they are delivered.
// Doing that for every message would cost each a round trip.
type recentNotes struct {
	mu           sync.Mutex
	newer, older map[messageName]bool
}

func (r *recentNotes) add(m messageName) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.newer == nil {
		r.newer = map[messageName]bool{}
	}
	r.newer[m] = true
}

func (r *recentNotes) has(m messageName) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.newer[m] || r.older[m]
}

// age forgets the notes from before its last call.
func (r *recentNotes) age() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.newer, r.older = nil, r.newer
}

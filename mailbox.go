package dueq

import "sync"

// A mailbox runs the user's code, in order, without making the store wait for
// it. It has a goroutine only while it has work.
type mailbox struct {
	mu      sync.Mutex
	pending []func()
	done    chan struct{} // nil while there is no goroutine
}

// mailboxSize bounds the memory that a callback can cost by hanging.
const mailboxSize = 1 << 20

// post reports false if it had no room for the call.
func (m *mailbox) post(call func()) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.pending) == mailboxSize {
		return false
	}
	m.pending = append(m.pending, call)
	if m.done == nil {
		m.done = make(chan struct{})
		go m.run()
	}
	return true
}

func (m *mailbox) run() {
	for call := m.next(); call != nil; call = m.next() {
		call()
	}
}

func (m *mailbox) next() (call func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.pending) == 0 {
		close(m.done)
		m.pending, m.done = nil, nil
		return nil
	}
	call, m.pending[0] = m.pending[0], nil
	m.pending = m.pending[1:]
	return call
}

// drained returns a channel that is closed once the mailbox is empty.
func (m *mailbox) drained() <-chan struct{} {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.done != nil {
		return m.done
	}
	done := make(chan struct{})
	close(done)
	return done
}

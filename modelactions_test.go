package dueq

import (
	"slices"
	"time"

	"github.com/stretchr/testify/require"
)

// Each action does one thing to both the store and the model, and compares their answers.

func (m *model) anyMessage() Message {
	msg := Message{Body: []byte(choose(m, "", "x", "yyy", "zzzzzz")), Delay: m.seconds(0, 0, 0, 3, 10), TTL: m.seconds(0, 0, 7)}
	msg.Key = choose(m, "", "", "k1", "k2")
	msg.Replace = msg.Key != "" && choose(m, false, true)
	return msg
}

func (m *model) enqueue() {
	queue, ms := m.anyQueue(), []Message{m.anyMessage()}
	for choose(m, false, false, true) {
		ms = append(ms, m.anyMessage())
	}
	receipts, err := m.real(queue).EnqueueBatch(bg, ms)
	m.deposit([]string{queue}, ms, receipts, err)
}

func (m *model) publish() {
	msg := m.anyMessage()
	receipts, err := m.Publish(bg, "all", msg)
	m.deposit([]string{"a", "b"}, []Message{msg}, receipts, err)
}

func (m *model) fresh(queue string, msg Message) *modelMessage {
	ttl := m.configs[queue].TTL
	if msg.TTL != 0 && (ttl == 0 || msg.TTL < ttl) {
		ttl = msg.TTL
	}
	x := &modelMessage{queue: queue, body: string(msg.Body), key: msg.Key, holdsKey: msg.Key != "", ownTTL: msg.TTL, lifetime: ttl}
	x.due = m.now().Add(msg.Delay)
	m.startTTL(x)
	m.messages = append(m.messages, x)
	return x
}

func (m *model) deposit(queues []string, ms []Message, receipts []Receipt, err error) {
	var undo []func()
	var added []*modelMessage // nil for a duplicate
	var evicting, refusing []string
	before := m.messages
	for _, queue := range queues {
		grew, enlarged := false, false
		for _, msg := range ms {
			holder, key := m.holder(queue, msg.Key), [2]string{queue, msg.Key}
			until, remembered := m.acked[key]
			if (holder != nil || remembered) && !msg.Replace {
				added = append(added, nil)
				continue
			}
			if grew = grew || holder == nil; remembered {
				delete(m.acked, key)
				undo = append(undo, func() { m.acked[key] = until })
			} else if holder != nil {
				enlarged = enlarged || len(msg.Body) > len(holder.body)
				holder.holdsKey, holder.superseded = false, true
				undo = append(undo, func() { holder.holdsKey, holder.superseded = true, false })
				if holder.held == nil {
					m.remove(holder)
				}
			}
			added = append(added, m.fresh(queue, msg))
		}
		if inLength, inBytes := m.fits(queue, 0, 0); grew && m.configs[queue].Overflow == DropHead {
			evicting = append(evicting, queue)
		} else if grew && !inLength || (grew || enlarged) && !inBytes {
			refusing = append(refusing, queue)
		}
	}
	if len(refusing) > 0 {
		require.ErrorIs(m.t, err, ErrQueueFull)
		m.messages = before
		for _, u := range undo {
			u()
		}
		m.keepRefused(added, refusing)
		return
	}
	require.NoError(m.t, err)
	for i, x := range added {
		if require.Equal(m.t, x == nil, receipts[i].Duplicate); x != nil {
			require.Greater(m.t, receipts[i].ID, m.lastID)
			x.id, m.lastID = receipts[i].ID, receipts[i].ID
		}
	}
	for _, queue := range evicting {
		m.evict(queue)
	}
}

func (m *model) keepRefused(added []*modelMessage, refusing []string) {
	for _, x := range added {
		if x != nil && slices.Contains(refusing, x.queue) && m.configs[x.queue].Overflow == RejectPublishDLX {
			m.lastID++
			x.id, m.messages = m.lastID, append(m.messages, x)
			m.kill(x, MaxLen)
		}
	}
}

func (m *model) receive() {
	queue := m.anyQueue()
	d, err := m.real(queue).TryReceive(bg)
	list := m.waiting(queue)
	if len(list) == 0 || !m.isReady(list[0]) || m.paused[queue].After(m.now()) {
		require.ErrorIs(m.t, err, ErrEmpty)
		return
	}
	require.NoError(m.t, err)
	require.Equal(m.t, list[0].describe(), describeDelivery(d))
	time.Sleep(time.Nanosecond) // no two deadlines are the same
	list[0].held, list[0].heldUntil = d, time.Now().Add(modelAckTimeout-1)
}

func (m *model) anyOf(list []*modelMessage) *modelMessage {
	if len(list) == 0 {
		return &modelMessage{id: maxID, queue: "a"}
	}
	return choose(m, list...)
}

func (m *model) held() []*modelMessage {
	list := m.where(func(x *modelMessage) bool { return x.held != nil })
	slices.SortFunc(list, func(a, b *modelMessage) int { return a.heldUntil.Compare(b.heldUntil) })
	return list
}

func (m *model) settle() {
	x := m.anyOf(m.held())
	d, wait := x.held, m.seconds(0, 2)
	if d == nil {
		if len(m.stale) > 0 {
			require.ErrorIs(m.t, choose(m, m.stale...).Ack(bg), ErrStale)
		}
		return
	}
	switch choose(m, "ack", "nack", "nack", "retry after", "requeue", "reject", "extend") {
	case "ack":
		require.NoError(m.t, d.Ack(bg))
		if window := m.configs[x.queue].DedupWindow; x.holdsKey && window > 0 {
			m.acked[[2]string{x.queue, x.key}] = m.now().Add(window)
		}
		m.remove(x)
	case "nack":
		require.NoError(m.t, d.Nack(bg, errBoom))
		m.fail(x, m.configs[x.queue].Backoff.waits[0])
	case "retry after":
		require.NoError(m.t, d.Nack(bg, RetryAfter(nil, wait)))
		m.fail(x, wait)
	case "requeue":
		require.NoError(m.t, d.Requeue(bg, wait))
		m.giveBack(x, wait)
	case "reject":
		require.NoError(m.t, d.Reject(bg, errBoom))
		m.kill(x, Rejected)
	case "extend":
		require.NoError(m.t, d.Extend(bg, modelAckTimeout))
		x.heldUntil = time.Now().Add(modelAckTimeout)
		time.Sleep(time.Nanosecond)
	}
}

func (m *model) fail(x *modelMessage, wait time.Duration) {
	if x.failures++; x.failures >= m.configs[x.queue].MaxAttempts && !x.superseded {
		m.kill(x, DeliveryLimit)
	} else {
		m.giveBack(x, wait)
	}
}

func (m *model) giveBack(x *modelMessage, wait time.Duration) {
	m.letGo(x)
	switch x.redelivered = true; {
	case x.superseded:
		m.remove(x)
	case m.hasExpired(x):
		m.kill(x, Expired)
	case wait > 0:
		x.due, x.era, x.tie = m.now().Add(wait), 0, 0
	}
}

// timeOut lets every delivery run past its ack deadline.
func (m *model) timeOut() {
	for _, x := range m.held() {
		time.Sleep(time.Until(x.heldUntil))
		m.fail(x, m.configs[x.queue].Backoff.waits[0])
	}
}

func (m *model) cancel() {
	x := m.anyOf(m.messages)
	got, err := m.real(x.queue).CancelKey(bg, x.key)
	if holder := m.holder(x.queue, x.key); holder != nil {
		x = holder
	} else {
		require.ErrorIs(m.t, err, ErrNotFound)
		got, err = m.real(x.queue).Cancel(bg, x.id)
	}
	if x.id == maxID {
		require.ErrorIs(m.t, err, ErrNotFound)
		return
	}
	require.NoError(m.t, err)
	require.Equal(m.t, Cancelled{x.id, x.held != nil}, got)
	m.remove(x)
}

func (m *model) reschedule() {
	x, at := m.anyOf(m.messages), m.now().Add(m.seconds(-5, 6))
	err := m.real(x.queue).Reschedule(bg, x.id, at)
	if x.id == maxID || x.held != nil {
		require.ErrorIs(m.t, err, ErrNotFound)
		return
	}
	require.NoError(m.t, err)
	if m.dueNow(x); at.After(m.now()) {
		x.due, x.tie = at, 0
	}
	m.startTTL(x)
}

func (m *model) redrive() {
	x := m.anyOf(m.where(func(x *modelMessage) bool { return len(x.deaths) > 0 }))
	err := m.real(x.queue).Redrive(bg, x.id)
	switch home := x.queue[:1]; {
	case !x.letter:
		require.ErrorIs(m.t, err, ErrNotFound)
	case !m.hasRoom(home, 1, len(x.body)):
		require.ErrorIs(m.t, err, ErrQueueFull)
	case m.holder(home, x.key) != nil:
		require.ErrorIs(m.t, err, ErrKeyTaken)
	default:
		require.NoError(m.t, err)
		delete(m.acked, [2]string{home, x.key})
		m.arrive(x, home, false)
	}
}

func (m *model) forgetKeys(queue string) {
	delete(m.acked, [2]string{queue, "k1"})
	delete(m.acked, [2]string{queue, "k2"})
}

func (m *model) purge() {
	queue := m.anyQueue()
	n, err := m.real(queue).Purge(bg)
	require.NoError(m.t, err)
	require.Len(m.t, m.waiting(queue), n)
	m.messages = m.where(func(x *modelMessage) bool { return x.queue != queue || x.held != nil })
	m.forgetKeys(queue)
}

func (m *model) deleteQueue() {
	require.NoError(m.t, m.DeleteQueue(bg, "b"))
	for _, x := range m.where(func(x *modelMessage) bool { return x.queue[0] == 'b' }) {
		m.remove(x)
	}
	for _, queue := range []string{"b", "b.dead"} {
		m.forgetKeys(queue)
		delete(m.paused, queue)
		m.declare(queue)
	}
}

func (m *model) pause() {
	queue, d := m.anyQueue(), m.seconds(0, 5)
	require.NoError(m.t, m.real(queue).PauseFor(bg, d))
	m.paused[queue] = m.now().Add(d)
}

func (m *model) moveClock() {
	d := m.seconds(1, 2, 5, 20, -3, -20)
	if d < 0 {
		m.real("a").Stats() // so that the store has seen the time before the step
		m.eras++
		for _, x := range m.where(func(x *modelMessage) bool { return x.era == 0 && (x.held != nil || m.isReady(x)) }) {
			x.era = m.eras
		}
	}
	m.clock.Add(int64(d))
}

func (m *model) reopen() {
	require.NoError(m.t, m.Close())
	for _, x := range m.held() {
		m.giveBack(x, 0)
	}
	for _, x := range m.messages {
		x.era = 0
	}
	m.stale = nil
	m.open()
}

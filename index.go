package dueq

import (
	"iter"
	"math"
	"slices"
)

// index holds what follows from the table of messages and the time: the due
// order, keys, expiries and totals. It is built once, after replay, and kept
// in step with the table from then on.
type index struct {
	indexed bool
	now     int64 // the wall clock as last observed; a waiting message is ready if due by then
	era     era

	bins      map[uint32]*bin
	lastBin   *bin // the one looked up last
	topBin    uint32
	abandoned map[*bin]bool // bins with no queue, whose messages are still to be dropped

	alarms   timeline // each bin's alarm, with its number
	expiries timeline // of all messages but those in flight

	liveBytes, recordBytes int64 // sums of footprint and recordSize
	visible                int64 // messages written from this log position on cannot be delivered yet
	unseen                 []*Queue
}

// A bin holds a queue's messages. Purging or deleting a queue abandons its bin,
// which takes one record however many messages it holds.
type bin struct {
	number uint32
	queue  *Queue

	timeline timeline  // waiting messages by place, apart from those in earlier
	earlier  []pastEra // oldest first
	unacked  timeline  // by place
	keys     timeline

	waiting, ready int
	expiring       int   // of the waiting messages
	bytes          int64 // of the waiting messages' bodies
	letters        [reasonCount]int64
	expiredUpTo    mark  // all of timeline before this has been seen to have expired
	alarm          int64 // no delayed message falls due before this

	tieAt   int64 // the latest due time at which a turn was given out
	tieTurn uint16
}

// An era is the time between two backward steps of the wall clock. What was
// ready when an era ended stays ready, and ahead of later arrivals, although
// its due times now lie in the future.
type era uint32

type pastEra struct {
	era   era
	ready *timeline
}

const never = math.MaxInt64

// bin returns the bin with this number, which is abandoned until it is assigned.
func (ix *index) bin(number uint32) *bin {
	if b := ix.lastBin; b != nil && b.number == number {
		return b
	}
	b := ix.bins[number]
	if b == nil {
		b = &bin{number: number, alarm: never}
		ix.bins[number], ix.topBin = b, max(ix.topBin, number)
		ix.assign(b, nil)
	}
	ix.lastBin = b
	return b
}

func (ix *index) assign(b *bin, q *Queue) {
	if b.queue = q; q != nil {
		delete(ix.abandoned, b)
		return
	}
	if ix.abandoned == nil {
		ix.abandoned = map[*bin]bool{}
	}
	ix.abandoned[b] = true
}

// forget removes a bin that has been swept empty.
func (ix *index) forget(b *bin) {
	ix.setAlarm(b, never)
	delete(ix.bins, b.number)
	ix.lastBin = nil
}

// build indexes every message.
func (ix *index) build(messages iter.Seq[*entry]) {
	ix.indexed = true
	expiring := 0
	keyed := map[*bin]int{}
	for e := range messages {
		b := ix.bin(e.bin)
		b.waiting++
		if e.expires != 0 {
			expiring++
		}
		if !e.key.isZero() {
			keyed[b]++
		}
	}
	ix.expiries.presize(expiring)
	for _, b := range ix.bins {
		b.timeline.presize(b.waiting)
		b.keys.presize(keyed[b])
		b.waiting = 0
	}
	var none entry
	for e := range messages {
		ix.reindex(&none, e)
	}
}

// reindex follows the change of one entry into another. Either may be zero. It
// notes in from.era where a ready message stood.
func (ix *index) reindex(from, to *entry) {
	sameBin := from.bin == to.bin
	moved := !sameBin || to.era != 0 || from.place() != to.place() || (from.flags^to.flags)&(inFlight|remembered) != 0
	rekeyed := !sameBin || from.key != to.key
	if from.id != 0 {
		b := ix.bin(from.bin)
		ix.tally(b, from, -1)
		if moved {
			ix.unplace(b, from)
		}
		if rekeyed && !from.key.isZero() {
			b.keys.remove(from.keyMark())
		}
		if from.expires != 0 && !from.is(inFlight) {
			ix.expiries.remove(from.expiry())
		}
	}
	if to.id != 0 {
		b := ix.bin(to.bin)
		ix.tally(b, to, +1)
		if moved {
			ix.place(b, to)
		}
		if rekeyed && !to.key.isZero() {
			b.keys.insert(to.keyMark())
		}
		if to.expires != 0 && !to.is(inFlight) {
			ix.expiries.insert(to.expiry())
		}
	}
}

func (ix *index) tally(b *bin, e *entry, sign int64) {
	ix.liveBytes += sign * e.footprint()
	ix.recordBytes += sign * e.recordSize()
	b.letters[e.letter] += sign
	if e.waiting() {
		b.waiting += int(sign)
		b.bytes += sign * int64(e.bodySize)
		if e.expires != 0 {
			b.expiring += int(sign)
		}
	}
}

func (ix *index) place(b *bin, e *entry) {
	if e.turn != 0 && (e.due == ix.now || e.due > b.tieAt) {
		if e.due != b.tieAt {
			b.tieAt, b.tieTurn = e.due, 0
		}
		b.tieTurn = max(b.tieTurn, e.turn)
	}
	switch {
	case e.is(remembered):
		return
	case e.is(inFlight):
		b.unacked.insert(e.place())
		return
	case e.era != 0 && e.era != ix.era:
		b.readyIn(e.era).insert(e.place())
	default:
		b.timeline.insert(e.place())
		if e.place().less(b.expiredUpTo) && !e.hasExpired(ix.now) {
			b.expiredUpTo = e.place()
		}
		if e.due > ix.now {
			ix.alarmBy(b, e.due)
			return
		}
	}
	b.ready++
	if q := b.queue; q != nil && e.writtenAt() >= ix.visible {
		ix.wakeWhenVisible(q)
	} else if q != nil {
		q.wake()
	}
}

func (ix *index) unplace(b *bin, e *entry) {
	if e.is(inFlight) {
		b.unacked.remove(e.place())
	}
	if !e.waiting() {
		return
	}
	if e.is(crashed) && b.queue != nil {
		b.queue.wake() // it may have been holding back those behind it
	}
	for i, past := range b.earlier {
		if past.ready.remove(e.place()) {
			if past.ready.len == 0 {
				b.earlier = slices.Delete(b.earlier, i, i+1)
			}
			e.era = past.era
			b.ready--
			return
		}
	}
	b.timeline.remove(e.place())
	if e.due <= ix.now {
		e.era = ix.era
		b.ready--
	}
}

func (b *bin) readyIn(e era) *timeline {
	i, ok := slices.BinarySearchFunc(b.earlier, e, func(p pastEra, e era) int { return int(p.era) - int(e) })
	if !ok {
		b.earlier = slices.Insert(b.earlier, i, pastEra{e, new(timeline)})
	}
	return b.earlier[i].ready
}

// head returns the first waiting message in due order, ready or not.
func (b *bin) head() (mark, bool) {
	if len(b.earlier) > 0 {
		return b.earlier[0].ready.first()
	}
	return b.timeline.first()
}

// turnAt returns the turn that puts a new message behind all others due at this time.
func (b *bin) turnAt(due int64) uint16 {
	if due == b.tieAt {
		return b.tieTurn
	}
	return 0
}

// alarmBy makes sure that the bin is looked at again by the given time.
func (ix *index) alarmBy(b *bin, at int64) {
	if at < b.alarm {
		ix.setAlarm(b, at)
	}
}

func (ix *index) setAlarm(b *bin, at int64) {
	if b.alarm != never {
		ix.alarms.remove(mark{b.alarm, uint64(b.number)})
	}
	if b.alarm = at; at != never {
		ix.alarms.insert(mark{at, uint64(b.number)})
	}
}

// advance moves to a new reading of the wall clock. Messages fall due by being
// counted, a run at a time; none of them moves.
func (ix *index) advance(now int64) {
	if now < ix.now {
		ix.endEra()
	}
	ix.now = now
	for {
		alarm, ok := ix.alarms.first()
		if !ok || alarm.at > now {
			return
		}
		b := ix.bins[uint32(alarm.n)]
		b.ready += b.timeline.count(mark{at: b.alarm}, after(now))
		next, ok := b.timeline.ceiling(after(now))
		if !ok {
			next.at = never
		}
		ix.setAlarm(b, next.at)
		if b.queue != nil {
			b.queue.wake()
		}
	}
}

func (ix *index) endEra() {
	for _, b := range ix.bins {
		if first, ok := b.timeline.first(); ok && first.at <= ix.now {
			b.earlier = append(b.earlier, pastEra{ix.era, b.timeline.cut(after(ix.now))})
		}
	}
	ix.era++
}

func (ix *index) wakeWhenVisible(q *Queue) {
	if !q.unseen {
		q.unseen = true
		ix.unseen = append(ix.unseen, q)
	}
}

// reveal lets the messages written before a log position be delivered.
func (ix *index) reveal(position int64) {
	ix.visible = max(ix.visible, position)
	for _, q := range ix.unseen {
		q.unseen = false
		q.wake()
	}
	ix.unseen = ix.unseen[:0]
}

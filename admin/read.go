package admin

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

func overview(r *request) (any, error) {
	stats := r.store.Stats()
	o := api.Overview{
		Time: time.Now(), DiskBytes: stats.DiskBytes, LiveBytes: stats.LiveBytes, DiskFull: stats.DiskFull,
		MayAct: r.access.Act(r.Request), Queues: []api.Stats{},
	}
	if err := r.store.Err(); err != nil {
		o.Failure = err.Error()
	}
	queues := r.store.Queues()
	if r.params.Has("queue") {
		q, err := r.queue()
		if err != nil {
			return nil, err
		}
		queues = []*dueq.Queue{q}
	}
	for _, q := range queues {
		o.Queues = append(o.Queues, api.StatsOf(q))
	}
	return o, nil
}

type queueDetail struct {
	Stats     api.Stats   `json:"stats"`
	DeadQueue string      `json:"dead_queue"`
	Config    [][2]string `json:"config"`
	Bindings  [][3]string `json:"bindings"` // exchange, kind, key
	Due       []dueCount  `json:"due"`
}

// A dueCount is how many messages fall due after the one before, and within so many seconds. The last has no bound.
type dueCount struct {
	Within   float64 `json:"within_seconds,omitempty"`
	Messages int     `json:"messages"`
}

const day = 24 * time.Hour

var dueBounds = []time.Duration{
	10 * time.Second, time.Minute, 5 * time.Minute, 15 * time.Minute, time.Hour, 3 * time.Hour, 6 * time.Hour, 12 * time.Hour, day, 7 * day, 30 * day,
}

func describeQueue(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	detail := queueDetail{Stats: api.StatsOf(q), DeadQueue: q.Dead().Name(), Config: describeConfig(q)}
	for _, x := range r.store.Exchanges() {
		for _, b := range x.Bindings {
			if b.Queue == q.Name() {
				detail.Bindings = append(detail.Bindings, [3]string{x.Name, x.Kind.String(), b.Key})
			}
		}
	}
	now := time.Now()
	sooner := q.DueBy(now)
	count := func(label, within time.Duration) {
		total := max(sooner, q.DueBy(now.Add(within)))
		detail.Due, sooner = append(detail.Due, dueCount{label.Seconds(), total - sooner}), total
	}
	for _, within := range dueBounds {
		count(within, within)
	}
	count(0, math.MaxInt64)
	return detail, nil
}

func describeConfig(q *dueq.Queue) [][2]string {
	cfg := q.Config()
	show := func(n int64, text, zero string) string {
		return cmp.Or(map[int64]string{0: zero, dueq.Unlimited: "unlimited"}[n], text)
	}
	number := func(n int64, zero string) string { return show(n, strconv.FormatInt(n, 10), zero) }
	duration := func(d time.Duration, zero string) string { return show(int64(d), d.String(), zero) }
	route := fmt.Sprintf("exchange %q, key %q", cfg.DeadLetter.Exchange, cfg.DeadLetter.RoutingKey)
	if unset := (cfg.DeadLetter == dueq.Route{}); cfg.DeadLetter == dueq.Discard || unset && q.Dead() == q {
		route = "discarded"
	} else if unset {
		route = q.Dead().Name()
	}
	return [][2]string{
		{"Max length", number(int64(cfg.MaxLength), "none")}, {"Max bytes", number(cfg.MaxBytes, "none")},
		{"Overflow", cfg.Overflow.String()}, {"TTL", duration(cfg.TTL, "none")},
		{"Max attempts", number(int64(cfg.MaxAttempts), "default")}, {"Back-off", cfg.Backoff.String()},
		{"Ack timeout", duration(cfg.AckTimeout, "default")}, {"Dedup window", duration(cfg.DedupWindow, "none")},
		{"Dead letters", route},
	}
}

const (
	previewBytes     = 200
	largestPreviewed = 64 << 10 // a larger body is not read for a listing
	// mostScanned bounds the work of one request that has to look inside messages.
	mostScanned = 20_000
)

func listMessages(r *request) (any, error) {
	q, queueErr := r.queue()
	limit, limitErr := r.number("limit", 50, 1000)
	if err := cmp.Or(queueErr, limitErr); err != nil {
		return nil, err
	}
	opts, page, scanned := r.listOptions(), api.Page{Messages: []api.Message{}}, 0
	opts.OmitBodies = true
	last := opts.After
	for m, damage := range q.List(r.Context(), opts) {
		if m == nil {
			return nil, damage
		}
		scanned++
		if len(page.Messages) == limit || scanned > mostScanned {
			page.Next = last
			break
		}
		last = m.Cursor
		if !r.hasCause(m) {
			continue
		}
		if damage == nil && m.Size <= largestPreviewed {
			if whole, err := q.Get(r.Context(), m.ID); err == nil {
				m = whole
			} else if !errors.Is(err, dueq.ErrNotFound) {
				damage = err
			}
		}
		page.Messages = append(page.Messages, shown(m, damage, previewBytes))
	}
	return page, nil
}

func shown(m *dueq.StoredMessage, damage error, bodyBytes int) api.Message {
	out := api.MessageOf(m)
	out.CutBody(bodyBytes)
	if damage != nil {
		out.Damage = damage.Error()
	}
	return out
}

func showMessage(r *request) (any, error) {
	bodyBytes, err := r.number("body_bytes", math.MaxInt32, math.MaxInt32)
	if err != nil {
		return nil, err
	}
	m, err := onMessage(r, (*dueq.Queue).Get, (*dueq.Queue).GetKey)
	if err != nil {
		return nil, err
	}
	return shown(m, nil, bodyBytes), nil
}

type cause struct {
	Reason dueq.Reason `json:"reason"`
	Cause  string      `json:"cause"`
}

type causeCount struct {
	cause
	Messages int `json:"messages"`
}

const mostCauses = 20

// countCauses groups the oldest dead letters by why they died.
func countCauses(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	opts, counts, scanned := r.listOptions(), map[cause]int{}, 0
	opts.OmitBodies = true
	for m, err := range q.List(r.Context(), opts) {
		if m == nil {
			return nil, err
		}
		if m.DeadLetter && len(m.Deaths) > 0 {
			counts[cause{m.Deaths[0].Reason, m.Deaths[0].Cause}]++
		}
		if scanned++; scanned == mostScanned {
			break
		}
	}
	causes := []causeCount{}
	for c, n := range counts {
		causes = append(causes, causeCount{c, n})
	}
	slices.SortFunc(causes, func(a, b causeCount) int {
		return cmp.Or(b.Messages-a.Messages, cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.Reason, b.Reason))
	})
	return struct {
		Causes  []causeCount `json:"causes"`
		Scanned int          `json:"scanned"`
	}{causes[:min(len(causes), mostCauses)], scanned}, nil
}

func export(r *request) (any, error) {
	q, err := r.queue()
	if err != nil {
		return nil, err
	}
	r.stream("application/jsonl", func(w io.Writer) error {
		var damage error
		lines := json.NewEncoder(w)
		for m, err := range q.List(r.Context(), r.listOptions()) {
			if m == nil {
				return err
			}
			damage = cmp.Or(damage, err)
			if err != nil || m.Replaced || !r.hasCause(m) {
				continue
			}
			if err := lines.Encode(api.MessageOf(m)); err != nil {
				return err
			}
		}
		return damage
	})
	return nil, nil
}

func backup(r *request) (any, error) {
	r.stream("application/x-tar", func(w io.Writer) error { return r.store.Backup(r.Context(), w) })
	return nil, nil
}

func (r *request) stream(contentType string, fill func(io.Writer) error) {
	r.w.Header().Set("Content-Type", contentType)
	r.w.Header().Set("Content-Disposition", "attachment")
	_ = api.WriteStream(r.w, fill) // the client has gone
}

package main

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

type statsCmd struct {
	Queue string `arg:"" optional:"" help:"Only this queue."`
}

func (cmd *statsCmd) Run(a *app) error {
	return a.connect(toLook, func(c *client) error {
		o, err := get[api.Overview](c, "overview", params{"queue": cmd.Queue})
		if err != nil {
			return err
		}
		if a.JSON {
			return writeJSON(a.stdout, o)
		}
		age := func(messages int, seconds float64) string {
			if messages == 0 || seconds == 0 {
				return "-"
			}
			return time.Duration(seconds * float64(time.Second)).Round(100 * time.Millisecond).String()
		}
		rows := [][]string{{"QUEUE", "READY", "DELAYED", "UNACKED", "DEAD", "OLDEST READY", "OLDEST UNACKED", "PAUSED"}}
		for _, q := range o.Queues {
			paused := "-"
			if q.Paused {
				paused = "until " + cmp.Or(clock(q.PausedUntil), "resumed")
			}
			rows = append(rows, []string{
				safe(q.Name), strconv.Itoa(q.Ready), strconv.Itoa(q.Delayed), strconv.Itoa(q.Unacked), strconv.Itoa(q.Dead),
				age(q.Ready, q.OldestReady), age(q.Unacked, q.OldestUnacked), paused,
			})
		}
		health := "healthy"
		if o.DiskFull {
			health = "the disk is full"
		}
		summary := fmt.Sprintf("%.1f MB on disk, %.1f MB live; %s", float64(o.DiskBytes)/1e6, float64(o.LiveBytes)/1e6, safe(cmp.Or(o.Failure, health)))
		return writeTable(a.stdout, append(rows, nil, []string{summary}))
	})
}

// deathFilter picks dead letters.
type deathFilter struct {
	Reason string `help:"Only dead letters of this reason: rejected, expired, maxlen, delivery_limit or corrupt."`
	Cause  string `placeholder:"TEXT" help:"Only dead letters whose cause contains this."`
}

// selection picks messages of a queue.
type selection struct {
	Queue string `arg:""`
	State string `help:"Only messages in this state: ready, delayed or unacked."`
	deathFilter
}

func (s *selection) params() params {
	return params{"queue": s.Queue, "state": s.State, "reason": s.Reason, "cause": s.Cause}
}

type listCmd struct {
	selection
	Limit uint   `short:"n" default:"50" help:"At most this many; 0 for all."`
	After string `placeholder:"CURSOR" help:"Go on from where an earlier listing stopped."`
}

func (cmd *listCmd) Run(a *app) error {
	return a.connect(toLook, func(c *client) error {
		const pageSize = 1000
		p, dead := cmd.params(), strings.HasSuffix(cmd.Queue, api.DeadSuffix)
		rows := [][]string{{"ID", "STATE", "DUE", "ATTEMPT", "KEY", "BODY"}}
		if dead {
			rows = [][]string{{"ID", "REASON", "DIED", "CAUSE", "KEY", "BODY"}}
		}
		p["after"] = cmd.After
		for listed := uint(0); ; rows = nil {
			p["limit"] = strconv.Itoa(pageSize)
			if cmd.Limit > 0 {
				p["limit"] = fmt.Sprint(min(pageSize, cmd.Limit-listed))
			}
			page, err := get[api.Page](c, "messages", p)
			if err != nil {
				return err
			}
			var lines bytes.Buffer
			for _, m := range page.Messages {
				if a.JSON {
					err = cmp.Or(err, writeJSON(&lines, m))
				} else {
					rows = append(rows, listRow(&m, dead))
				}
			}
			if !a.JSON {
				err = writeTable(&lines, rows)
			}
			if _, writeErr := lines.WriteTo(a.stdout); err != nil || writeErr != nil || page.Next == "" {
				return cmp.Or(err, writeErr)
			}
			listed, p["after"] = listed+uint(len(page.Messages)), string(page.Next)
			if cmd.Limit > 0 && listed >= cmd.Limit {
				a.note("There are more: add --after %s, or --limit 0 for all.", safe(page.Next))
				return nil
			}
		}
	})
}

func listRow(m *api.Message, dead bool) []string {
	row := []string{fmt.Sprint(m.ID), safe(m.State), clock(m.DeliverAt.Time), strconv.Itoa(m.Attempt)}
	if dead {
		death := append(m.Deaths, dueq.Death{})[0]
		row[1], row[2], row[3] = safe(death.Reason), clock(death.LastTime), clip(safe(death.Cause), 48)
	}
	body := clip(safe(m.Body), 60)
	if m.Damage != "" {
		body = "(damaged)"
	} else if m.Cut && m.Body == "" {
		body = fmt.Sprintf("(%d bytes)", m.Size)
	}
	return append(row, clip(safe(cmp.Or(m.Key, "-")), 32), body)
}

// target names one message.
type target struct {
	Queue string `arg:""`
	ID    string `arg:"" optional:"" help:"The message's ID, unless --key names it."`
	Key   string `short:"k" help:"The key that the message holds."`
}

// Validate is called by kong.
func (t *target) Validate() error {
	if (t.ID == "") == (t.Key == "") {
		return errors.New("name the message by either its ID or --key")
	}
	return nil
}

func (t *target) params() params { return params{"queue": t.Queue, "id": t.ID, "key": t.Key} }

type showCmd struct{ target }

func (cmd *showCmd) Run(a *app) error {
	return a.connect(toLook, func(c *client) error {
		m, err := get[api.Message](c, "message", cmd.params())
		if err != nil {
			return err
		}
		if a.JSON {
			return writeJSON(a.stdout, m)
		}
		rows := slices.DeleteFunc([][]string{
			{"ID", fmt.Sprint(m.ID)}, {"Queue", safe(m.Queue)}, {"State", safe(m.State)}, {"Key", safe(m.Key)},
			{"Due", clock(m.DeliverAt.Time)}, {"Enqueued", clock(m.EnqueuedAt.Time)}, {"Expires", clock(m.ExpiresAt.Time)},
			{"Attempt", strconv.Itoa(m.Attempt)}, {"Exchange", safe(m.Exchange)}, {"Routing key", safe(m.RoutingKey)},
		}, func(row []string) bool { return row[1] == "" })
		for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
			rows = append(rows, []string{"Header", safe(name) + ": " + safe(m.Headers[name])})
		}
		for _, header := range m.BinaryHeaders {
			rows = append(rows, []string{"Header", safe(header[0]) + ": " + safe(header[1])})
		}
		for _, d := range m.Deaths {
			rows = append(rows, []string{"Died", fmt.Sprintf("in %s as %s, %s, last at %s after %s",
				safe(d.Queue), safe(d.Reason), plural(d.Count, "time"), clock(d.LastTime), plural(d.Attempts, "failed attempt"))})
			if d.Cause != "" {
				rows = append(rows, []string{"Cause", safe(d.Cause)})
			}
		}
		var laidOut bytes.Buffer
		if safe(m.Body) == string(m.Body) && json.Indent(&laidOut, []byte(m.Body), "", "  ") == nil {
			return writeTable(a.stdout, append(rows, nil, []string{laidOut.String()}))
		}
		return writeTable(a.stdout, append(rows, nil, []string{safe(m.Body)}))
	})
}

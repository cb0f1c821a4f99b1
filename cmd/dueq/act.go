package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/dueq/dueq"
	"github.com/dueq/dueq/internal/api"
)

type enqueueCmd struct {
	Queue      string       `arg:""`
	Body       *string      `arg:"" optional:"" help:"Standard input, if left out."`
	Delay      api.Duration `xor:"when" placeholder:"DURATION" help:"Deliver after this long."`
	At         api.Time     `xor:"when" placeholder:"TIME" help:"Deliver at this time."`
	TTL        api.Duration `placeholder:"DURATION" help:"Expire if still waiting this long after falling due."`
	Key        string       `short:"k" help:"Store nothing if a message holds this key."`
	Replace    bool         `help:"Replace the message that holds the key instead."`
	RoutingKey string       `placeholder:"KEY"`
	Header     []string     `short:"H" sep:"none" placeholder:"NAME=VALUE"`
}

func (cmd *enqueueCmd) message(a *app) (api.Message, error) {
	m := api.Message{
		Delay: cmd.Delay, DeliverAt: cmd.At, TTL: cmd.TTL, Key: api.Text(cmd.Key), Replace: cmd.Replace, RoutingKey: api.Text(cmd.RoutingKey),
	}
	for _, header := range cmd.Header {
		name, value, ok := strings.Cut(header, "=")
		if !ok {
			return m, api.Invalidf("the header %q is not NAME=VALUE", header)
		}
		m.BinaryHeaders = append(m.BinaryHeaders, [2]api.Text{api.Text(name), api.Text(value)})
	}
	if cmd.Body != nil {
		m.Body = api.Text(*cmd.Body)
		return m, nil
	}
	if isTerminal(a.stdin) {
		return m, api.Invalidf("give the body as an argument, or on standard input")
	}
	body, err := io.ReadAll(io.LimitReader(a.stdin, api.LongestLine))
	m.Body = api.Text(body)
	if len(body) == api.LongestLine {
		return m, fmt.Errorf("%w: the body has over %d bytes", dueq.ErrTooLarge, api.LongestLine)
	}
	return m, err
}

func (cmd *enqueueCmd) Run(a *app) error {
	m, err := cmd.message(a)
	var line bytes.Buffer
	if err = cmp.Or(err, writeJSON(&line, m)); err != nil {
		return err
	}
	return a.connect(toCreate, func(c *client) error {
		receipts, err := call[[1]api.Receipt](c, http.MethodPost, "enqueue", params{"queue": cmd.Queue}, &line)
		if err != nil {
			return err
		}
		r := receipts[0]
		if r.Duplicate {
			return a.result(r, "Stored nothing: message %d holds the key, due %s.", r.ID, clock(r.DeliverAt))
		}
		return a.result(r, "Stored message %d, due %s.", r.ID, clock(r.DeliverAt))
	})
}

type consumeCmd struct {
	Queue  string `arg:""`
	Limit  uint   `short:"n" help:"Stop after this many."`
	Follow bool   `short:"f" help:"Wait for more, until interrupted."`
	Raw    bool   `help:"Write bodies byte for byte. Otherwise one with control characters is quoted."`
}

func (cmd *consumeCmd) Run(a *app) error {
	if cmd.Raw && (a.JSON || isTerminal(a.stdout)) {
		return api.Invalidf("--raw is for a file or a pipe, and does not go with --json")
	}
	return a.connect(toChange, func(c *client) error {
		c.ctx = context.WithoutCancel(a.ctx) // an interrupt must not strand a delivery
		p := params{"queue": cmd.Queue}
		if cmd.Follow {
			p["wait_seconds"] = "1"
		}
		for n := uint(0); a.ctx.Err() == nil && (cmd.Limit == 0 || n < cmd.Limit); {
			got, err := post[api.Received](c, "receive", p)
			switch empty := errors.Is(err, dueq.ErrEmpty); {
			case empty && cmd.Follow:
				continue
			case empty:
				return nil
			case err != nil:
				return err
			}
			body, settle := string(got.Message.Body), "ack"
			if !cmd.Raw {
				body = safe(body)
			}
			writeErr := a.result(got.Message, "%s", body)
			if writeErr != nil {
				settle = "requeue"
			}
			if _, err := post[api.Done](c, settle, params{"delivery": got.Token}); err != nil || writeErr != nil {
				return errors.Join(writeErr, err)
			}
			n++
		}
		return nil
	})
}

// act calls one action, and reports it with the line that describe returns.
func (a *app) act(c *client, endpoint string, p params, describe func(api.Done) string) error {
	done, err := post[api.Done](c, endpoint, p)
	if err != nil {
		return err
	}
	return a.result(done, "%s", describe(done))
}

func (a *app) connectAndAct(endpoint string, p params, line string) error {
	return a.connect(toChange, func(c *client) error { return a.act(c, endpoint, p, func(api.Done) string { return line }) })
}

type cancelCmd struct{ target }

func (cmd *cancelCmd) Run(a *app) error {
	if err := a.confirm("remove message %s from %s for good", safe(cmp.Or(cmd.ID, cmd.Key)), safe(cmd.Queue)); err != nil {
		return err
	}
	return a.connect(toChange, func(c *client) error {
		return a.act(c, "cancel", cmd.params(), func(done api.Done) string {
			if done.InFlight {
				return "Cancelled, but a consumer already had it."
			}
			return "Cancelled."
		})
	})
}

type rescheduleCmd struct {
	target
	At api.Time `required:"" placeholder:"TIME" help:"The new due time."`
}

func (cmd *rescheduleCmd) Run(a *app) error {
	p := cmd.params()
	p["at"] = cmd.At.Format(time.RFC3339Nano)
	return a.connectAndAct("reschedule", p, "Rescheduled.")
}

type redriveCmd struct {
	Queue string `arg:"" help:"The queue that holds the dead letters, such as orders.dead."`
	ID    string `arg:"" optional:"" help:"One dead letter."`
	All   bool   `help:"Every dead letter that --reason and --cause pick."`
	deathFilter
}

func (cmd *redriveCmd) Run(a *app) error {
	if cmd.All == (cmd.ID != "") || !cmd.All && cmd.deathFilter != (deathFilter{}) {
		return api.Invalidf("give either an ID, or --all with any of --reason and --cause")
	}
	return a.connect(toChange, func(c *client) error {
		p := params{"queue": cmd.Queue, "id": cmd.ID, "all": fmt.Sprint(cmd.All), "reason": cmd.Reason, "cause": cmd.Cause}
		progress := a.showProgress("Redriving", "")
		defer progress.stop()
		return a.act(c, "redrive", p, func(done api.Done) string {
			progress.stop()
			if done.Messages == 0 && !strings.HasSuffix(cmd.Queue, api.DeadSuffix) {
				return fmt.Sprintf("%s holds no such dead letters. Its own are in %s.", safe(cmd.Queue), safe(cmd.Queue+api.DeadSuffix))
			}
			return fmt.Sprintf("Sent back %s.", plural(done.Messages, "dead letter"))
		})
	})
}

type purgeCmd struct {
	Queue string `arg:""`
}

func (cmd *purgeCmd) Run(a *app) error {
	p := params{"queue": cmd.Queue}
	if !a.Yes { // only look, until there is an answer
		var o api.Overview
		err := a.connect(toLook, func(c *client) (err error) {
			o, err = get[api.Overview](c, "overview", p)
			return err
		})
		for _, q := range o.Queues {
			err = cmp.Or(err, a.confirm("remove %s from %s for good", plural(q.Ready+q.Delayed, "message"), safe(q.Name)))
		}
		if err != nil {
			return err
		}
	}
	return a.connect(toChange, func(c *client) error {
		return a.act(c, "purge", p, func(done api.Done) string { return fmt.Sprintf("Removed %s.", plural(done.Messages, "message")) })
	})
}

type pauseCmd struct {
	Queue string `arg:""`
	For   string `placeholder:"DURATION" help:"Resume by itself after this long."`
}

func (cmd *pauseCmd) Run(a *app) error {
	return a.connectAndAct("pause", params{"queue": cmd.Queue, "for": cmd.For}, "Paused.")
}

type resumeCmd struct {
	Queue string `arg:""`
}

func (cmd *resumeCmd) Run(a *app) error {
	return a.connectAndAct("resume", params{"queue": cmd.Queue}, "Resumed.")
}

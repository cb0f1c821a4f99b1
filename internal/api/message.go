package api

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"time"
	"unicode/utf8"

	"github.com/dueq/dueq"
)

// Message is a message in the API, and a line of an export file.
type Message struct {
	ID    dueq.ID    `json:"id,omitempty"`
	Queue Text       `json:"queue,omitempty"`
	State dueq.State `json:"state,omitempty"`

	Key     Text            `json:"key,omitempty"`
	Body    Text            `json:"body"`
	Size    int             `json:"size,omitempty"`
	Cut     bool            `json:"cut,omitempty"` // Body is only the start
	Headers map[string]Text `json:"headers,omitempty"`
	// BinaryHeaders has the name and value of each header whose name is not UTF-8.
	BinaryHeaders [][2]Text `json:"binary_headers,omitempty"`
	Exchange      Text      `json:"exchange,omitempty"`
	RoutingKey    Text      `json:"routing_key,omitempty"`

	DeliverAt  Time     `json:"deliver_at,omitzero"`
	Delay      Duration `json:"delay,omitzero"`
	TTL        Duration `json:"ttl,omitzero"`
	Replace    bool     `json:"replace,omitempty"`
	EnqueuedAt Time     `json:"enqueued_at,omitzero"`
	ExpiresAt  Time     `json:"expires_at,omitzero"`

	Attempt     int          `json:"attempt,omitempty"`
	Redelivered bool         `json:"redelivered,omitempty"`
	DeadLetter  bool         `json:"dead_letter,omitempty"`
	Deaths      []dueq.Death `json:"x-death,omitempty"`
	// Damage says why the message could not be read whole.
	Damage string `json:"damage,omitempty"`
}

// MessageOf returns m as it is sent.
func MessageOf(m *dueq.StoredMessage) Message {
	out := Message{
		ID: m.ID, Queue: Text(m.Queue), State: m.State, Key: Text(m.Key), Body: Text(m.Body), Size: m.Size, Cut: len(m.Body) < m.Size,
		Exchange: Text(m.Exchange), RoutingKey: Text(m.RoutingKey), DeliverAt: Time{m.DeliverAt.UTC()}, TTL: Duration{m.TTL},
		EnqueuedAt: Time{m.EnqueuedAt.UTC()}, ExpiresAt: Time{m.ExpiresAt.UTC()},
		Attempt: m.Attempt, Redelivered: m.Redelivered, DeadLetter: m.DeadLetter, Deaths: m.Deaths,
	}
	if len(m.Headers) > 0 {
		out.Headers = make(map[string]Text, len(m.Headers))
	}
	for name, value := range m.Headers {
		if utf8.ValidString(name) {
			out.Headers[name] = Text(value)
		} else {
			out.BinaryHeaders = append(out.BinaryHeaders, [2]Text{Text(name), Text(value)})
		}
	}
	return out
}

// CutBody keeps at most n bytes of the body, and no half character.
func (m *Message) CutBody(n int) {
	if len(m.Body) <= n {
		return
	}
	for least := max(0, n-utf8.UTFMax); n > least && !utf8.RuneStart(m.Body[n]); {
		n--
	}
	m.Body, m.Cut = m.Body[:n], true
}

// Stored returns the message for dueq's Import.
func (m *Message) Stored() (dueq.StoredMessage, error) {
	var out dueq.StoredMessage
	if m.Cut || m.Damage != "" {
		return out, fmt.Errorf("%w: the message is not whole: %s", dueq.ErrInvalid, cmp.Or(m.Damage, "a listing cut its body; use export"))
	}
	out.Message = dueq.Message{
		Body: []byte(m.Body), DeliverAt: m.DeliverAt.Time, Delay: m.Delay.Duration, TTL: m.TTL.Duration,
		Key: string(m.Key), Replace: m.Replace, RoutingKey: string(m.RoutingKey),
	}
	if n := len(m.Headers) + len(m.BinaryHeaders); n > 0 {
		out.Headers = make(map[string]string, n)
	}
	for name, value := range m.Headers {
		out.Headers[name] = string(value)
	}
	for _, header := range m.BinaryHeaders {
		out.Headers[string(header[0])] = string(header[1])
	}
	out.Exchange, out.EnqueuedAt, out.ExpiresAt = string(m.Exchange), m.EnqueuedAt.Time, m.ExpiresAt.Time
	out.State, out.Attempt, out.Redelivered, out.DeadLetter, out.Deaths = m.State, m.Attempt, m.Redelivered, m.DeadLetter, m.Deaths
	return out, nil
}

// LongestLine bounds a line, and a request. It has room for the default
// largest message, even if JSON takes six bytes for each of its own.
const LongestLine = 128 << 20

// DecodeMessage reads one line. It refuses what it does not know, since a
// misspelt "deliver_at" would otherwise deliver at once.
func DecodeMessage(line []byte) (dueq.StoredMessage, error) {
	var m Message
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.DisallowUnknownFields()
	problem := ""
	if !utf8.Valid(line) {
		problem = "it is not UTF-8 text"
	} else if !bytes.HasPrefix(line, []byte("{")) {
		problem = "it is not a JSON object; each line is one, such as {\"body\": \"text\"}"
	} else if err := decoder.Decode(&m); err != nil {
		problem = err.Error()
		if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
			problem = fmt.Sprintf("%q cannot be a JSON %s", wrong.Field, wrong.Value)
		}
	} else if int(decoder.InputOffset()) < len(line) {
		problem = "there is more after the JSON object; each line is one"
	}
	if problem != "" {
		return dueq.StoredMessage{}, Invalidf("%s", problem)
	}
	return m.Stored()
}

// Text is any bytes. In JSON it is a string or, if it is not UTF-8, {"base64": "..."}.
// Any other JSON value stands for its own text, so a body can be written as an object.
type Text string

type binaryText struct {
	Base64 []byte `json:"base64"`
}

// MarshalJSON implements json.Marshaler.
func (t Text) MarshalJSON() ([]byte, error) {
	if utf8.ValidString(string(t)) {
		return json.Marshal(string(t))
	}
	return json.Marshal(binaryText{[]byte(t)})
}

// UnmarshalJSON implements json.Unmarshaler.
func (t *Text) UnmarshalJSON(b []byte) error {
	if b[0] == '"' || string(b) == "null" {
		return json.Unmarshal(b, (*string)(t))
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal(b, &fields) != nil || len(fields) != 1 || fields["base64"] == nil {
		*t = Text(b)
		return nil
	}
	var binary binaryText
	err := json.Unmarshal(b, &binary)
	*t = Text(binary.Base64)
	return err
}

// unquoted returns a JSON string's text, or a number's digits.
func unquoted(b []byte) (string, error) {
	var text Text
	err := text.UnmarshalJSON(b)
	return string(text), err
}

// Time is written as RFC 3339, and read by ParseTime.
type Time struct{ time.Time }

// UnmarshalText reads a flag or an argument.
func (t *Time) UnmarshalText(b []byte) (err error) {
	t.Time, err = ParseTime(string(b), time.Now())
	return err
}

// UnmarshalJSON implements json.Unmarshaler.
func (t *Time) UnmarshalJSON(b []byte) error {
	text, err := unquoted(b)
	if err != nil || text == "" {
		return err
	}
	return t.UnmarshalText([]byte(text))
}

// Duration is written as Go writes it, and read by ParseDuration.
type Duration struct{ time.Duration }

// MarshalText implements encoding.TextMarshaler.
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalText reads a flag or an argument.
func (d *Duration) UnmarshalText(b []byte) (err error) {
	d.Duration, err = ParseDuration(string(b))
	return err
}

// UnmarshalJSON implements json.Unmarshaler.
func (d *Duration) UnmarshalJSON(b []byte) error {
	text, err := unquoted(b)
	if err != nil || text == "" {
		return err
	}
	return d.UnmarshalText([]byte(text))
}

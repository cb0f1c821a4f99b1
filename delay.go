package dueq

import (
	"maps"
	"math/big"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// when is a due time: a fixed one, or one that counts from the enqueue.
type when struct {
	at    int64
	delay time.Duration
}

func (w when) resolve(now int64) (int64, error) {
	due, err := later(now, w.delay, "a delay")
	return max(due, w.at), err
}

const (
	delayHeader        = "x-delay"
	deliveryTimeHeader = "x-opt-delivery-time"

	// Outside this range, a delivery time is seconds, microseconds or a delay by mistake.
	leastDeliveryTime = 1e11
	mostDeliveryTime  = 1e14
)

// timing returns when m asks to be delivered, and its headers without those that said so.
func (m *Message) timing(levels []time.Duration) (w when, headers map[string]string, err error) {
	ways := make([]string, 0, 4)
	if !m.DeliverAt.IsZero() {
		ways = append(ways, "DeliverAt")
		w.at, err = storable(m.DeliverAt)
	}
	if m.Delay != 0 {
		ways, w.delay = append(ways, "Delay"), m.Delay
	}
	if m.DelayLevel > 0 {
		ways, w.delay = append(ways, "DelayLevel"), levels[min(m.DelayLevel, len(levels))-1]
	}
	headers = m.Headers
	for name, value := range m.Headers {
		switch trimmed := strings.TrimSpace(name); {
		case strings.EqualFold(trimmed, delayHeader):
			w.delay, err = parseMilliseconds(delayHeader, value)
		case strings.EqualFold(trimmed, deliveryTimeHeader):
			w.at, err = parseDeliveryTime(value)
		default:
			continue
		}
		if ways = append(ways, "the header "+name); len(ways) > 1 {
			break
		}
		headers = maps.Clone(headers)
		delete(headers, name)
	}
	if len(ways) > 1 {
		err = errorf(ErrInvalid, "both %s and %s say when to deliver; use one", ways[0], ways[1])
	}
	return w, headers, err
}

// parseMilliseconds reads a duration. A negative one becomes zero.
func parseMilliseconds(what, value string) (time.Duration, error) {
	ms, err := wholeNumber(what, value)
	if ms > float64(forever/time.Millisecond) {
		return 0, errorf(ErrInvalid, "%s %.40q ends beyond %s", what, value, latestText)
	}
	return time.Duration(max(ms, 0)) * time.Millisecond, err
}

func parseDeliveryTime(value string) (int64, error) {
	ms, err := wholeNumber(deliveryTimeHeader, value)
	if err != nil {
		return 0, err
	}
	if ms < leastDeliveryTime || ms > mostDeliveryTime {
		return 0, errorf(ErrInvalid, "%s %.40q is not Unix milliseconds (1e11 to 1e14); "+
			"is it seconds, microseconds, or a delay meant for %s?", deliveryTimeHeader, value, delayHeader)
	}
	at, err := storable(time.UnixMilli(int64(ms)))
	if err != nil {
		return 0, errorf(err, "from %s", deliveryTimeHeader)
	}
	return at, nil
}

// decimal leaves out what else big.Rat takes, such as fractions and hexadecimal, and exponents that cost memory.
var decimal = regexp.MustCompile(`^[+-]?(\d{1,40}(\.\d{0,40})?|\.\d{1,40})([eE][+-]?\d{1,2})?$`)

// wholeNumber parses a whole number, also in the form of a float, since JSON
// encoders write them so. Every number of milliseconds that fits a time is exact.
func wholeNumber(what, text string) (float64, error) {
	trimmed := strings.TrimSpace(text)
	if n, err := strconv.ParseInt(trimmed, 10, 64); err == nil {
		return float64(n), nil
	}
	if decimal.MatchString(trimmed) {
		if exact, ok := new(big.Rat).SetString(trimmed); ok && exact.IsInt() {
			n, _ := exact.Float64()
			return n, nil
		}
	}
	return 0, errorf(ErrInvalid, "%s %.40q is not a whole number", what, text)
}

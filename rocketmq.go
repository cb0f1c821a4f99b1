package dueq

import (
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// rocketMQLevels is the default of RocketMQ's messageDelayLevel.
var rocketMQLevels = []time.Duration{
	time.Second, 5 * time.Second, 10 * time.Second, 30 * time.Second,
	time.Minute, 2 * time.Minute, 3 * time.Minute, 4 * time.Minute, 5 * time.Minute,
	6 * time.Minute, 7 * time.Minute, 8 * time.Minute, 9 * time.Minute, 10 * time.Minute,
	20 * time.Minute, 30 * time.Minute, time.Hour, 2 * time.Hour,
}

func levelsOrDefault(levels []time.Duration) []time.Duration {
	if levels == nil {
		return rocketMQLevels
	}
	return levels
}

var (
	delayLevel = regexp.MustCompile(`^(\d+)[\s\pZ]*([a-z]+)(?:[\s\pZ]+|$)`)
	levelUnits = map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour, "d": 24 * time.Hour}
)

// ParseDelayLevels reads the value of RocketMQ's messageDelayLevel, such as
// "1s 5s 10m 2h 1d", for Options.DelayLevels. Letter case and spacing do not matter.
func ParseDelayLevels(text string) ([]time.Duration, error) {
	var levels []time.Duration
	rest := strings.TrimFunc(strings.ToLower(text), func(r rune) bool { return unicode.IsSpace(r) || r == '\uFEFF' })
	for rest != "" || levels == nil {
		found := delayLevel.FindStringSubmatch(rest)
		if found == nil || levelUnits[found[2]] == 0 {
			return nil, errorf(ErrInvalid, "delay level %d, at %.20q, is not a whole number of s, m, h or d", len(levels)+1, rest)
		}
		unit := levelUnits[found[2]]
		n, err := strconv.ParseInt(found[1], 10, 64)
		if err != nil || n > int64(forever/unit) {
			return nil, errorf(ErrInvalid, "delay level %d, at %.20q, is too long", len(levels)+1, rest)
		}
		levels, rest = append(levels, time.Duration(n)*unit), rest[len(found[0]):]
	}
	return levels, nil
}

// RocketMQRetries returns a config that retries as a RocketMQ consumer group
// does: 16 times, waiting by the delay levels from the third on. Nil means the
// default levels, which give 10s, 30s, 1m and so on up to 2h.
func RocketMQRetries(levels []time.Duration) *QueueConfig {
	const retries, skipped = 16, 2
	levels = levelsOrDefault(levels)
	waits := levels[max(0, min(skipped, len(levels)-1)):]
	return &QueueConfig{MaxAttempts: 1 + retries, Backoff: Steps(waits...)}
}

// parseTags reads a tag expression: "*" or nothing for all messages, else tags joined by "||".
func parseTags(expression string) (tags []string, all bool) {
	if trimmed := strings.TrimSpace(expression); trimmed == "" || trimmed == "*" {
		return nil, true
	}
	for tag := range strings.SplitSeq(expression, "||") {
		if tag = strings.TrimSpace(tag); tag != "" {
			tags = append(tags, tag)
		}
	}
	slices.Sort(tags)
	return slices.Compact(tags), false
}

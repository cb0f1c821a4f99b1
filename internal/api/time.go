package api

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"
)

var (
	bareNumber = regexp.MustCompile(`^[+-]?\d+(\.\d+)?([eE]\+?\d+)?$`)
	withDays   = regexp.MustCompile(`^\+?(\d+(?:\.\d+)?)d(\d.*)?$`)
)

// ParseDuration reads a duration as Go writes it, with days too: "90s", "1h30m", "7d".
// Letter case and spaces do not matter.
func ParseDuration(text string) (time.Duration, error) {
	rest := strings.Join(strings.Fields(strings.ToLower(text)), "")
	if rest != "0" && bareNumber.MatchString(rest) {
		return 0, Invalidf("the duration %.40q is ambiguous: add a unit, as in 90s, 30m or 7d", text)
	}
	var days time.Duration
	var daysErr error
	if found := withDays.FindStringSubmatch(rest); found != nil {
		days, daysErr = time.ParseDuration(found[1] + "h")
		rest = "0s" + found[2]
	}
	d, err := time.ParseDuration(rest)
	if err != nil || daysErr != nil || days > (math.MaxInt64-max(d, 0))/24 {
		return 0, Invalidf("%.40q is not a duration of under 292 years, such as 90s, 1h30m or 7d", text)
	}
	return 24*days + d, nil
}

// zonedLayouts are RFC 3339, and how strftime and databases write the same.
var zonedLayouts = []string{time.RFC3339, "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05Z07", "2006-01-02T15:04Z07:00"}

// ParseTime reads RFC 3339, Unix milliseconds, "now", or a duration from now.
// It refuses what could mean two things: a time with no zone, or a number that
// is more likely seconds or microseconds.
func ParseTime(text string, now time.Time) (time.Time, error) {
	clean := strings.ToUpper(strings.TrimSpace(text))
	for _, layout := range zonedLayouts {
		if t, err := time.Parse(layout, strings.Replace(clean, " ", "T", 1)); err == nil {
			return t, nil
		}
	}
	if clean == "NOW" {
		return now, nil
	}
	if bareNumber.MatchString(clean) {
		if ms, _ := strconv.ParseFloat(clean, 64); ms >= 1e11 && ms <= 1e14 && ms == math.Trunc(ms) {
			return time.UnixMilli(int64(ms)), nil
		}
		return time.Time{}, Invalidf("the time %.40q is ambiguous: Unix time must be in milliseconds, and a duration needs a unit", text)
	}
	if d, err := ParseDuration(clean); err == nil {
		return now.Add(d), nil
	}
	return time.Time{}, Invalidf("the time %.40q is ambiguous or none: write RFC 3339 with a zone (2030-01-02T15:04:05Z), "+
		"Unix milliseconds, or a duration such as 90s or 7d", text)
}

// Package dueqprom exposes a dueq store's figures to Prometheus:
//
//	prometheus.MustRegister(dueqprom.NewCollector(store))
//
// Each queue, and each dead queue, is a value of the label "queue". For several
// stores in one process, tell them apart with [prometheus.WrapRegistererWith].
// alerts.yml has rules to go with these metrics.
package dueqprom

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/dueq/dueq"
)

func desc(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("dueq_"+name, help, labels, nil)
}

// A metric is one number that is read from a T.
type metric[T any] struct {
	desc  *prometheus.Desc
	kind  prometheus.ValueType
	value func(*T) float64
}

func gauge[T any](d *prometheus.Desc, value func(*T) float64) metric[T] {
	return metric[T]{d, prometheus.GaugeValue, value}
}

func counter(name, help string, value func(*dueq.Stats) int64) metric[dueq.Stats] {
	return metric[dueq.Stats]{desc(name, help, "queue"), prometheus.CounterValue, func(s *dueq.Stats) float64 { return float64(value(s)) }}
}

func flag(set bool) float64 {
	if set {
		return 1
	}
	return 0
}

type storeStats struct {
	dueq.StoreStats
	failed bool
}

var (
	messages    = desc("messages", "Messages in the queue, by state.", "queue", "state")
	deadLetters = desc("dead_letters", "Dead letters that the queue holds, by the reason of their latest death.", "queue", "reason")
	deaths      = desc("deaths_total", "Messages that died in the queue.", "queue", "reason")
	lateness    = desc("lateness_seconds", "How long after its due time a message was handed out.", "queue")
	fsyncs      = desc("fsync_seconds", "How long an fsync of the log took.")

	queueMetrics = []metric[dueq.Stats]{
		gauge(desc("waiting_bytes", "Size of the waiting messages' bodies.", "queue"), func(s *dueq.Stats) float64 { return float64(s.Bytes) }),
		gauge(desc("oldest_ready_age_seconds", "How long the next message has been due.", "queue"), func(s *dueq.Stats) float64 { return s.OldestReady.Seconds() }),
		gauge(desc("oldest_unacked_age_seconds", "How long a consumer has had the message that was taken first.", "queue"), func(s *dueq.Stats) float64 { return s.OldestUnacked.Seconds() }),
		gauge(desc("paused", "Whether deliveries are paused.", "queue"), func(s *dueq.Stats) float64 { return flag(s.Paused) }),
		counter("enqueued_total", "Messages that arrived, dead letters and redrives included.", func(s *dueq.Stats) int64 { return s.Enqueued }),
		counter("delivered_total", "Messages handed to a consumer.", func(s *dueq.Stats) int64 { return s.Delivered }),
		counter("acked_total", "Messages acked.", func(s *dueq.Stats) int64 { return s.Acked }),
		counter("retried_total", "Failed attempts after which the message waited again.", func(s *dueq.Stats) int64 { return s.Retried }),
		counter("cancelled_total", "Messages removed by a cancel, a purge or a replacement.", func(s *dueq.Stats) int64 { return s.Cancelled }),
		counter("redriven_total", "Dead letters sent back from the queue.", func(s *dueq.Stats) int64 { return s.Redriven }),
		counter("discarded_total", "Messages that died and that no queue kept.", func(s *dueq.Stats) int64 { return s.Discarded }),
	}
	storeMetrics = []metric[storeStats]{
		gauge(desc("disk_bytes", "Size of the store's directory."), func(s *storeStats) float64 { return float64(s.DiskBytes) }),
		gauge(desc("live_bytes", "The part of that which the messages need."), func(s *storeStats) float64 { return float64(s.LiveBytes) }),
		gauge(desc("disk_full", "Whether the store has run out of room."), func(s *storeStats) float64 { return flag(s.DiskFull) }),
		gauge(desc("failed", "Whether the store refuses writes until it is reopened."), func(s *storeStats) float64 { return flag(s.failed) }),
	}
)

type collector struct{ store *dueq.Store }

// NewCollector returns a collector that reads the store at each scrape.
func NewCollector(store *dueq.Store) prometheus.Collector { return collector{store} }

func (collector) Describe(out chan<- *prometheus.Desc) {
	for _, d := range []*prometheus.Desc{messages, deadLetters, deaths, lateness, fsyncs} {
		out <- d
	}
	for _, m := range queueMetrics {
		out <- m.desc
	}
	for _, m := range storeMetrics {
		out <- m.desc
	}
}

func (c collector) Collect(out chan<- prometheus.Metric) {
	stats := storeStats{c.store.Stats(), c.store.Err() != nil}
	collect(out, storeMetrics, &stats)
	out <- histogram(fsyncs, stats.Fsyncs)
	for _, q := range c.store.Queues() {
		collectQueue(out, q)
		collectQueue(out, q.Dead())
	}
}

func collect[T any](out chan<- prometheus.Metric, metrics []metric[T], from *T, labels ...string) {
	for _, m := range metrics {
		out <- prometheus.MustNewConstMetric(m.desc, m.kind, m.value(from), labels...)
	}
}

func collectQueue(out chan<- prometheus.Metric, q *dueq.Queue) {
	stats, name := q.Stats(), q.Name()
	if !utf8.ValidString(name) || strings.HasPrefix(name, `"`) { // a label must be UTF-8, and must stay distinct
		name = strconv.Quote(name)
	}
	collect(out, queueMetrics, &stats, name)
	for state, n := range map[dueq.State]int{dueq.Ready: stats.Ready, dueq.Delayed: stats.Delayed, dueq.Unacked: stats.Unacked} {
		out <- prometheus.MustNewConstMetric(messages, prometheus.GaugeValue, float64(n), name, string(state))
	}
	byReason := func(d *prometheus.Desc, kind prometheus.ValueType, n dueq.ByReason) {
		for reason, n := range map[dueq.Reason]int64{
			dueq.Rejected: n.Rejected, dueq.Expired: n.Expired, dueq.MaxLen: n.MaxLen, dueq.DeliveryLimit: n.DeliveryLimit, dueq.Corrupt: n.Corrupt,
		} {
			out <- prometheus.MustNewConstMetric(d, kind, float64(n), name, string(reason))
		}
	}
	byReason(deadLetters, prometheus.GaugeValue, stats.DeadLetters)
	byReason(deaths, prometheus.CounterValue, stats.Died)
	out <- histogram(lateness, q.Lateness(), name)
}

func histogram(d *prometheus.Desc, h dueq.Histogram, labels ...string) prometheus.Metric {
	buckets := map[float64]uint64{}
	for bound, n := range h.Buckets() {
		buckets[float64(bound)/1e9] = n // Seconds would make 1.6384 into 1.6383999999999999
	}
	return prometheus.MustNewConstHistogram(d, h.Count, h.Seconds, buckets, labels...)
}

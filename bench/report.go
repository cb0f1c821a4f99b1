package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
)

type column struct{ title, workload, metric string }

// values returns what a peer's successful runs measured, in ascending order.
func (c column) values(results []Result, peer string) (vs []float64) {
	for _, r := range results {
		if v, ok := r.Metrics[c.metric]; ok && r.Error == "" && r.Peer == peer && r.Workload == c.workload {
			vs = append(vs, v)
		}
	}
	slices.Sort(vs)
	return vs
}

func median(sorted []float64) float64 { return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2 }

func peersIn(results []Result) (names []string) {
	for _, r := range results {
		names = append(names, r.Peer)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func perWorkload(metric string, names ...string) (cols []column) {
	for _, w := range names {
		cols = append(cols, column{w, w, metric})
	}
	return cols
}

func perMetric(workload string, metrics ...string) (cols []column) {
	for _, m := range metrics {
		cols = append(cols, column{m, workload, m})
	}
	return cols
}

var rateWorkloads = []string{"enqueue-1", "enqueue-64", "enqueue-batch", "drain", "end-to-end"}

var tables = []struct {
	title string
	cols  []column
}{
	{"Throughput, msg/s", perWorkload("msg_per_s", rateWorkloads...)},
	{"Lateness (negative is early)", perMetric("lateness", "p50_ms", "p99_ms", "max_ms", "min_ms", "early", "n")},
	{"Backlog", perMetric("backlog", "n", "rss_loaded_mb", "rss_clean_mb", "disk_loaded_mb", "disk_closed_mb", "restart_crash_ms", "restart_clean_ms")},
	{"fsync and fdatasync calls per message", perWorkload("syncs_per_msg", rateWorkloads...)},
}

// printTables writes aligned Markdown tables of median (min-max), then whatever went wrong.
func printTables(w io.Writer, results []Result) {
	for _, t := range tables {
		var rows [][]string
		for _, name := range peersIn(results) {
			row, filled := []string{name}, false
			for _, c := range t.cols {
				vs := c.values(results, name)
				filled = filled || len(vs) > 0
				row = append(row, summarize(vs))
			}
			if filled {
				rows = append(rows, row)
			}
		}
		if rows == nil {
			continue
		}
		head := []string{"peer"}
		for _, c := range t.cols {
			head = append(head, c.title)
		}
		fmt.Fprintf(w, "\n**%s**\n\n", t.title)
		tw := tabwriter.NewWriter(w, 0, 0, 1, ' ', 0)
		for _, row := range append([][]string{head, slices.Repeat([]string{"---"}, len(head))}, rows...) {
			fmt.Fprintf(tw, "| %s\t|\n", strings.Join(row, "\t| "))
		}
		tw.Flush()
	}

	var failed, dups, early int
	fmt.Fprintln(w)
	for _, r := range results {
		if r.Error != "" {
			failed++
			fmt.Fprintf(w, "FAILED %s %s run %d: %s\n", r.Peer, r.Workload, r.Run, r.Error)
		}
		dups += int(r.Metrics["duplicates"])
		if r.Workload != "lateness" {
			early += int(r.Metrics["early"])
		}
	}
	fmt.Fprintf(w, "%d measurements, %d failed; %d duplicate deliveries; %d early outside the lateness workload.\n", len(results), failed, dups, early)
}

func summarize(vs []float64) string {
	if len(vs) == 0 {
		return "-"
	}
	mid, lo, hi := number(median(vs)), number(vs[0]), number(vs[len(vs)-1])
	if lo == hi {
		return mid
	}
	if vs[0] < 0 {
		return fmt.Sprintf("%s (%s to %s)", mid, lo, hi)
	}
	return fmt.Sprintf("%s (%s-%s)", mid, lo, hi)
}

func number(v float64) string {
	if math.Abs(v) >= 100 {
		return fmt.Sprintf("%.0f", v)
	}
	return fmt.Sprintf("%.3g", v)
}

func readResults(path string) (results []Result, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	for d := json.NewDecoder(f); d.More(); {
		var r Result
		if err := d.Decode(&r); err != nil {
			return nil, err
		}
		results = append(results, r)
	}
	return results, nil
}

// Command bench measures durable delayed queues against each other, on Linux. See README.md.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dueq/dueq/bench/peers"
)

// Spec tells a child process what to run.
type Spec struct {
	Peer, Workload, Dir string
	Scale               float64
	Lead                time.Duration
	// Backlog only: the phase, and how many messages the load phase stored.
	Phase  string
	Stored int
}

// Result is one line of output.
type Result struct {
	Peer     string             `json:"peer"`
	Workload string             `json:"workload"`
	Run      int                `json:"run"`
	Start    time.Time          `json:"start"` // the timed window
	End      time.Time          `json:"end"`
	Metrics  map[string]float64 `json:"metrics"`
	Error    string             `json:"error,omitempty"`
}

func main() {
	log.SetFlags(0)
	var (
		r         runner
		peerList  = flag.String("peers", "all", "comma-separated peers, or all: "+strings.Join(peerNames(), ","))
		loadList  = flag.String("workloads", "quick", "comma-separated workloads, all, or quick (all but backlog): "+strings.Join(workloadNames(), ","))
		runs      = flag.Int("runs", 1, "repetitions; the table gives median (min-max)")
		scale     = flag.Float64("scale", 1, "multiplies every message count and time limit")
		lead      = flag.Duration("lead", 0, "lateness: added to every delay")
		out       = flag.String("out", "", "append JSON lines to this file (default: stdout, with the table on stderr)")
		report    = flag.String("report", "", "print the table for this JSON-lines file and exit")
		chart     = flag.Bool("chart", false, "with -report: print an SVG chart of the throughput instead")
		childSpec = flag.String("child", "", "internal")
	)
	flag.StringVar(&r.root, "dir", "/tmp", "where to make data directories; must be a real disk")
	flag.IntVar(&r.retakes, "retakes", 0, "retake a measurement up to this many times if other processes used over 0.1 cores during it (not backlog)")
	flag.BoolVar(&r.strace, "strace", false, "count fsync and fdatasync calls with strace (slows the run)")
	flag.DurationVar(&r.syncDelay, "sync-delay", 0, "with strace, make each fsync this much slower; enqueue workloads fail if any call returns sooner")
	flag.Parse()

	switch {
	case *childSpec != "":
		runChild(*childSpec)
		return
	case *report != "":
		results, err := readResults(*report)
		must(err)
		if *chart {
			printChart(os.Stdout, results)
		} else {
			printTables(os.Stdout, results)
		}
		return
	case *runs < 1 || *scale <= 0:
		log.Fatal("-runs and -scale must be positive")
	}
	if *loadList == "quick" {
		*loadList = strings.Join(slices.DeleteFunc(workloadNames(), func(s string) bool { return s == "backlog" }), ",")
	}
	chosenPeers, chosenLoads := choose(*peerList, peerNames()), choose(*loadList, workloadNames())

	lines, table := os.Stdout, os.Stderr
	if *out != "" {
		f, err := os.OpenFile(*out, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o644)
		must(err)
		lines, table = f, os.Stdout
	}
	results, complete := r.measure(Spec{Scale: *scale, Lead: *lead}, chosenPeers, chosenLoads, *runs, lines)
	printTables(table, results)
	if !complete {
		os.Exit(1)
	}
}

// measure takes the peers in turn within each workload, so that they meet the machine in the same state.
func (r runner) measure(s Spec, names, loads []string, runs int, lines io.Writer) (results []Result, complete bool) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	for run := 1; run <= runs; run++ {
		for _, s.Workload = range loads {
			for _, p := range peers.All() {
				if ctx.Err() != nil || !slices.Contains(names, p.Name) || p.Only != nil && !slices.Contains(p.Only, s.Workload) {
					continue
				}
				s.Peer = p.Name
				res := r.runQuiet(ctx, s)
				res.Run = run
				must(json.NewEncoder(lines).Encode(res))
				log.Printf("run %d %-13s %-14s %5.1fs %s", run, s.Workload, p.Name, res.Metrics["wall_s"], res.Error)
				results = append(results, res)
			}
		}
	}
	return results, ctx.Err() == nil && !slices.ContainsFunc(results, func(r Result) bool { return r.Error != "" })
}

func peerNames() (names []string) {
	for _, p := range peers.All() {
		names = append(names, p.Name)
	}
	return names
}

func choose(list string, known []string) []string {
	if list == "all" {
		return known
	}
	names := strings.Split(list, ",")
	for _, n := range names {
		if !slices.Contains(known, n) {
			must(fmt.Errorf("unknown name %q; choose from %s", n, strings.Join(known, ",")))
		}
	}
	return names
}

// must ends the process. In a child, the parent reports the message as the run's error.
func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

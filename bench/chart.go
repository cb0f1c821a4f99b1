package main

import (
	"cmp"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
)

// printChart draws the median rates: a group of bars for each workload, each group on a scale of its own.
func printChart(w io.Writer, results []Result) {
	const width, left, longest, row = 720, 130, 500, 17
	type bar struct {
		peer string
		rate float64
	}
	var shapes strings.Builder
	y := 0
	for _, c := range perWorkload("msg_per_s", rateWorkloads...) {
		var bars []bar
		for _, peer := range peersIn(results) {
			if vs := c.values(results, peer); len(vs) > 0 {
				bars = append(bars, bar{peer, median(vs)})
			}
		}
		slices.SortFunc(bars, func(a, b bar) int { return cmp.Compare(b.rate, a.rate) })
		y += 2 * row
		fmt.Fprintf(&shapes, `<text x="12" y="%d" font-weight="bold">%s, messages a second</text>`+"\n", y-4, c.title)
		for _, b := range bars {
			colour, length := "#b4bcc9", longest*b.rate/bars[0].rate
			if b.peer == "dueq" {
				colour = "#2f5fd0"
			}
			y += row
			fmt.Fprintf(&shapes, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, y, html.EscapeString(b.peer))
			fmt.Fprintf(&shapes, `<rect x="%d" y="%d" width="%.1f" height="%d" fill="%s"/>`, left, y-11, length, row-4, colour)
			fmt.Fprintf(&shapes, `<text x="%.1f" y="%d">%s</text>`+"\n", left+length+6, y, number(b.rate))
		}
	}
	fmt.Fprintf(w, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", width, y+row)
	fmt.Fprintf(w, `<rect width="100%%" height="100%%" fill="white"/>`+"\n%s</svg>\n", &shapes)
}

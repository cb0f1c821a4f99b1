package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// The figures mean something only if a peer that cheats is caught.
func TestTrackerCatchesEarlyRepeatedAndAlteredMessages(t *testing.T) {
	var tr tracker
	fine, early, altered := tr.newMsg(time.Now()), tr.newMsg(time.Now().Add(time.Hour)), tr.newMsg(time.Time{})
	altered.Body[20]++
	for _, body := range [][]byte{fine.Body, fine.Body, early.Body, altered.Body} {
		tr.handle(body)
	}
	assert.Equal(t, []int{3, 2, 1, 1, 1}, []int{tr.count(), tr.delivered(), tr.dups, tr.early, tr.wrong})
}

func TestSummarize(t *testing.T) {
	assert.Equal(t, "200 (100-900)", summarize([]float64{100, 200, 900}))
	assert.Equal(t, "0.5 (-1 to 2)", summarize([]float64{-1, 2}))
}

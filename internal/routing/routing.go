// Package routing finds the queues whose bindings match a routing key.
package routing

import (
	"slices"
	"strings"
)

// A Word is one step of a pattern: a literal or a wildcard.
type Word struct {
	text string
	wild bool
}

// The wildcards.
var (
	One  = Word{"*", true} // exactly one word
	Many = Word{"#", true} // any number of words, or none
)

// Literal returns the Word that matches only text.
func Literal(text string) Word { return Word{text: text} }

// Split returns the words of a topic. The empty topic has none.
func Split(topic string) []string {
	if topic == "" {
		return nil
	}
	return strings.Split(topic, ".")
}

// Topic parses a topic pattern, in which "*" and "#" are wildcards as whole words.
func Topic(pattern string) []Word {
	var words []Word
	for _, text := range Split(pattern) {
		words = append(words, Word{text, text == One.text || text == Many.text})
	}
	return words
}

// A Table is a trie of patterns. The zero value is empty. It is not safe for
// concurrent use, not even by Match alone.
type Table struct {
	root node
	step uint64 // counts the steps of every Match, to mark the nodes each has reached
}

type node struct {
	children map[Word]*node
	queues   map[string]int // how many bindings of each queue end here
	loops    bool           // reached by Many, so it takes further words too
	reached  uint64
}

// Add binds queue to a pattern.
func (t *Table) Add(pattern []Word, queue string) {
	n := &t.root
	for _, w := range pattern {
		if n.children[w] == nil {
			if n.children == nil {
				n.children = map[Word]*node{}
			}
			n.children[w] = &node{loops: w == Many}
		}
		n = n.children[w]
	}
	if n.queues == nil {
		n.queues = map[string]int{}
	}
	n.queues[queue]++
}

// Remove takes back one earlier Add.
func (t *Table) Remove(pattern []Word, queue string) { t.root.remove(pattern, queue) }

func (n *node) remove(pattern []Word, queue string) (empty bool) {
	if len(pattern) == 0 {
		if n.queues[queue]--; n.queues[queue] == 0 {
			delete(n.queues, queue)
		}
	} else if n.children[pattern[0]].remove(pattern[1:], queue) {
		delete(n.children, pattern[0])
	}
	return len(n.queues) == 0 && len(n.children) == 0
}

// Match returns the queues bound to a pattern that matches words, sorted, each
// once. It follows all patterns together and visits a node at most once a
// word, so no pattern can make it backtrack.
func (t *Table) Match(words []string) []string {
	t.step++
	active := t.reach(nil, &t.root)
	var next []*node
	for _, w := range words {
		t.step++
		for _, n := range active {
			if n.loops {
				next = t.reach(next, n)
			}
			next = t.reach(next, n.children[Literal(w)])
			next = t.reach(next, n.children[One])
		}
		active, next = next, active[:0]
	}
	var queues []string
	for _, n := range active {
		for q := range n.queues {
			queues = append(queues, q)
		}
	}
	slices.Sort(queues)
	return slices.Compact(queues)
}

// reach adds n to the set, and what follows it without using up a word.
func (t *Table) reach(set []*node, n *node) []*node {
	for ; n != nil && n.reached != t.step; n = n.children[Many] {
		n.reached = t.step
		set = append(set, n)
	}
	return set
}

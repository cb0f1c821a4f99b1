// Package examples_test runs the examples, and the README's program, as a newcomer would.
package examples_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// runProgram builds a package or a file, and runs it in an empty directory.
func runProgram(t *testing.T, source string) string {
	if testing.Short() {
		t.Skip("the examples take their time")
	}
	t.Parallel()
	program := filepath.Join(t.TempDir(), "example.exe")
	output, err := exec.CommandContext(t.Context(), "go", "build", "-o", program, source).CombinedOutput()
	require.NoError(t, err, string(output))
	cmd := exec.CommandContext(t.Context(), program)
	cmd.Dir = t.TempDir()
	output, err = cmd.CombinedOutput()
	require.NoError(t, err, string(output))
	return string(output)
}

func TestOrders(t *testing.T) {
	assert.Regexp(t, `(?s)kill -9.*"reason": "delivery_limit".*Nothing was lost`, runProgram(t, "./orders"))
}

func TestWebhooks(t *testing.T) {
	assert.Regexp(t, `(?s)429 Too Many.*/down +attempt 5.*redrove 1.*4 delivered, 1 left`, runProgram(t, "./webhooks"))
}

func TestReadmeProgram(t *testing.T) {
	readme, err := os.ReadFile("../README.md")
	require.NoError(t, err)
	source := filepath.Join(t.TempDir(), "main.go")
	require.NoError(t, os.WriteFile(source, regexp.MustCompile("(?s)```go\r?\n(package main.*?)```").FindSubmatch(readme)[1], 0o600))
	assert.Contains(t, runProgram(t, source), "cancel order 4711")
}

package dueq

import "io"

// A stoppableWriter fails with ErrClosed once stop is closed.
type stoppableWriter struct {
	io.Writer
	stop <-chan struct{}
}

func (w stoppableWriter) Write(b []byte) (int, error) {
	if isClosed(w.stop) {
		return 0, ErrClosed
	}
	return w.Writer.Write(b)
}

// A byteCounter counts what is written to it, and keeps nothing.
type byteCounter int64

func (n *byteCounter) Write(b []byte) (int, error) {
	*n += byteCounter(len(b))
	return len(b), nil
}

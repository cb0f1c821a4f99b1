// Package walbuf writes to tidwall/wal without the garbage that it would make.
//
// The library keeps a copy of its newest segment in a slice that it grows by
// appending, from nothing for each segment. That allocates five bytes for each
// one written, which halves the throughput, and no option changes it. So a
// finished segment's slice is handed to the next, through the library's private
// field. Only the capacity of an empty slice changes, so nothing depends on it:
// with a release of the library that lacks the field, writing is merely slower.
package walbuf

import (
	"reflect"
	"sync"
	"weak"

	"github.com/tidwall/wal"
)

// A Writer appends entries to a log that nothing else uses meanwhile, and that
// is never read through the library. The zero value is ready.
type Writer struct {
	spare weak.Pointer[[]byte] // so that an idle log lets go of it
}

// The library's own Write would keep a buffer the size of the largest entry for ever.
var batches = sync.Pool{New: func() any { return new(wal.Batch) }}

// Write appends an entry to a log that has segments of the given size.
func (w *Writer) Write(log *wal.Log, segmentSize int, index uint64, entry []byte) error {
	batch := batches.Get().(*wal.Batch)
	defer batches.Put(batch)
	batch.Clear()
	batch.Write(index, entry)

	tail := tailOf(log)
	if tail != nil && len(*tail) == 0 {
		// One that an outsize entry has left would be held for a whole segment.
		if spare := w.spare.Value(); spare != nil && cap(*spare) <= 2*(segmentSize+len(entry)) {
			*tail = (*spare)[:0]
		}
		w.spare = weak.Pointer[[]byte]{}
	}
	if err := log.WriteBatch(batch); err != nil {
		return err
	}
	if tailOf(log) != tail {
		w.spare = weak.Make(new(*tail))
	}
	return nil
}

// tailOf returns the library's copy of its newest segment, or nil.
func tailOf(log *wal.Log) *[]byte {
	if segmentsField == nil {
		return nil
	}
	segments := reflect.ValueOf(log).Elem().FieldByIndex(segmentsField)
	return (*[]byte)(segments.Index(segments.Len() - 1).Elem().FieldByIndex(bufferField).Addr().UnsafePointer())
}

var segmentsField, bufferField = findFields()

// findFields locates Log.segments[i].ebuf.
func findFields() (segmentsField, bufferField []int) {
	segments, ok := reflect.TypeFor[wal.Log]().FieldByName("segments")
	if !ok || segments.Type.String() != "[]*wal.segment" {
		return nil, nil
	}
	buffer, ok := segments.Type.Elem().Elem().FieldByName("ebuf")
	if !ok || buffer.Type != reflect.TypeFor[[]byte]() {
		return nil, nil
	}
	return segments.Index, buffer.Index
}

package api

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// A stream's HTTP status has gone before it can fail, and proxies drop trailers.
// So its last bytes say how it ended: a line of JSON, padded to this length.
const endingSize = 4 << 10

const streamBuffer = 256 << 10

type ending struct {
	Ended   bool   `json:"dueq_stream_ended"`
	Failure *Error `json:"failure,omitempty"`
}

// WriteStream sends what fill writes, and then how that ended. The error is the connection's.
func WriteStream(w io.Writer, fill func(io.Writer) error) error {
	buffered, end := bufio.NewWriterSize(w, streamBuffer), ending{Ended: true}
	if err := fill(buffered); err != nil {
		end.Failure, _ = ErrorOf(err)
		end.Failure.Text = fmt.Sprintf("%.*s", endingSize/8, end.Failure.Text) // escaping takes up to six bytes for one
	}
	text, err := json.Marshal(end)
	if err == nil {
		_, _ = buffered.Write(append(append(text, bytes.Repeat([]byte(" "), endingSize-1-len(text))...), '\n')) // Flush tells
	}
	return errors.Join(err, buffered.Flush())
}

// ReadStream returns a reader of what fill wrote. It ends with fill's error in the place of io.EOF, if there was one.
func ReadStream(r io.Reader) io.Reader { return streamReader{bufio.NewReaderSize(r, streamBuffer)} }

type streamReader struct{ source *bufio.Reader }

func (r streamReader) Read(p []byte) (int, error) {
	ahead, err := r.source.Peek(endingSize + 1)
	if err == nil {
		return r.source.Read(p[:min(len(p), r.source.Buffered()-endingSize)])
	}
	var end ending
	switch {
	case !errors.Is(err, io.EOF):
		return 0, err
	case json.Unmarshal(ahead, &end) != nil || !end.Ended:
		return 0, errors.New("the server's answer was cut short")
	case end.Failure != nil:
		return 0, end.Failure
	}
	return 0, io.EOF
}

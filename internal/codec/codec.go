// Package codec encodes and decodes binary layouts from one description.
//
// A layout is a function that passes each field, by pointer, to a Coder. An
// encoder appends the fields and a decoder fills them in, so the two
// directions cannot drift apart.
package codec

import (
	"encoding/binary"
	"errors"
)

// errMalformed reports input that does not fit the layout.
var errMalformed = errors.New("malformed record")

// A Coder moves fields to or from a buffer. Once a decoder has failed, it
// leaves the remaining fields alone.
type Coder struct {
	buf      []byte
	decoding bool
	failed   bool
}

// Encoder returns a Coder that appends to buf.
func Encoder(buf []byte) Coder { return Coder{buf: buf} }

// Decoder returns a Coder that reads from buf.
func Decoder(buf []byte) Coder { return Coder{buf: buf, decoding: true} }

// Buffer returns an encoder's output, or the input that a decoder has not read.
func (c *Coder) Buffer() []byte { return c.buf }

// Decoding reports whether fields are being filled in.
func (c *Coder) Decoding() bool { return c.decoding }

// Require fails a decoder unless ok.
func (c *Coder) Require(ok bool) {
	if !ok && c.decoding {
		c.failed, c.buf = true, nil
	}
}

// Err returns an error if decoding has failed.
func (c *Coder) Err() error {
	if c.failed {
		return errMalformed
	}
	return nil
}

// Finish is Err for a layout that must use up its input.
func (c *Coder) Finish() error {
	c.Require(len(c.buf) == 0)
	return c.Err()
}

func (c *Coder) take(n int) ([]byte, bool) {
	if n < 0 || n > len(c.buf) {
		c.Require(false)
		return nil, false
	}
	b := c.buf[:n:n]
	c.buf = c.buf[n:]
	return b, true
}

type integer interface {
	~int | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Int codes v as a uvarint. A negative number takes ten bytes.
func Int[T integer](c *Coder, v *T) {
	if !c.decoding {
		c.buf = binary.AppendUvarint(c.buf, uint64(*v))
		return
	}
	if len(c.buf) > 0 && c.buf[0] < 0x80 {
		*v, c.buf = T(c.buf[0]), c.buf[1:]
		return
	}
	u, n := binary.Uvarint(c.buf)
	if n <= 0 || uint64(T(u)) != u {
		c.Require(false)
		return
	}
	*v, c.buf = T(u), c.buf[n:]
}

// Fixed codes v in eight little-endian bytes.
func (c *Coder) Fixed(v *int64) {
	if !c.decoding {
		c.buf = binary.LittleEndian.AppendUint64(c.buf, uint64(*v))
	} else if b, ok := c.take(8); ok {
		*v = int64(binary.LittleEndian.Uint64(b))
	}
}

// Blob codes a length and that many bytes. The decoded slice shares the input's memory.
func (c *Coder) Blob(v *[]byte) {
	n := len(*v)
	Int(c, &n)
	if c.decoding {
		*v, _ = c.take(n)
	} else {
		c.buf = append(c.buf, *v...)
	}
}

// String codes v like a Blob, but decodes to a copy.
func (c *Coder) String(v *string) {
	n := len(*v)
	Int(c, &n)
	if !c.decoding {
		c.buf = append(c.buf, *v...)
	} else if b, ok := c.take(n); ok {
		*v = string(b)
	}
}

// Len codes the length of a slice whose elements take at least a byte each.
// A decoder allocates the slice, and the layout goes on to code the elements.
func Len[T any](c *Coder, v *[]T) {
	n := len(*v)
	Int(c, &n)
	c.Require(n >= 0 && n <= len(c.buf))
	if c.decoding && !c.failed && n > 0 {
		*v = make([]T, n)
	}
}

// A Mask says which of a layout's optional fields are present.
type Mask uint8

// Has reports whether the i'th optional field is present.
func (m Mask) Has(i int) bool { return m&(1<<i) != 0 }

// Optional codes which of up to seven optional fields follow. A decoder uses
// only the number of arguments.
func (c *Coder) Optional(present ...bool) Mask {
	var m Mask
	for i, p := range present {
		if p {
			m |= 1 << i
		}
	}
	Int(c, &m)
	c.Require(m>>len(present) == 0)
	return m
}

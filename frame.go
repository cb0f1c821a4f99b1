package dueq

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"math/bits"
	"os"
)

// A frame is a checksummed run of records that stands or falls as a whole: a
// commit in the log, or a piece of a checkpoint.
//
// It begins with the length that tidwall/wal puts before an entry, padded to a
// fixed width. So the place of a record on disk is known as soon as it is
// appended, before the frame is complete.
type frame struct {
	salt     uint32 // random for each store, so that no message body can pass for a frame
	position int64  // of the frame itself, in the log or the checkpoint
	synced   int64  // the log was known to be durable up to here when the frame was written
	records  []byte
}

// Offsets in a frame.
const (
	frameChecksumAt = 5
	frameSaltAt     = frameChecksumAt + checksumSize
	framePositionAt = frameSaltAt + 4
	frameSyncedAt   = framePositionAt + 8
	frameHeaderSize = frameSyncedAt + 8
)

const checksumSize = 4

var (
	le         = binary.LittleEndian
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

func checksum(b []byte) uint32 { return crc32.Checksum(b, castagnoli) }

// beginFrame empties buf and leaves room for the header. Records follow by appending.
func beginFrame(buf []byte) []byte { return append(buf[:0], make([]byte, frameHeaderSize)...) }

// lengthWidth returns the bytes that the length takes in a frame of this size.
// It returns zero for the few sizes that no length and entry add up to.
func lengthWidth(size int) int {
	for width := 1; width <= frameChecksumAt; width++ {
		if (bits.Len(uint(size-width))+6)/7 == width {
			return width
		}
	}
	return 0
}

// endFrame gives a frame its final size.
func endFrame(buf []byte) []byte {
	if lengthWidth(len(buf)) == 0 {
		return append(buf, byte(recordPad))
	}
	return buf
}

// sealFrame fills in the header of a frame that has been ended.
func sealFrame(buf []byte, salt uint32, position, synced int64) {
	binary.PutUvarint(buf, uint64(len(buf)-lengthWidth(len(buf))))
	le.PutUint32(buf[frameSaltAt:], salt)
	le.PutUint64(buf[framePositionAt:], uint64(position))
	le.PutUint64(buf[frameSyncedAt:], uint64(synced))
	le.PutUint32(buf[frameChecksumAt:], checksum(buf[frameSaltAt:]))
}

// frameSize returns the size that the frame at the start of buf claims, or zero.
func frameSize(buf []byte) int64 {
	if len(buf) < frameHeaderSize {
		return 0
	}
	length, width := binary.Uvarint(buf[:frameChecksumAt])
	if width <= 0 || !allZero(buf[width:frameChecksumAt]) || length+uint64(width) < frameHeaderSize {
		return 0
	}
	return int64(length) + int64(width)
}

// parseFrame returns the frame at the start of buf, if it is whole and checks.
func parseFrame(buf []byte) (frame, bool) {
	size := frameSize(buf)
	if size == 0 || size > int64(len(buf)) || le.Uint32(buf[frameChecksumAt:]) != checksum(buf[frameSaltAt:size]) {
		return frame{}, false
	}
	return frame{
		salt:     le.Uint32(buf[frameSaltAt:]),
		position: int64(le.Uint64(buf[framePositionAt:])),
		synced:   int64(le.Uint64(buf[frameSyncedAt:])),
		records:  buf[frameHeaderSize:size],
	}, true
}

func (f *frame) size() int { return frameHeaderSize + len(f.records) }

// nextFrame searches buf, which begins at the given position, for a frame that
// checks and is where it says. It returns its offset, or len(buf).
func nextFrame(buf []byte, salt uint32, position int64) int {
	for i := 0; i+frameHeaderSize <= len(buf); i++ {
		if le.Uint32(buf[i+frameSaltAt:]) != salt || le.Uint64(buf[i+framePositionAt:]) != uint64(position)+uint64(i) {
			continue
		}
		if _, ok := parseFrame(buf[i:]); ok {
			return i
		}
	}
	return len(buf)
}

func allZero(b []byte) bool {
	for _, c := range b {
		if c != 0 {
			return false
		}
	}
	return true
}

// A frameScanner reads the frames of one file in turn.
type frameScanner struct {
	file   io.ReaderAt
	size   int64
	base   int64 // the position of the file's first byte
	salt   uint32
	offset int64 // of the next frame

	buf, unread []byte
}

const scanBufferSize = 256 << 10

// next returns the frame at offset and moves past it. It reports false at the
// end of the file, and at anything but a sound frame that belongs there. The
// frame's records are valid until the next call.
func (sc *frameScanner) next() (frame, bool, error) {
	if err := sc.fill(frameHeaderSize); err != nil {
		return frame{}, false, err
	}
	if err := sc.fill(frameSize(sc.unread)); err != nil {
		return frame{}, false, err
	}
	f, ok := parseFrame(sc.unread)
	if !ok || f.salt != sc.salt || f.position != sc.base+sc.offset {
		return frame{}, false, nil
	}
	sc.skip(f.size())
	return f, true, nil
}

// rest returns all that follows offset.
func (sc *frameScanner) rest() ([]byte, error) {
	err := sc.fill(sc.size - sc.offset)
	return sc.unread, err
}

func (sc *frameScanner) skip(n int) { sc.unread, sc.offset = sc.unread[n:], sc.offset+int64(n) }

// fill makes unread at least n bytes long, if the file has so many left.
func (sc *frameScanner) fill(n int64) error {
	left := sc.size - sc.offset
	if n <= int64(len(sc.unread)) || n > left {
		return nil
	}
	want := min(max(n, scanBufferSize), left)
	if int64(cap(sc.buf)) < want {
		sc.buf = make([]byte, want)
	}
	kept := copy(sc.buf[:want], sc.unread)
	sc.unread = sc.buf[:want]
	_, err := sc.file.ReadAt(sc.unread[kept:], sc.offset+int64(kept))
	return err
}

// scanFile calls use with a scanner over the file at path.
func scanFile(path string, base int64, salt uint32, use func(*frameScanner) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	return use(&frameScanner{file: f, size: info.Size(), base: base, salt: salt})
}

"""Parses the footer of an ArrayRecord file, which gives the byte range of each record's chunk.

The file is in the Riegeli format: chunks, interrupted by a header at the start of each 64 KiB
block. The last block contains the postscript chunk, which stores the offset of the footer chunk.
This module verifies no checksums: the array_record library does when it reads the same bytes.
"""

import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_BLOCK_BYTES = 2**16
_BLOCK_HEADER_BYTES = 24
_CHUNK_HEADER_BYTES = 40
_SIMPLE_CHUNK_TYPE = ord("r")
_CODECS = {ord("b"): "brotli", ord("z"): "zstd", ord("s"): "snappy"}
# Field numbers in the protos of the postscript and the footer.
_OFFSET_FIELD = 1
_RECORD_COUNT_FIELD = 3


class Footer(NamedTuple):
    """The chunk index of an ArrayRecord file."""

    chunk_offsets: np.ndarray  # the byte offset of each chunk, then that of the footer
    first_record_indices: np.ndarray  # the index of each chunk's first record
    byte_ranges: dict[int, bytes]  # the footer's and the postscript's bytes, by offset

    def locate_record(self, position: int) -> tuple[int, int]:
        """Returns the start and stop offsets of the chunk that contains record `position`."""
        chunk_index = self.first_record_indices.searchsorted(position, "right") - 1
        start, stop = self.chunk_offsets[chunk_index : chunk_index + 2].tolist()
        return start, stop


def read_footer(read_range: Callable[[int, int], bytes], file_size: int) -> Footer:
    """Reads and parses the footer of an ArrayRecord file.

    Args:
        read_range: Returns the file's bytes between a start offset and a stop offset.
        file_size: The file size.

    Raises:
        ValueError: If the file has no valid footer.
    """
    postscript_offset = file_size - _BLOCK_BYTES
    tail_offset = max(postscript_offset - 2 * _BLOCK_BYTES, 0)  # usually includes the footer
    try:
        tail = read_range(tail_offset, file_size)
        (postscript, *_), postscript_bytes = _parse_chunk(tail[-_BLOCK_BYTES:], postscript_offset)
        footer_offset = _parse_integer_fields(postscript)[_OFFSET_FIELD]
        if footer_offset < tail_offset:
            tail = read_range(footer_offset, tail_offset) + tail
        (_, *entries), footer_bytes = _parse_chunk(tail[footer_offset - file_size :], footer_offset)
        chunks = [_parse_integer_fields(entry) for entry in entries]
        return Footer(
            np.array([*(chunk[_OFFSET_FIELD] for chunk in chunks), footer_offset]),
            np.cumsum([0, *(chunk[_RECORD_COUNT_FIELD] for chunk in chunks[:-1])]),
            {footer_offset: footer_bytes, postscript_offset: postscript_bytes},
        )
    except (ValueError, LookupError, OverflowError, OSError) as error:
        raise ValueError("the file is truncated or corrupt: invalid ArrayRecord footer") from error


def _parse_chunk(content: bytes, offset: int) -> tuple[list[bytes], bytes]:
    """Returns the records of the first chunk in `content`, and that chunk's unpadded bytes.

    `offset` is the position of `content` in the file.
    """
    is_payload = (offset + np.arange(len(content))) % _BLOCK_BYTES >= _BLOCK_HEADER_BYTES
    payload = np.frombuffer(content, np.uint8)[is_payload].tobytes()
    if payload[24] != _SIMPLE_CHUNK_TYPE:
        raise ValueError(f"unsupported chunk type {payload[24]}")
    chunk_bytes = _CHUNK_HEADER_BYTES + int.from_bytes(payload[8:16], "little")
    record_count = int.from_bytes(payload[25:32], "little")
    stream = io.BytesIO(payload[_CHUNK_HEADER_BYTES:chunk_bytes])
    compression = stream.read(1)[0]
    sizes = _decompress_buffer(stream.read(_read_varint(stream)), compression)
    values = _decompress_buffer(stream.read(), compression)
    records = [values.read(_read_varint(sizes)) for _ in range(record_count)]
    return records, content[: np.flatnonzero(is_payload)[chunk_bytes - 1] + 1]


def _decompress_buffer(content: bytes, compression: int) -> io.BytesIO:
    stream = io.BytesIO(content)
    if not compression:
        return stream
    import pyarrow  # slow to import

    size = _read_varint(stream)
    return io.BytesIO(pyarrow.decompress(stream.read(), size, _CODECS[compression], asbytes=True))


def _parse_integer_fields(message: bytes) -> dict[int, int]:
    """Returns a serialized proto's values by field number. Every field must be a varint."""
    stream = io.BytesIO(message)
    fields = {}
    while stream.tell() < len(message):
        field_number = _read_varint(stream) >> 3
        fields[field_number] = _read_varint(stream)
    return fields


def _read_varint(stream: io.BytesIO) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
    return value | byte << shift

"""Decodes only the rows of a JPEG that a crop needs. The pixels are identical to Pillow's."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from swin_jax.inputs.jit import jit_compile

# JPEG marker codes.
_BASELINE_FRAME = 0xC0
_PROGRESSIVE_FRAME = 0xC2
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_EXIF_OR_XMP = 0xE1


class Jpeg(NamedTuple):
    """The bytes of a JPEG file and the fields parsed from its header."""

    content: bytes
    size: tuple[int, int]  # (width, height)
    frame_offset: int  # byte offset of the start-of-frame marker
    has_metadata: bool  # has an EXIF or XMP segment, which may specify an orientation

    def decode_rows(self, row_count: int, scale: int) -> np.ndarray | None:
        """Decodes at least the first `row_count` rows of the image downscaled by `scale`.

        Returns:
            A (rows, width, 4) uint8 RGBX array, or None if the caller must fall back to Pillow.
        """
        content = self.content
        width, height = self.size
        offset = self.frame_offset
        is_baseline = content[offset + 1] == _BASELINE_FRAME
        if is_baseline:
            # The decoder stops at the height in the header. Chroma upsampling needs two more rows.
            height_bytes = min((row_count + 2) * scale, height).to_bytes(2)
            content = b"".join(
                (content[: offset + 5], height_bytes, memoryview(content)[offset + 7 :])
            )
        scale_options = {"min_width": -(-width // scale), "min_height": 1} if scale > 1 else {}
        try:
            # The undecoded rows of a baseline file cause a warning. Progressive files stay strict,
            # because with multiple scans a warning can mask an error.
            return simplejpeg.decode_jpeg(content, "RGBX", strict=not is_baseline, **scale_options)
        except ValueError:
            return None


def parse_header(content: bytes) -> Jpeg | None:
    """Parses the JPEG header of `content`, much faster than Pillow does.

    Returns:
        None unless `content` is a baseline or progressive JPEG with one or three channels.
    """
    if not content.startswith(b"\xff\xd8"):
        return None
    marker_offsets: dict[int, int] = {}
    offset = 2
    while (
        _START_OF_SCAN not in marker_offsets
        and offset + 10 < len(content)
        and content[offset] == 0xFF
    ):
        marker_offsets.setdefault(content[offset + 1], offset)
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    frame_offset = marker_offsets.get(_BASELINE_FRAME) or marker_offsets.get(_PROGRESSIVE_FRAME)
    if not frame_offset or _START_OF_SCAN not in marker_offsets:
        return None
    # Warnings are ignored when decoding a baseline file, so its single scan must be complete.
    if (
        _BASELINE_FRAME in marker_offsets
        and _find_next_marker(np.frombuffer(content, np.uint8)[offset:]) != _END_OF_IMAGE
    ):
        return None
    height, width, channel_count = struct.unpack_from(">HHB", content, frame_offset + 5)
    if not (height and width and channel_count in (1, 3)):
        return None
    return Jpeg(content, (width, height), frame_offset, _EXIF_OR_XMP in marker_offsets)


@jit_compile("(Array(u1, 1, 'C', readonly=True),)")
def _find_next_marker(scan: np.ndarray) -> int:
    """Returns the code of the first marker in `scan` that is not a restart marker, or 0."""

    def is_marker(byte: int, code: int) -> bool:
        return (byte == 0xFF) & (code != 0) & (code != 0xFF) & (code & 0xF8 != 0xD0)

    for start in range(0, len(scan), 1024):
        block = scan[start : start + 1025]
        has_marker = False
        for index in range(len(block) - 1):  # no early exit, so that the loop is vectorized
            has_marker |= is_marker(block[index], block[index + 1])
        if has_marker:
            for index in range(len(block) - 1):
                if is_marker(block[index], block[index + 1]):
                    return block[index + 1]
    return 0

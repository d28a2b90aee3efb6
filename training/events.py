"""Writes TensorBoard event files, on a disk or in a bucket."""

import io
import textwrap
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from swin_jax import storage


class EventWriter:
    """A new event file in `directory`. It hides what earlier files hold after `start_step`.

    TensorBoard's higher-level writers import TensorFlow wherever that is installed.
    """

    def __init__(self, directory: Path, start_step: int) -> None:
        storage.make_directory(directory)
        path = directory / f"events.out.tfevents.{time.time():.3f}"
        self.file = storage.AppendOnlyFile(path, b"")
        self._write_event(Event(file_version="brain.Event:2"))
        self._write_event(
            Event(step=start_step + 1, session_log=SessionLog(status=SessionLog.START))
        )

    def write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._write_event(event)

    def write_text(self, step: int, tag: str, text: str) -> None:
        """Writes `text` as a Markdown code block, so that none of it is interpreted."""
        event = Event(step=step)
        value = event.summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name = "text"
        value.tensor.dtype = types_pb2.DT_STRING
        value.tensor.string_val.append(textwrap.indent(text, "    ").encode())
        self._write_event(event)

    def write_images(self, step: int, tag_prefix: str, images: Sequence[Image.Image]) -> None:
        event = Event(step=step)
        for index, image in enumerate(images):
            image.save(encoded := io.BytesIO(), "JPEG", quality=90)
            summary = event.summary.value.add(tag=f"{tag_prefix}/{index}").image
            summary.width, summary.height = image.size
            summary.encoded_image_string = encoded.getvalue()
        self._write_event(event)

    def _write_event(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(self.file).write(event.SerializeToString())

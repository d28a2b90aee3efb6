"""Runs main.py, and records this host's training examples in WORKDIR.examples.HOST."""

import hashlib
import sys

import jax

from swin_jax import main
from swin_jax.inputs.loader.sampler import ChunkLoader

(workdir,) = (flag.partition("=")[2] for flag in sys.argv if flag.startswith("--workdir="))
create_example = ChunkLoader._create_example


def create_and_record_example(loader, index, context):
    example = create_example(loader, index, context)
    arrays = (array for key, array in example.items() if key != "error_message")
    digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
    with open(f"{workdir}.examples.{jax.process_index()}", "a") as log_file:  # noqa: PTH123
        print(context.step, context.row, index, digest, file=log_file)
    return example


ChunkLoader._create_example = create_and_record_example
sys.exit(main.main())

"""Generates the TFDS dataset imagenet2012 from the two ILSVRC archives. Requires TensorFlow."""

import sys
from pathlib import Path

from swin_jax.inputs import prepare_tfds

ARCHIVE_NAMES = ("ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar")
COMMAND = "python -m swin_jax.inputs.prepare_imagenet"


def main() -> None:
    parser = prepare_tfds.create_parser(COMMAND, __doc__)
    parser.add_argument(
        "directory",
        type=Path,
        help=f"a local directory that contains {' and '.join(ARCHIVE_NAMES)}",
    )
    args = parser.parse_args()
    # The builder would skip the split of a missing archive, and still mark the dataset as prepared.
    if missing := [name for name in ARCHIVE_NAMES if not (args.directory / name).is_file()]:
        sys.exit(f"error: the local directory {args.directory} is missing {' and '.join(missing)}")
    prepare_tfds.prepare_or_exit("imagenet2012", args, args.directory)


if __name__ == "__main__":
    main()

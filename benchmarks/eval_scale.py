"""Times --mode=eval of a tiny model on 50,000 and on 500,000 small JPEGs.

python benchmarks/eval_scale.py
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from input_scale import write_class_directories
from PIL import Image

MAIN_SCRIPT = Path(__file__).parent.parent / "main.py"


def time_main(*flags: str) -> float:
    """Runs main.py with `flags` and returns its wall-clock time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, MAIN_SCRIPT, *flags], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, nargs="+", default=[1000, 50_000, 500_000])
    args = parser.parse_args()

    seconds_by_count = {}
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / "image.jpg")
        for image_count in args.images:
            write_class_directories(root / str(image_count), [root / "image.jpg"], image_count)
        workdir_flag = f"--workdir={root / 'run'}"
        model_flags = [
            "--config.model.width=8",
            "--config.model.depths=1,",
            "--config.model.heads=1,",
        ]
        source_flag = f"--config.data.source={root / str(args.images[0])}"
        time_main(
            "--config=quickstart", workdir_flag, source_flag, *model_flags, "--config.steps=1"
        )
        eval_flags = ["--mode=eval", workdir_flag, "--config.data.eval_split=train"]
        time_main(*eval_flags)  # fills the compilation cache
        for image_count in args.images:
            source_flag = f"--config.data.source={root / str(image_count)}"
            seconds_by_count[image_count] = time_main(*eval_flags, source_flag)
            print(f"{image_count:10,} images {seconds_by_count[image_count]:8.1f} s", flush=True)
    print(json.dumps({"seconds": seconds_by_count}))


if __name__ == "__main__":
    main()

"""Measures how one attention layer's cost scales with image size, windowed and global.

    python benchmarks/scaling.py --plot=docs/scaling.png

The layer is Swin-T's first, at batch size 1. Multiply-adds are counted in the traced program and
checked against equations 1 and 2 of the paper. Sizes that would not fit in memory are not timed.
"""

import argparse
import json
import sys
import timeit

import jax
import numpy as np
import psutil
from flax import nnx
from matplotlib.figure import Figure

from swin_jax import models
from swin_jax.models.attention import WindowAttention
from swin_jax.models.inspection import count_multiply_adds
from swin_jax.models.numerics import resolve_compute_dtype

IMAGE_SIZES = (224, 336, 448, 672, 896, 1344, 1792)
EMBED_DIM = 96
WINDOW_SIZE = 7
Row = dict[str, float | None]


def measure_attention(image_size: int, is_global: bool) -> Row:
    """Returns the layer's multiply-adds as "traced" and by the "paper", and its "seconds".

    "seconds" is None if the attention scores would not fit in memory.
    """
    resolution = image_size // 4
    dtype = resolve_compute_dtype("auto")
    overrides = {"global_attention": True, "position": "absolute"} if is_global else {}
    architecture = models.get_architecture("swin_t", image_size=image_size, **overrides)
    layer = WindowAttention(architecture, 0, shifted=True, dtype=dtype, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (1, resolution, resolution, EMBED_DIM), dtype)
    forward = jax.jit(WindowAttention.__call__)
    token_count = resolution**2
    keys_per_query = token_count if is_global else WINDOW_SIZE**2
    _, traced_count = count_multiply_adds(forward, layer, jax.ShapeDtypeStruct(x.shape[1:], dtype))
    paper_count = 4 * token_count * EMBED_DIM**2 + 2 * keys_per_query * token_count * EMBED_DIM

    memory_stats = jax.local_devices()[0].memory_stats() or {}
    score_bytes = 4 * layer.heads * token_count * keys_per_query
    seconds = None
    if 4 * score_bytes < memory_stats.get("bytes_limit", psutil.virtual_memory().available):
        seconds = min(timeit.repeat(lambda: forward(layer, x).block_until_ready(), number=1))
    return {"size": image_size, "traced": traced_count, "paper": paper_count, "seconds": seconds}


def fit_exponent(rows: list[Row], metric: str) -> float:
    """Returns the exponent of a power-law fit of `metric` against the pixel count."""
    points = np.log([(row["size"] ** 2, row[metric]) for row in rows if row[metric]])
    return round(np.polyfit(*points.T, deg=1)[0], 2)


def save_plot(rows_by_type: dict[str, list[Row]], path: str) -> None:
    """Writes log-log plots of multiply-adds and seconds against the image size to `path`."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    device_kind = jax.devices()[0].device_kind
    titles = {"traced": "Multiply-adds (line: the paper)", "seconds": f"Seconds on a {device_kind}"}
    for axes, (metric, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for attention_type, rows in rows_by_type.items():
            style = "o" if metric == "traced" else "o-"
            values = [row[metric] for row in rows]
            (line,) = axes.loglog(IMAGE_SIZES, values, style, label=attention_type)
            if metric == "traced":
                axes.loglog(IMAGE_SIZES, [row["paper"] for row in rows], color=line.get_color())
        axes.set_xticks(IMAGE_SIZES, map(str, IMAGE_SIZES))
        axes.set_xticks([], minor=True)
        axes.set(title=title, xlabel="Image side in pixels")
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", help="path of the plot to write")
    args = parser.parse_args()
    rows_by_type = {
        "windowed": [measure_attention(size, is_global=False) for size in IMAGE_SIZES],
        "global": [measure_attention(size, is_global=True) for size in IMAGE_SIZES],
    }
    print(f"{'':10}{'px':>6}{'multiply-adds':>20}{'by the paper':>20}{'ms':>10}")
    results = {}
    for attention_type, rows in rows_by_type.items():
        for row in rows:
            time_text = f"{row['seconds'] * 1000:.1f}" if row["seconds"] else "skipped"
            print(
                f"{attention_type:10}{row['size']:6}{row['traced']:20,}{row['paper']:20,}"
                f"{time_text:>10}"
            )
        equals_paper = all(row["traced"] == row["paper"] for row in rows)
        results[f"{attention_type}_equals_paper"] = equals_paper
        results[f"{attention_type}_count_exponent"] = fit_exponent(rows, "traced")
        results[f"{attention_type}_time_exponent"] = fit_exponent(rows, "seconds")
    if args.plot:
        save_plot(rows_by_type, args.plot)
    print(json.dumps(results))
    if not (results["windowed_equals_paper"] and results["global_equals_paper"]):
        sys.exit(1)


if __name__ == "__main__":
    main()

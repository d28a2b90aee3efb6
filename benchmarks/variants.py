"""Trains the quickstart once with each token mixer and ablation, and reports top-1 accuracy."""

import argparse
import contextlib
import json
import sys
import tempfile

from swin_jax import configs
from swin_jax.train import train_and_evaluate

VARIANTS = {
    "v1": {},
    "v2": {"mixer": "cosine", "post_norm": True},
    "mlp": {"mixer": "mlp"},
    "no_shift": {"shift": False},
    "absolute": {"position": "absolute"},
    "both": {"position": "both"},
    "no_position": {"position": "none"},
    "global": {"global_attention": True, "position": "absolute"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    args = parser.parse_args()

    top1_by_variant = {}
    for name in args.only:
        config = configs.load("quickstart")
        config.model.update(VARIANTS[name])
        with tempfile.TemporaryDirectory() as workdir, contextlib.redirect_stdout(sys.stderr):
            top1_by_variant[name] = round(train_and_evaluate(config, workdir)["eval/top1"], 3)
        print(f"{name:14}{top1_by_variant[name]:.3f}", flush=True)
    print(json.dumps(top1_by_variant))


if __name__ == "__main__":
    main()

"""A callback that logs to Weights & Biases. It needs `pip install wandb`.

python main.py --config=examples/wandb_callback.py
"""

import uuid
from collections.abc import Mapping
from pathlib import Path

import wandb
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.configs import quickstart
from swin_jax.training.callbacks import CALLBACKS, Callback


class WandbCallback(Callback):
    """Continues one W&B run across resumes. W&B's own variables, such as WANDB_PROJECT, apply."""

    def on_train_begin(self, config: ConfigDict, workdir: Path, step: int) -> None:
        id_file = workdir / "wandb_run_id"
        run_id = storage.read_optional_file(id_file).decode() or uuid.uuid4().hex
        storage.write_atomically(id_file, run_id.encode())
        self.run = wandb.init(id=run_id, name=workdir.name, config=config.to_dict(), resume="allow")
        # W&B's own step only increases, and a resume repeats the steps since its checkpoint.
        self.run.define_metric("*", step_metric="step")

    def on_log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log({"step": step, **metrics})

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        self.run.log({"step": step, **metrics})

    def on_checkpoint(self, step: int, directory: Path) -> None:
        self.run.summary["latest_checkpoint"] = str(directory)

    def on_train_end(self) -> None:
        self.run.finish()


CALLBACKS["wandb"] = WandbCallback


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.callbacks = ("wandb",)
    return config

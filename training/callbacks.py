"""Hooks into the training loop, for experiment trackers and the like."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ml_collections import ConfigDict

from swin_jax.errors import UserError


class Callback:
    """Override any of these methods. They run on the primary host, in the loop's thread.

    An exception stops the run. After a resume, the steps since the checkpoint are reported again.
    """

    def on_train_begin(self, config: ConfigDict, workdir: Path, step: int) -> None:
        """Called at every start, with the resolved config. `step` is 0 unless the run resumes."""

    def on_log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the train/* metrics of each log line."""

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the eval/* metrics of each evaluation."""

    def on_checkpoint(self, step: int, directory: Path) -> None:
        """Called once the checkpoint in `directory` is complete, and before it can be deleted."""

    def on_train_end(self) -> None:
        """Called when the loop ends, also on a signal or an error."""


# The callbacks that `config.callbacks` can name.
CALLBACKS: dict[str, Callable[[], Callback]] = {}


def create_callbacks(names: Iterable[str]) -> list[Callback]:
    names = [name for entry in names for name in entry.split(",")]  # as --config.callbacks=a,b
    for name in names:
        if name not in CALLBACKS:
            raise UserError(
                f"callbacks has the unknown name {name!r}: give the --config that registers it"
            )
    return [CALLBACKS[name]() for name in names]

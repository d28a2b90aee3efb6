"""Reads weights from a workdir."""

from pathlib import Path

from swin_jax import storage
from swin_jax.errors import UserError
from swin_jax.models.heads import HEADS
from swin_jax.pretrained import model_spec
from swin_jax.pretrained.weights import Weights
from swin_jax.training.metrics import BestMetric
from swin_jax.training.workdir import Workdir


def find_run(path: Path) -> tuple[Workdir, int | None] | None:
    """Returns the run at WORKDIR, or the run and step at WORKDIR/checkpoints/STEP."""
    if storage.path_exists(path / "run.json"):
        return Workdir(path), None
    if path.name.isdecimal() and path.is_dir():
        workdir = storage.resolve_path(path).parent.parent
        if (workdir / "run.json").exists():
            return Workdir(workdir), int(path.name)
    return None


def read_run_weights(
    workdir: Workdir,
    step: int | None = None,
    use_checkpoint: str | None = None,
    best_metric: BestMetric | None = None,
) -> Weights:
    """Reads `step`, or else the checkpoint that the other arguments or the run's config select.

    If the run's task is not registered, the result has no `head`, and can only be fine-tuned.
    """
    from swin_jax.training import checkpoints  # Orbax is slow to import

    config = workdir.read_config()
    steps = workdir.list_checkpoint_steps()
    if not steps:
        raise UserError(f"{workdir.path} has no checkpoint yet")
    uses_best = (use_checkpoint or config.use_checkpoint) == "best"
    best_step = workdir.find_best_step(steps, best_metric) if uses_best else None
    preferred_steps = sorted(steps, key=lambda step: (step == best_step, step), reverse=True)
    step, items = checkpoints.read_first_valid(
        workdir, [step] if step else preferred_steps, weights_only=True
    )
    ((item, params),) = items.items()
    notes = "EMA" if item == "ema" else "not EMA"
    if step == best_step:
        notes = f"the best, {notes}"
    section = config.get(config.task, {})
    settings = {key: value for key, value in section.items() if value is not None}
    head = HEADS[config.task].from_settings(settings) if config.task in HEADS else None
    return Weights(
        origin=f"{workdir.path} at step {step} ({notes})",
        architecture=model_spec.get_architecture(config, dense=bool(head and head.dense)),
        params=params,
        class_names=workdir.read_class_names(),
        preprocessing=model_spec.get_preprocessing(config, head),
        head=head,
        task=config.task,
        task_settings=settings,
        workdir=workdir,
        step=step,
    )

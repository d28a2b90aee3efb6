"""Checks that two starts of a run, or its hosts, have the same settings and data."""

import contextlib
import importlib.metadata
import inspect
import json
import platform
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
from ml_collections import ConfigDict

from swin_jax import storage
from swin_jax.configs.checks import flatten_config
from swin_jax.errors import UserError, format_name_list
from swin_jax.inputs.dataset import Dataset
from swin_jax.models.mixers import MIXERS
from swin_jax.models.numerics import resolve_compute_dtype
from swin_jax.training import hosts
from swin_jax.training.workdir import Workdir, describe_data

_DATA_PREFIX = "the data's "
_FILE_SIZES_KEY = f"{_DATA_PREFIX}file_sizes"
# Locations, which may differ between hosts and starts. The data's identity is compared instead.
_LOCAL_KEYS = ("data.workers", "data.source", "data.tfds_dir", f"{_DATA_PREFIX}name")
# These change only the rounding, as another number of devices does.
_LAYOUT_KEYS = ("fsdp", "accumulation", "remat", "deterministic")
RESUME_MUTABLE_KEYS = frozenset({
    *_LOCAL_KEYS, *_LAYOUT_KEYS, "kernels", "log_every", "eval_every", "checkpoint_every",
    "checkpoint_minutes", "keep_checkpoints", "use_checkpoint", "best_metric",
    "early_stopping_rounds", "callbacks", "profile_step", "max_skipped_steps", "data.eval_split",
    "data.max_unreadable",
})  # fmt: skip
_LIBRARIES = (
    "swin-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow",
    "simplejpeg",
)  # fmt: skip


def describe_environment(config: ConfigDict, kernels: str, accumulation: int) -> dict[str, Any]:
    """Returns what must stay the same, besides the config, for a resumed run to be exact."""
    return {
        "hosts": jax.process_count(),
        "devices": _describe_devices(),
        "precision": str(resolve_compute_dtype(config.dtype)),
        **{key: config[key] for key in _LAYOUT_KEYS},
        "accumulation": accumulation,
        "kernels": kernels,
        **_hash_custom_mixer(MIXERS[config.model.mixer]),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _LIBRARIES},
    }


def diff_environment(workdir: Workdir, environment: Mapping[str, Any]) -> list[str]:
    """Describes each value of `environment` that the previous start recorded differently."""
    previous = workdir.read_start_records()[-1]
    unrecorded_keys = environment.keys() - previous.keys()
    return _describe_differences(previous, environment, "{} was {} and is now {}", unrecorded_keys)


def get_previous_selection(workdir: Workdir) -> dict[str, Any]:
    """Returns the previous start's "kernels" and "accumulation", or {} if it had other devices.

    Every host must call this.
    """
    previous = hosts.is_primary_process() and workdir.read_start_records()[-1]
    record = hosts.broadcast_from_primary(previous)
    if record["devices"] != _describe_devices():
        return {}
    return {key: record[key] for key in ("kernels", "accumulation") if key in record}


def check_resume_compatibility(
    workdir: Workdir,
    previous_config: ConfigDict,
    config: ConfigDict,
    dataset: Dataset,
    mutable_keys: Collection[str],
    allow_changes: bool,
) -> list[str]:
    """Describes the changes of settings and data. Without `allow_changes`, any is an error.

    Both configs must be resolved. Other classes, or another order of them, are always an error.
    """
    old = flatten_config(previous_config) | flatten_config(
        workdir.read_data_metadata(), _DATA_PREFIX
    )
    new = flatten_config(config) | flatten_config(describe_data(dataset), _DATA_PREFIX)
    ignored_keys = {*mutable_keys, _FILE_SIZES_KEY}
    changes = _describe_differences(old, new, "{} was {!r} and is now {!r}", ignored_keys)
    file_keys = (f"{_DATA_PREFIX}identity", _FILE_SIZES_KEY)
    has_changed_files = any(old.get(key) != new[key] for key in file_keys)
    if has_changed_files and dataset.files and old.get(_FILE_SIZES_KEY):
        changes += dataset.files.describe_changes(storage.read_bytes(workdir.manifest_file))

    old_classes = workdir.read_class_names()
    if changed_classes := set(dataset.class_names) ^ set(old_classes):
        changes.append(f"the classes differ in {format_name_list(changed_classes)}")
        raise UserError(
            f"{workdir.path} holds a different run ({'; '.join(changes)}):"
            " use another --workdir, and this one as --config.init_from"
        )
    if dataset.class_names != old_classes:
        pairs = enumerate(zip(old_classes, dataset.class_names, strict=False))
        moves = [f"class {index} was {a!r} and is now {b!r}" for index, (a, b) in pairs if a != b]
        raise UserError(
            f"{workdir.path} has its classes in another order ({'; '.join(moves[:3])}): restore"
            " the order, or use another --workdir"
        )
    if changes and not allow_changes:
        raise UserError(
            f"{workdir.path} holds a different run ({'; '.join(changes)}):"
            " use another --workdir, or add --allow_changes if this is intended"
        )
    return changes


def check_host_consistency(
    settings: Mapping[str, Any], train_dataset: Dataset, eval_dataset: Dataset | None
) -> None:
    """Rejects hosts whose flat `settings` or data differ: they would hang or train on a mixture."""
    local_values = {
        **settings,
        **flatten_config(describe_data(train_dataset), _DATA_PREFIX),
        "the evaluation data": eval_dataset and eval_dataset.identity,
    }
    primary_values, *other_hosts = hosts.all_gather_json(local_values)
    for index, values in enumerate(other_hosts, 1):
        template = f"{{}} is {{!r}} on host 0 and {{!r}} on host {index}"
        ignored_keys = (*_LOCAL_KEYS, "init_from")
        if differences := _describe_differences(primary_values, values, template, ignored_keys):
            raise UserError(f"the hosts differ: {'; '.join(differences)}")


def _describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def _hash_custom_mixer(mixer: Any) -> dict[str, str]:
    """A workdir holds no code, so it records a checksum of the source of a user's mixer."""
    if mixer.__module__.startswith("swin_jax."):
        return {}
    with contextlib.suppress(OSError):  # code that was typed or passed to `exec` has no source
        source = "".join(map(inspect.getsource, filter(inspect.isfunction, vars(mixer).values())))
        return {"the mixer's source": f"{zlib.crc32(source.encode()):08x}"}
    return {}


def _describe_differences(
    old: Mapping[str, Any], new: Mapping[str, Any], template: str, ignored_keys: Collection[str]
) -> list[str]:
    return [
        template.format(key, old.get(key), value)
        for key, value in new.items()
        if key not in ignored_keys and json.dumps(old.get(key)) != json.dumps(value)
    ]

"""Tests that file changes never reassign a held-out image or cause evaluation on a trained one."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from helpers import (
    create_tiny_config,
    create_tiny_flags,
    read_deterministic_metrics,
    read_metric,
    write_image_directory,
    write_tfds,
)
from swin_jax import main, pretrained, split_history, tasks
from swin_jax.errors import UserError
from swin_jax.inputs import holdout, sources, splits
from swin_jax.inputs.holdout import History
from swin_jax.training.workdir import Workdir

OVERRIDES = {
    "data.holdout": 0.25,
    "model.depths": (2,),
    "model.heads": (2,),
    "batch_size": 8,
    "use_checkpoint": "best",
    "keep_checkpoints": 1,
}


def read_contents(dataset):
    """Returns the set of decoded images in `dataset`, as bytes. `dataset` may be None."""
    if dataset is None:
        return set()
    return {dataset.read(index)[0].decode_pixels().tobytes() for index in range(dataset.size)}


def open_splits(source, history=None, **overrides):
    config = create_tiny_config(source, **OVERRIDES | overrides)
    names, open_split = sources.open_source(tasks.create_source_request(config))
    return splits.open_training_splits(
        names,
        open_split,
        config.data,
        config.seed,
        load_history=lambda dataset, is_scored: history or History(),
    )


def apply_random_change(root, rng):
    files = sorted(root.glob("*/*"))
    file = files[rng.integers(len(files))]
    # The new path may be in a different class, or in a new class.
    directory = root / rng.choice([file.parent.name, "a", "b", "c"])
    directory.mkdir(exist_ok=True)
    new_file = directory / f"{rng.integers(10**9)}.png"
    change = rng.choice(["add", "delete", "rename", "copy", "replace"])
    if change in ("add", "replace"):
        Image.frombytes("RGB", (2, 2), rng.bytes(12)).save(new_file if change == "add" else file)
    elif change == "delete" and len(files) > 2:
        file.unlink()
    elif change == "rename":
        file.rename(new_file)
    else:
        shutil.copy(file, new_file)


@pytest.mark.parametrize("seed", range(8))
def test_holdout_assignment_is_stable_under_random_file_changes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    write_image_directory(
        tmp_path, ["a", "b"], int(rng.integers(3, 20)), seed=seed, size_range=(4, 9)
    )
    history = History()
    ever_trained = set()
    ever_held_out = set()
    for _ in range(40):
        train_dataset, held_out = open_splits(tmp_path, history, seed=seed)
        history = History.from_bytes(train_dataset.history.to_bytes())
        ever_trained |= read_contents(train_dataset)
        ever_held_out |= read_contents(held_out)
        assert train_dataset.size + train_dataset.held_out == len(list(tmp_path.glob("*/*")))
        assert not ever_trained & ever_held_out
        apply_random_change(tmp_path, rng)
    assert len(ever_held_out) > 1


def test_holdout_mask_without_history_depends_only_on_content_and_seed():
    rng = np.random.default_rng(0)
    keys = rng.integers(2**63, size=20_000).astype(np.uint64)
    labels = rng.integers(4, size=20_000)
    mask = holdout.compute_holdout_mask(keys, labels, 0.1, 0, History())
    assert mask.mean() == pytest.approx(0.1, abs=0.01)
    subset = rng.integers(len(keys), size=5000)  # simulates deletions, copies and reordering
    np.testing.assert_array_equal(
        holdout.compute_holdout_mask(keys[subset], labels[subset], 0.1, 0, History()), mask[subset]
    )
    overlap = mask & holdout.compute_holdout_mask(keys, labels, 0.1, 1, History())
    assert overlap.mean() == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.99])
def test_holdout_mask_puts_each_class_with_multiple_images_in_both_subsets(fraction):
    counts = np.array([1, *np.random.default_rng(0).integers(2, 6, 200)])
    labels = np.repeat(np.arange(len(counts)), counts)
    mask = holdout.compute_holdout_mask(
        np.arange(len(labels), dtype=np.uint64), labels, fraction, 0, History()
    )
    assert set(labels[~mask]) == set(range(len(counts)))
    assert set(labels[mask]) == set(range(1, len(counts)))


def test_tfds_slice_holds_out_same_images_as_full_split(tmp_path):
    source = write_tfds(tmp_path, "pets", ["dog", "cat"], {"train": 60}, shard_count=3)
    train_images, held_out_images = map(read_contents, open_splits(source))
    sliced_train, sliced_held_out = open_splits(source, **{"data.train_split": "train[7:50]"})
    assert read_contents(sliced_train) < train_images
    assert set() < read_contents(sliced_held_out) <= held_out_images


def test_validation_split_excludes_copies_of_training_images(tmp_path):
    write_image_directory(tmp_path / "train", ["a", "b"], 6)
    write_image_directory(tmp_path / "val", ["a", "b"], 4, seed=1)
    shutil.copy(tmp_path / "train/a/0000.jpg", tmp_path / "val/a/copy.jpg")
    train_dataset, eval_dataset = open_splits(tmp_path)
    assert eval_dataset.size == 4
    assert "without the 1 images" in eval_dataset.name
    assert open_splits(tmp_path, **{"data.eval_split": "val"})[1].size == 5
    (tmp_path / "train/b/0001.jpg").rename(tmp_path / "val/b/moved.jpg")
    assert open_splits(tmp_path, train_dataset.history)[1].size == 4


def test_validation_split_with_only_trained_images_is_rejected(tmp_path):
    write_image_directory(tmp_path / "train", ["a", "b"], 12)
    train_dataset, _ = open_splits(tmp_path, **{"data.holdout": 0.0})
    (tmp_path / "val" / "a").mkdir(parents=True)
    (tmp_path / "train/a/0000.jpg").rename(tmp_path / "val/a/0000.jpg")
    with pytest.raises(UserError, match=r"is a training image.*eval_split=val"):
        open_splits(tmp_path, History(train_dataset.history.trained))
    with pytest.raises(UserError, match="is a training image"):
        open_splits(tmp_path, train_dataset.history)


def test_training_set_too_large_to_hash_is_never_evaluated(tmp_path, monkeypatch, capsys):
    for module in (holdout, split_history):
        monkeypatch.setattr(module, "MAX_HASHED_IMAGES", 10)
    write_image_directory(tmp_path / "photos", ["a", "b"], 16)
    assert run_training(tmp_path, steps=1, **{"data.holdout": 0.0}) == 0
    assert not len(read_history(tmp_path / "run").trained)
    assert run_training(tmp_path, workdir="next", init_from=tmp_path / "run", steps=1) == 0
    assert "no image that can be held out" in capsys.readouterr().out
    (tmp_path / "photos/a/0000.jpg").unlink()
    assert main.main(["--mode=eval", f"--workdir={tmp_path / 'run'}"]) == 1
    assert "appears to be a modified copy" in capsys.readouterr().err


@pytest.fixture(scope="module")
def completed_run_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("holdout")
    write_image_directory(root / "photos", ["a", "b", "c"], 45)
    assert main.main(create_tiny_flags(root / "photos", root / "run", **OVERRIDES)) == 0
    return root


@pytest.fixture
def root(completed_run_root, tmp_path):
    return shutil.copytree(completed_run_root, tmp_path / "copy")


def run_training(root, *flags, workdir="run", **overrides):
    return main.main(
        [*create_tiny_flags(root / "photos", root / workdir, **OVERRIDES | overrides), *flags]
    )


def read_history(workdir):
    return History.from_bytes(Workdir(workdir).history_file.read_bytes())


def test_resume_and_new_run_with_different_seed_keep_assignments(root, capsys):
    before = read_history(root / "run")
    write_image_directory(root / "photos" / "a", ["new"], 3, seed=1)
    assert run_training(root) == 1
    assert "files added: 'a/new/0000.jpg'" in capsys.readouterr().err
    assert run_training(root, workdir="next", init_from=root / "run", seed=1, steps=1) == 0
    assert run_training(root, "--allow_changes", steps=7) == 0
    for workdir in ("run", "next"):
        after = read_history(root / workdir)
        assert set(before.trained) <= set(after.trained)
        assert set(before.held_out) <= set(after.latest_keys[after.latest_is_held_out])


def test_eval_on_modified_dataset_copy_uses_held_out_images(root):
    history = read_history(root / "run")
    files = sorted((root / "photos").glob("*/*"))
    files[np.flatnonzero(~history.latest_is_held_out)[0]].unlink()
    files[np.flatnonzero(~history.latest_is_held_out)[1]].rename(root / "photos/a/renamed.jpg")
    flags = [f"--workdir={root / 'run'}", f"--config.data.source={root / 'photos'}"]
    assert main.main(["--mode=eval", *flags]) == 0
    *losses_during_training, (step, loss) = read_metric(root / "run", "eval/loss")
    assert loss == pytest.approx(dict(losses_during_training)[step], rel=1e-6)
    assert read_metric(root / "run", "eval/count")[-1][1] == len(history.held_out)


def test_resume_reports_file_with_changed_size(tmp_path, capsys):
    write_image_directory(tmp_path / "photos", ["a", "b"], 162, size_range=(8, 12))
    assert run_training(tmp_path, steps=1) == 0
    with (tmp_path / "photos/a/0002.jpg").open("ab") as file:  # not among the 64 sampled sizes
        file.write(b"trailer")
    assert run_training(tmp_path, steps=1) == 1
    assert "files changed in size: 'a/0002.jpg'" in capsys.readouterr().err


def set_score(workdir, step, top1):
    file = workdir / "checkpoints" / str(step) / "score.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"eval/top1": top1}))


def test_best_checkpoint_selection_compares_scores_on_same_data(tmp_path, capsys):
    write_image_directory(tmp_path / "photos/train", ["a", "b"], 16)
    write_image_directory(tmp_path / "photos/val", ["a", "b"], 2, seed=1)
    assert run_training(tmp_path, keep_checkpoints=2) == 0
    set_score(tmp_path / "run", 3, 1.01)
    write_image_directory(tmp_path / "photos/val", ["a", "b"], 40, seed=2)
    assert run_training(tmp_path, keep_checkpoints=2) == 0
    assert "Step 3, on the current evaluation data" in capsys.readouterr().out
    scores = Workdir(tmp_path / "run").read_scores([3, 6]).values()
    assert [score["eval/count"] for score in scores] == [40, 40]
    best = max(scores, key=lambda score: (score["eval/top1"], -score["eval/loss"]))
    assert pretrained.read_weights(tmp_path / "run").step == best["step"]


def test_best_checkpoint_is_kept_after_metrics_log_is_deleted(tmp_path):
    write_image_directory(tmp_path / "photos", ["a", "b"], 24)
    assert run_training(tmp_path, keep_checkpoints=2) == 0
    set_score(tmp_path / "run", 3, 1.01)
    (tmp_path / "run" / "metrics.jsonl").unlink()
    assert pretrained.read_weights(tmp_path / "run").step == 3
    assert run_training(tmp_path, "--allow_changes", steps=9) == 0
    assert Workdir(tmp_path / "run").list_checkpoint_steps() == [3, 9]


@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/*"])
def test_workdir_with_missing_checkpoints_keeps_metrics_log(root, capsys, pattern):
    before = read_deterministic_metrics(root / "run")
    for directory in (root / "run").glob(pattern):
        directory.rename(root / directory.name)
    assert run_training(root, learning_rate=0.5) == 1
    assert "checkpoints are missing" in capsys.readouterr().err
    assert read_deterministic_metrics(root / "run") == before

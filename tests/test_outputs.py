"""Output files are written atomically, and existing files are replaced only with --overwrite."""

import dataclasses
import errno
import shutil
import string
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image, ImageDraw

from dense_helpers import create_dense_config, create_random_task, write_masks
from helpers import (
    REPOSITORY_ROOT,
    create_random_params,
    create_task,
    create_tiny_config,
    export_random_weights,
    generate_photos,
    open_training_splits,
    write_image_directory,
)
from swin_jax import main, pretrained, storage, train
from swin_jax.errors import UnreadableImageError, UserError
from swin_jax.tasks import fixed_size, fonts
from swin_jax.tasks.classification.visualization import save_confusion_matrix
from swin_jax.tasks.segmentation.visualization import save_label_map
from swin_jax.training import checkpoints
from swin_jax.training.mesh import create_mesh
from swin_jax.training.step import TrainState


def read_tree(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_predict_replaces_masks_only_with_overwrite(tmp_path, capsys):
    pretrained.export(create_random_task("segmentation")[1], "transformers", tmp_path / "weights")
    data_directory = write_masks(tmp_path / "data", "", 2, size=lambda index: (60, 45))
    labels = (data_directory / "annotations").rename(data_directory / "labels")
    (data_directory / "predictions.jsonl").touch()
    flags = [
        "--mode=predict",
        f"--config.init_from={tmp_path / 'weights'}",
        f"--output={data_directory}",
    ]
    original_files = read_tree(data_directory)
    assert main.main([*flags, str(data_directory / "images")]) == 1
    assert "already holds 'labels', 'predictions.jsonl'" in capsys.readouterr().err
    assert read_tree(data_directory) == original_files
    assert main.main([*flags, "--overwrite", str(data_directory / "images" / "0.jpg")]) == 0
    assert (labels / "0.png").read_bytes() != original_files[labels / "0.png"]
    assert (labels / "1.png").read_bytes() == original_files[labels / "1.png"]


def test_eval_replaces_only_workdir_report_without_overwrite(tmp_path, capsys, monkeypatch):
    workdir = shutil.copytree(REPOSITORY_ROOT / "tests/workdirs/format_2", tmp_path / "run")
    flags = ["--mode=eval", f"--workdir={workdir}"]
    assert [main.main(flags) for _ in range(2)] == [0, 0]

    def reject_write(*arguments):  # root ignores permissions
        raise OSError(errno.EROFS, "Read-only file system")

    original_files = read_tree(workdir)
    monkeypatch.setattr(storage.AppendOnlyFile, "write", reject_write)
    flags.append(f"--output={tmp_path / 'report'}")
    assert [main.main([*flags, *extra]) for extra in ([], [], ["--overwrite"])] == [0, 1, 0]
    assert "already holds 'confusion.png'" in capsys.readouterr().err
    assert '"eval/count": 360' in (tmp_path / "report" / "scores.json").read_text()
    assert read_tree(workdir) == original_files


def test_full_disk_preserves_previous_predictions(tmp_path, monkeypatch):
    write_image_directory(tmp_path / "photos", ["a"], 3)
    flags = ["--mode=predict", f"--config.init_from={export_random_weights(tmp_path / 'weights')}"]
    flags += [f"--output={tmp_path / 'out'}", "--overwrite", str(tmp_path / "photos")]
    assert main.main(flags) == 0
    original_files = read_tree(tmp_path / "out")

    def raise_disk_full(source, destination):
        destination.write(source.read(10))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shutil, "copyfileobj", raise_disk_full)
    assert main.main(flags) == 1
    assert read_tree(tmp_path / "out") == original_files


def test_interrupted_write_leaves_no_partial_mask(tmp_path, monkeypatch):
    def raise_interrupt(image, file, *arguments, **options):
        file.touch()
        assert not (tmp_path / "mask.png").exists()  # the state after a SIGKILL at this point
        raise KeyboardInterrupt

    monkeypatch.setattr(Image.Image, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_label_map(np.zeros((2, 2), int), 0, 2, tmp_path / "mask.png")
    assert list(tmp_path.iterdir()) == []


def test_resume_rejects_changed_class_order(tmp_path):
    workdir = shutil.copytree(
        REPOSITORY_ROOT / "tests/workdirs/format_1_segmentation", tmp_path / "run"
    )
    data_directory = shutil.copytree(
        REPOSITORY_ROOT / "tests/workdirs/data/segmentation", tmp_path / "data"
    )
    (data_directory / "classes.txt").write_text("bright\ndark\n")
    (workdir / "lock").touch()
    original_files = read_tree(workdir)
    with pytest.raises(UserError, match="class 0 was 'dark' and is now 'bright'"):
        train.train_and_evaluate(
            create_dense_config("segmentation", data_directory, batch_size=8),
            workdir,
            allow_changes=True,
        )
    assert read_tree(workdir) == original_files


def test_checkpoint_keeps_optimizer_states_with_same_field_name():
    params = {"kernel": np.ones(2, np.float32)}
    first_state, second_state = optax.chain(optax.trace(0.9), optax.trace(0.5)).init(params)
    optimizer = first_state, second_state._replace(trace={"kernel": np.full(2, 7, np.float32)})
    state = TrainState(
        np.int32(1),
        params,
        optimizer,
        None,
        {"applied": np.float32(0)},
        {},
        np.int32(0),
        np.int32(0),
    )
    restored = checkpoints.convert_to_state(checkpoints._convert_to_items(state), state)
    assert [trace_state.trace["kernel"][0] for trace_state in restored.optimizer] == [0, 7]


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_dense_output_is_independent_of_batching(task):
    task, weights = create_random_task(task)
    model = task.build_model(weights.params)
    images = [
        photo.resize(size)
        for photo, size in zip(generate_photos(2), [(90, 60), (60, 90)], strict=True)
    ]
    batched_output = model(task.preprocessing(images))
    single_output = model(task.preprocessing(images[:1]))
    if task.config.task == "segmentation":
        np.testing.assert_array_equal(
            batched_output[:1, : single_output.shape[1], : single_output.shape[2]], single_output
        )
    else:
        assert single_output.scores.max() > 0
        for actual, expected in zip(batched_output, single_output, strict=True):
            np.testing.assert_array_equal(actual[:1], expected)
        assert batched_output.boxes[0, :, 3].max() <= 64


def write_font(file, character):
    """Writes a font whose one glyph is a filled square."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    for point in ((0, 900), (900, 900), (900, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder = FontBuilder(1000)
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Square", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(file)
    return str(file)


@pytest.mark.filterwarnings("error:Glyph")
def test_class_names_use_system_font_or_fall_back_to_index(tmp_path, monkeypatch, capsys):
    font_file = write_font(tmp_path / "square.ttf", "猫")
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: [font_file])
    monkeypatch.setattr(fonts, "find_font_file", fonts.find_font_file.__wrapped__)
    fonts._warn_of_missing_font.cache_clear()
    for name in (string.ascii_letters, "café", "a 猫"):
        assert fonts.get_drawable_name(name, "class 0") == name
    assert not capsys.readouterr().err
    assert fonts.get_drawable_name("고양이", "class 1") == "class 1"
    assert "no installed font" in capsys.readouterr().err

    image = Image.new("L", (20, 20))
    fonts.draw_text(ImageDraw.Draw(image), (2, 15), "猫", fill=255)
    assert np.asarray(image)[6:14, 3:11].min() == 255
    labels = np.array([0, 1])
    assert save_confusion_matrix(labels, labels, ["猫", "고양이"], tmp_path, "title").exists()


def test_evaluator_merges_batches_without_quadratic_copying(photo_directory, monkeypatch):
    _, dataset = open_training_splits(create_tiny_config(photo_directory))

    def read_example(index):
        if index == 20:
            raise UnreadableImageError("20.jpg", "truncated")
        return dataset.read(index)

    def evaluate_in_batches(batch_size):
        task = create_task(create_tiny_config(batch_size=batch_size), dataset.class_names)
        evaluator = task.create_evaluator(
            dataclasses.replace(dataset, read=read_example), create_mesh()
        )
        return evaluator(create_random_params(task.abstract_params), 0)

    copied_row_counts = []

    def record_concatenation(arrays):
        copied_row_counts.append(sum(map(len, arrays)))
        return np.concatenate(arrays)

    expected = evaluate_in_batches(104)  # one batch, with three rows of padding
    numpy_stub = SimpleNamespace(**vars(np) | {"concatenate": record_concatenation})
    monkeypatch.setattr(fixed_size, "np", numpy_stub)
    actual = evaluate_in_batches(8)
    assert copied_row_counts == [104] * 5  # once for each of the four columns and the mask
    assert (actual.metrics["count"], actual.unreadable_count) == (100, 1)
    assert actual.get_scalars("eval") == pytest.approx(expected.get_scalars("eval"), rel=1e-6)
    np.testing.assert_equal(actual.report_data, expected.report_data)

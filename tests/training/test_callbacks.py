"""What a run reports: callbacks, loss terms, TensorBoard and the `logging` module."""

import io
import json
import logging

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dense_helpers import create_dense_config, write_coco, write_masks
from helpers import create_tiny_config, read_json_lines, read_metric
from swin_jax.errors import UserError
from swin_jax.train import train_and_evaluate
from swin_jax.training.callbacks import Callback
from swin_jax.training.workdir import Workdir, is_checkpoint_finalized


class RecordingCallback(Callback):
    def __init__(self):
        self.events = []
        self.records = []

    def on_train_begin(self, config, workdir, step):
        self.events.append(("begin", step))

    def on_log(self, step, metrics):
        self.records.append({"step": step, **metrics})

    def on_evaluation(self, step, metrics):
        self.records.append({"step": step, **metrics})

    def on_checkpoint(self, step, directory):
        assert is_checkpoint_finalized(directory)
        assert (directory / "params").is_dir()
        self.events.append(("checkpoint", step))

    def on_train_end(self):
        self.events.append(("end", None))


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Returns the workdir, its callback and the messages that reached a `logging` handler."""
    workdir = tmp_path_factory.mktemp("run")
    callback = RecordingCallback()
    handler = logging.StreamHandler(io.StringIO())
    logging.getLogger("swin_jax").addHandler(handler)
    try:
        train_and_evaluate(create_tiny_config("digits"), workdir, callbacks=[callback])
    finally:
        logging.getLogger("swin_jax").removeHandler(handler)
    return workdir, callback, handler.stream.getvalue()


def test_callback_receives_every_line_and_checkpoint(finished_run):
    workdir, callback, _ = finished_run
    assert callback.records == read_json_lines(workdir / "metrics.jsonl")
    assert callback.events == [("begin", 0), ("checkpoint", 3), ("checkpoint", 6), ("end", None)]


def test_status_goes_through_logging(finished_run):
    assert "Ready to train from step 0" in finished_run[2]
    assert "step 6/6  eval/top1" in finished_run[2]


def test_tensorboard_has_the_config_as_a_code_block(finished_run):
    workdir, *_ = finished_run
    (event,) = EventAccumulator(str(workdir)).Reload().Tensors("config")
    text = event.tensor_proto.string_val[0].decode()
    assert all(line.startswith("    ") for line in text.splitlines())
    assert json.loads(text) == json.loads((workdir / "config.json").read_text())


def test_tensorboard_has_sample_predictions_for_each_evaluation(finished_run):
    events = EventAccumulator(str(finished_run[0] / "samples")).Reload()
    assert events.Tags()["images"] == [f"predictions/{index}" for index in range(4)]
    assert [image.step for image in events.Images("predictions/0")] == [3, 6]
    image = events.Images("predictions/0")[0]
    assert Image.open(io.BytesIO(image.encoded_image_string)).size == (image.width, image.height)


def test_callback_error_stops_the_run_and_keeps_its_checkpoint(tmp_path):
    class FailingCallback(RecordingCallback):
        def on_log(self, step, metrics):
            if step == 4:
                raise ConnectionError("the tracker is down")

    callback = FailingCallback()
    with pytest.raises(ConnectionError):
        train_and_evaluate(create_tiny_config("digits"), tmp_path, callbacks=[callback])
    assert callback.events[-1] == ("end", None)
    assert Workdir(tmp_path).list_checkpoint_steps() == [3]


def test_unknown_callback_name_is_rejected(tmp_path):
    with pytest.raises(UserError, match="unknown name 'mlflow'"):
        train_and_evaluate(create_tiny_config(callbacks=("mlflow",)), tmp_path)


@pytest.mark.parametrize(
    ("task", "write_data", "terms"),
    [
        ("segmentation", write_masks, {"decode", "auxiliary"}),
        ("detection", write_coco, {"rpn_cls", "rpn_bbox", "cls_1", "bbox_1", "mask_1"}),
    ],
)
def test_dense_task_logs_loss_terms_that_sum_to_the_loss(task, write_data, terms, tmp_path):
    for split, count in (("train", 8), ("val", 2)):
        write_data(tmp_path / "data", split, count, size=lambda index: (64, 48))
    config = create_dense_config(task, tmp_path / "data", batch_size=8, steps=2, log_every=2)
    train_and_evaluate(config, tmp_path / "run")
    record = read_json_lines(tmp_path / "run" / "metrics.jsonl")[0]
    prefix = "train/loss/"
    values = {key.removeprefix(prefix): record[key] for key in record if key.startswith(prefix)}
    assert values.keys() == terms
    assert read_metric(tmp_path / "run", "train/loss") == [(2, pytest.approx(sum(values.values())))]
    samples = EventAccumulator(str(tmp_path / "run" / "samples")).Reload()
    assert samples.Tags()["images"] == ["predictions/0", "predictions/1"]

"""What the registries accept from a config file, and the keys that each task ignores."""

import subprocess
import sys

import numpy as np
import pytest

from dense_helpers import create_dense_config
from helpers import REPOSITORY_ROOT, create_random_weights, export_random_weights
from swin_jax import main, pretrained
from swin_jax.errors import UserError
from swin_jax.pretrained.formats import FORMATS
from swin_jax.train import train_and_evaluate

FORMAT_CONFIG = """
import numpy as np

from swin_jax.configs import base
from swin_jax.pretrained.formats import FORMATS
from swin_jax.pretrained.formats.base import Format


class NpzFormat(Format):
    def generate_loading_code(self, weights, directory):
        return "params = numpy.load(...)"

    def create_files(self, weights, loading_code):
        return {"params.npz": lambda path: np.savez(path, **weights.params)}


FORMATS["npz"] = NpzFormat()
get_config = base.get_config
"""


def test_config_file_adds_an_export_format(tmp_path, capsys, request):
    request.addfinalizer(lambda: FORMATS.pop("npz"))
    (tmp_path / "config.py").write_text(FORMAT_CONFIG)
    source = export_random_weights(tmp_path / "weights")
    flags = ["--mode=export", f"--config={tmp_path}/config.py", f"--config.init_from={source}"]
    assert main.main(flags) == 1
    assert "|mmdetection|npz" in capsys.readouterr().err
    assert main.main([*flags, "--format=npz", f"--output={tmp_path}/out"]) == 0
    expected = pretrained.read_weights(source).params
    np.testing.assert_equal(dict(np.load(tmp_path / "out" / "params.npz")), expected)


def test_unknown_export_format_lists_the_registry(tmp_path):
    with pytest.raises(UserError, match="choose one of timm, official, torchvision"):
        pretrained.export(create_random_weights(), "keras", tmp_path)


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ("quickstart", "segmentation.width=64"),
        ("finetune_segmentation", "detection.cascade=True"),
        ("finetune_segmentation", "augment.mixup_alpha=0.2"),
        ("finetune_detection", "data.eval_crop=0.9"),
        ("finetune_detection", "label_smoothing=0.1"),  # the default value
    ],
)
def test_flag_for_an_ignored_key_is_rejected(config, override, tmp_path, capsys):
    assert main.main([f"--config={config}", f"--workdir={tmp_path}", f"--config.{override}"]) == 1
    assert f"does not use {override.partition('=')[0]}" in capsys.readouterr().err


def test_ignored_key_is_rejected_in_python(tmp_path):
    config = create_dense_config("segmentation", **{"augment.randaugment_ops": 3})
    with pytest.raises(UserError, match=r"segmentation does not use augment\.randaugment_ops"):
        train_and_evaluate(config, tmp_path)


def test_ignored_key_is_rejected_for_the_task_of_the_weights(tmp_path, capsys):
    source = export_random_weights(tmp_path / "weights")
    flags = [f"--config.init_from={source}", "--config.segmentation.slide=True"]
    assert main.main(["--mode=predict", *flags, str(REPOSITORY_ROOT / "docs/windows.png")]) == 1
    assert "classification does not use segmentation.slide" in capsys.readouterr().err


def test_config_errors_and_worker_modules_import_no_jax():
    program = (
        "import sys\n"
        "from swin_jax import main\n"
        "for task in ('classification', 'segmentation', 'detection'):\n"
        "    __import__(f'swin_jax.tasks.{task}.transforms')\n"
        "assert main.main(['--config=mask_rcnn_swin_t', '--config.detection.width=0']) == 1\n"
        "assert 'jax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

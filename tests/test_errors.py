"""Invalid input produces a one-line error and a nonzero exit code, and creates no workdir."""

import subprocess
import sys

import pytest

from helpers import REPOSITORY_ROOT, create_tiny_flags, launch_process
from swin_jax import main


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=configs/swin_x.py", "no config 'configs/swin_x.py'"),
        ("--config=errors.py", "get_config"),
        ("--config.bach_size=8", "did you mean 'batch_size'?"),
        ("--config.source=digits", "did you mean 'data.source'?"),
        ("--config.data=digits", "no key 'data'"),
        ("--batch_size=8", "unknown flag --batch_size"),
        ("--jax_debug_nan", "unknown flag --jax_debug_nan"),
        ("--verbosity=loud", "--verbosity=loud"),
        ("--flagfile=absent.txt", "absent.txt"),
        ("--config.rate_drops[2]=0.5", "has no element 2"),
        ("--config.rate_drops[0]=half", "rate_drops[0] must be a number, not 'half'"),
        ("--config.data.mean[0]=0.5", "data.mean is None, which has no element 0"),
        ("stray", "unexpected argument 'stray'"),
        ("--mode=evaluate", "invalid choice"),
        ("--config.batch_size=many", "batch_size"),
        ("--config.batch_size=0", "batch_size must be from 1"),
        ("--config.batch_size=12", "is not divisible by 8 devices"),
        ("--config.accumulation=4", "by 8 devices x 4 microbatches: use a multiple of 32"),
        ("--num_processes=2", "--process_id together"),
        ("--workdir=s3://bucket/run", "neither a local path nor gs://"),
        ("--config.batch_size=64", "exceeds the 50 images"),
        ("--config.learning_rate=nan", "learning_rate must be above 0"),
        ("--config.dtype=float16", "dtype must be one of auto, bfloat16, float32"),
        ("--config.image_size=1", "less than one patch"),
        ("--config.model.name=vit", "unknown model 'vit'"),
        ("--config.model.mlp_ratio=0.01", "leaves the MLP no channels"),
        ("--config.model.width=9", "2 heads do not divide width 9"),
        ("--config.data.source=/no/such/directory", "'/no/such/directory' is not a directory"),
        ("--config.data.source=no/such directory", "neither a directory nor a tfds dataset"),
        ("--config.data.source=cifar10", "prepare_tfds cifar10 --tfds_dir="),
        ("--config.data.eval_split=dev", "no split 'dev'"),
        ("--config.init_from=./weights", "no weights at './weights'"),
        ("--config.init_from=not an id", "no weights at 'not an id'"),
        ("--config.init_from=runs/best.pth", "no weights at 'runs/best.pth'"),
        ("--config.init_from=docs", "docs contains no weights"),
        ("--config.frozen_stages=3", "the model has 2"),
        ("--config.layer_decay=0", "layer_decay must be above 0"),
        ("--config.data.std=1,0,1", "three numbers above 0"),
        ("--config.use_checkpoint=last", "use_checkpoint must be one of newest, best"),
        ("--mode=predict", "needs image files or directories"),
        ("--mode=export", "needs --output=DIR and --format=timm|"),
        ("--format=timm", "--format is for --mode=export"),
        ("--output=out", "training writes to --workdir"),
        ("--mode=eval", "has no checkpoint and init_from is not set"),
        ("--workdir=pyproject.toml", "is a file"),
        ("--workdir=pyproject.toml/run", "pyproject.toml/run"),
    ],
)
def test_invalid_flag_prints_one_line_error(
    photo_directory, tmp_path, capsys, monkeypatch, flag, message
):
    monkeypatch.chdir(REPOSITORY_ROOT)
    assert main.main([*create_tiny_flags(photo_directory, tmp_path / "run"), flag]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def run_failing_main(*arguments):
    """Runs main.py, asserts exit code 1 and one line on stderr, and returns that line."""
    process = launch_process(*arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    _, stderr = process.communicate(timeout=300)
    assert process.returncode == 1
    assert len(stderr.splitlines()) == 1, stderr
    return stderr


def test_missing_imagenet_error_includes_download_instructions(tmp_path):
    line = run_failing_main("--config=configs/swin_b.py", f"--workdir={tmp_path}")
    for hint in (
        "ILSVRC2012_img_train.tar",
        "image-net.org",
        "swin_jax.inputs.prepare_imagenet DIRECTORY",
    ):
        assert hint in line


def test_mixing_rejects_odd_batch_size(photo_directory, tmp_path):
    assert "batch_size 3 is odd" in run_failing_main(
        *create_tiny_flags(photo_directory, tmp_path, batch_size=3)
    )


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl"])
def test_training_does_not_overwrite_foreign_files(photo_directory, tmp_path, capsys, name):
    (tmp_path / name).write_text('{"step": 5}')
    assert main.main(create_tiny_flags(photo_directory, tmp_path)) == 1
    assert f"{name} does not belong to a swin-jax run" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == '{"step": 5}'


def test_out_of_memory_error_suggests_smaller_batch(tmp_path):
    settings = {
        "image_size": 512,
        "model.mlp_ratio": 1e5,
        "model.depths": (1,),
        "model.heads": (1,),
    }
    # The activations need terabytes.
    line = run_failing_main(*create_tiny_flags("synthetic", tmp_path, **settings))
    assert "out of memory: lower --config.batch_size" in line


def test_config_error_does_not_import_jax():
    program = "import sys, swin_jax.main; swin_jax.main.main(); print('jax' in sys.modules)"
    command = [sys.executable, "-c", program, "--config=swin_b", "--config.epochs=0"]
    assert subprocess.check_output(command, text=True).strip() == "False"

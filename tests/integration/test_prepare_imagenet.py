"""ImageNet preparation with the unmocked TFDS builder and TensorFlow, on small ILSVRC tar files."""

import io
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from cluster import SINGLE_STAGE_OVERRIDES, run_cluster
from PIL import Image
from uv import find_uv_bin

from helpers import (
    REPOSITORY_ROOT,
    create_tiny_config,
    create_tiny_flags,
    generate_photos,
    open_training_splits,
    read_metric,
)
from swin_jax.inputs import imagenet

# File name -> (mode, format). The builder special-cases these two names and converts the files.
TRAIN_FILES = {"n02105855_2933.JPEG": ("RGB", "PNG"), "n01739381_1309.JPEG": ("CMYK", "JPEG")}
TRAIN_FILES |= {f"n01440764_{number}.JPEG": ("RGB", "JPEG") for number in range(3)}
VALIDATION_LABELS = ["n01751748", "n09193705", "n02105855"]
BUCKET_TFDS_DIR = "gs://bucket/tfds"

PREPARE_TFRECORD_SCRIPT = """
import sys, tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True
config = tfds.download.DownloadConfig(manual_dir=sys.argv[1])
tfds.builder("imagenet2012", data_dir=sys.argv[2]).download_and_prepare(download_config=config)
"""


def create_tar(members):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as writer:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            writer.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def encode_image(photo, mode="RGB", image_format="JPEG"):
    buffer = io.BytesIO()
    photo.convert(mode).save(buffer, image_format)
    return buffer.getvalue()


def test_two_hosts_train_on_imagenet_prepared_into_bucket(gcs, tmp_path):
    photos = generate_photos(8, size_range=(100, 300))
    expected = [{}, {}]  # image size -> (synset, file content), for train and validation
    members_by_synset = {}
    for (name, encoding), photo in zip(TRAIN_FILES.items(), photos, strict=False):
        content = encode_image(photo, *encoding)
        members_by_synset.setdefault(name[:9], {})[name] = content
        expected[0][photo.size] = name[:9], content
    validation_members = {}
    for number, (label, photo) in enumerate(zip(VALIDATION_LABELS, photos, strict=True), 1):
        content = encode_image(photo)
        validation_members[f"ILSVRC2012_val_{number:08}.JPEG"] = content
        expected[1][photo.size] = label, content
    class_archives = {
        f"{name}.tar": create_tar(members) for name, members in members_by_synset.items()
    }
    (tmp_path / "ILSVRC2012_img_train.tar").write_bytes(create_tar(class_archives))

    prepare_arguments = [
        "-m",
        "swin_jax.inputs.prepare_imagenet",
        tmp_path,
        f"--tfds_dir={BUCKET_TFDS_DIR}",
    ]
    failed = subprocess.run([sys.executable, *prepare_arguments], capture_output=True, text=True)
    assert (failed.returncode, failed.stderr.split()[-1]) == (1, "ILSVRC2012_img_val.tar")
    (tmp_path / "ILSVRC2012_img_val.tar").write_bytes(create_tar(validation_members))

    uv = [find_uv_bin(), "--quiet"]
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.check_call([*uv, "venv", "--python", sys.executable, tmp_path / "venv"])
    requirements = ["-c", REPOSITORY_ROOT / "constraints.txt", REPOSITORY_ROOT, "tensorflow"]
    subprocess.check_call([*uv, "pip", "install", "--python", python, *requirements], cwd=tmp_path)

    def run_python(*arguments):
        return subprocess.run([python, *arguments], capture_output=True, text=True, cwd=tmp_path)

    # With a read-only bucket, the command fails before it generates any data.
    gcs.forbidden_url_substring = "/upload/"
    assert "error: cannot write gs://bucket/tfds/" in run_python(*prepare_arguments).stderr
    assert not list(tmp_path.glob("tfds-staging-*/imagenet2012"))
    # A partial upload must not leave a dataset_info.json.
    gcs.forbidden_upload_substring = "imagenet2012-validation"
    gcs.forbidden_url_substring = ""
    assert run_python(*prepare_arguments).returncode == 1
    assert not any(name.endswith("dataset_info.json") for name in gcs.objects)
    gcs.forbidden_upload_substring = None
    prepared = run_python(*prepare_arguments)
    assert "5 in train and 3 in validation" in prepared.stdout, prepared.stderr
    assert not list(tmp_path.glob("tfds-staging-*"))

    settings = SINGLE_STAGE_OVERRIDES | {
        "batch_size": 4,
        "data.tfds_dir": BUCKET_TFDS_DIR,
        "data.workers": 1,
    }
    output, _ = run_cluster(create_tiny_flags("imagenet2012", "gs://bucket/run", **settings), 2)
    assert "1,000 classes" in output
    workdir = gcs.download_directory("run", tmp_path / "run")
    assert read_metric(workdir, "eval/count") == [(3, 3), (6, 3)]

    gcs.download_directory("tfds", tmp_path / "new")
    assert run_python("-c", PREPARE_TFRECORD_SCRIPT, tmp_path, tmp_path / "old").returncode == 0
    for directory_name, pattern in ("new", "*.array_record-*"), ("old", "*.tfrecord-*"):
        assert any((tmp_path / directory_name).rglob(pattern))
        config = create_tiny_config(
            "imagenet2012", **{"data.tfds_dir": str(tmp_path / directory_name)}
        )
        for dataset, remaining in zip(
            open_training_splits(config), map(dict, expected), strict=True
        ):
            assert (dataset.size, dataset.class_names) == (
                len(remaining),
                imagenet.load_synsets_1k(),
            )
            for lazy_image, label in map(dataset.read, range(dataset.size)):
                name, content = remaining.pop(lazy_image.size)
                original = np.int32(Image.open(io.BytesIO(content)).convert("RGB"))
                assert dataset.class_names[label] == name
                assert np.abs(lazy_image.image() - original).mean() == pytest.approx(0, abs=5)
    assert "tensorflow" not in sys.modules

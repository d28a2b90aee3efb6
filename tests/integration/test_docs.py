"""Runs each documentation page's commands and Python blocks verbatim, on tiny models and data.

tests/released/ has those of version 0.3.1, which must keep running.
"""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from dense_helpers import write_coco, write_masks
from helpers import REPOSITORY_ROOT, export_random_weights, generate_photos, write_image_directory
from swin_jax import configs, main, models
from swin_jax.inputs import imagenet
from swin_jax.pretrained import files

TINY_ARCHITECTURE = {"width": 4, "depths": (1, 1, 1, 1), "heads": (1, 1, 1, 1), "window": 2}
TASK_OVERRIDES = {
    "classification": {"image_size": 64},
    "segmentation": {"image_size": 32, "segmentation.width": 4, "segmentation.auxiliary_width": 4},
    "detection": {"image_size": 96, "detection.width": 4}
    | {"detection.proposals": 8, "detection.samples": 8, "detection.max_detections": 4},
}


def extract_examples(page):
    """Yields, in order, each Python block as a string and each main.py command's argument list."""
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            yield text
        else:
            lines = re.findall(r"^python main\.py (.*)", text, re.MULTILINE)
            yield from (shlex.split(line, comments=True) for line in lines)


@pytest.fixture
def tiny_environment(tmp_path, monkeypatch, fast_compile):
    def load_tiny_config(name, load_config=configs.load):
        config = load_config(name)
        config.update_from_flattened_dict(
            TASK_OVERRIDES[config.task] | {"batch_size": 8, "steps": 1}
        )
        if config.data.source == "imagenet2012":
            config.data.source = "synthetic"
        return config

    monkeypatch.chdir(tmp_path)
    Path("configs").symlink_to(REPOSITORY_ROOT / "configs")
    monkeypatch.setattr(configs, "load", load_tiny_config)
    for name in ("swin_t", "swin_b"):
        monkeypatch.setitem(
            models.VARIANTS, name, dataclasses.replace(models.VARIANTS[name], **TINY_ARCHITECTURE)
        )
    options = TINY_ARCHITECTURE | {
        "image_size": 64,
        "patch": 4,
        "class_names": imagenet.load_synsets_1k(),
    }
    published = str(export_random_weights(tmp_path / "published", **options))
    monkeypatch.setattr(
        files,
        "find_model_files",
        lambda name, find_files=files.find_model_files: find_files(
            published if name == "swin_t" else name
        ),
    )
    for name, photo in zip(("cat.jpg", "street.jpg"), generate_photos(2), strict=True):
        photo.resize((64, 48)).save(name)


def write_page_data(page_name, directory_name):
    def get_image_size(index):
        return 64, 48

    if page_name == "segmentation":
        write_masks(Path(directory_name), "train", 10, size=get_image_size)
        for split in ("training", "validation"):
            ade_directory = write_masks(Path("ADEChallengeData2016"), split, 8, size=get_image_size)
        (ade_directory / "classes.txt").unlink()
    elif page_name == "detection":
        write_coco(Path(directory_name), "train", 10, size=get_image_size)
        write_coco(Path("coco"), "train2017", 12, size=get_image_size)
    else:
        for name in (directory_name, "photos", "new_photos"):
            write_image_directory(Path(name), ["ant", "bee"], 12)


CURRENT_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(REPOSITORY_ROOT.glob("tests/released/*.md"))


@pytest.mark.parametrize(
    "page",
    [page for page in CURRENT_PAGES + RELEASED_PAGES if [*extract_examples(page)]],
    ids=lambda page: f"released-{page.stem}" if page in RELEASED_PAGES else page.stem,
)
def test_page_examples_run_successfully(page, tiny_environment):
    write_page_data(page.stem, "FOLDER" if page in RELEASED_PAGES else "DIRECTORY")
    namespace = {"DATA": "photos", "WORKDIR": "runs/notebook", "SETTINGS": {"epochs": 3}}
    for example in extract_examples(page):
        if isinstance(example, str):
            exec(example, namespace)
        else:
            assert main.main(example) == 0, example


@pytest.mark.parametrize("page", CURRENT_PAGES, ids=lambda page: page.stem)
def test_relative_links_point_to_existing_files_and_headings(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = target.partition("#")
        file = page.parent / path if path else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], target

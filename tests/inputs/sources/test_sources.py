"""Tests for layout detection and for reading class directories and built-in sources."""

import shutil
import unicodedata

import pytest

from helpers import create_tiny_config, generate_photos, write_image_directory
from swin_jax import tasks
from swin_jax.errors import UserError
from swin_jax.inputs import sources, splits
from swin_jax.inputs.sources import image_folder

# Sea snake, alp, Shetland sheepdog.
FIRST_VALIDATION_LABELS = ["n01751748", "n09193705", "n02105855"]


def open_eval_split(config):
    names, open_split = sources.open_source(tasks.create_source_request(config))
    return open_split(splits.select_eval_name(config.data, names))


def read_class_names(dataset):
    return [dataset.class_names[dataset.read(index)[1]] for index in range(dataset.size)]


@pytest.mark.parametrize("name", ["val", "validation", "valid", "test", "Val"])
def test_class_missing_from_validation_keeps_label_indices(tmp_path, name):
    write_image_directory(tmp_path / "train", ["a", "b", "c"], 6)
    write_image_directory(tmp_path / name, ["a", "c"], 2, seed=1)
    train_dataset, eval_dataset = sources.training_splits(create_tiny_config(tmp_path))
    eval_dataset = eval_dataset.with_classes(train_dataset.class_names)
    assert [eval_dataset.read(index)[1] for index in range(eval_dataset.size)] == [0, 2]


def test_validation_only_class_is_rejected(tmp_path):
    write_image_directory(tmp_path / "train", ["a", "b"], 2)
    write_image_directory(tmp_path / "val", ["a", "zebra"], 2, seed=1)
    train_dataset, eval_dataset = sources.training_splits(create_tiny_config(tmp_path))
    with pytest.raises(UserError, match="'zebra'"):
        eval_dataset.with_classes(train_dataset.class_names)


@pytest.mark.parametrize("class_names", [["a", "b"], ["bus", "car", "train"], ["exam", "test"]])
def test_root_without_splits_uses_all_images(tmp_path, class_names):
    write_image_directory(tmp_path, class_names, 6)
    train_dataset, eval_dataset = sources.training_splits(create_tiny_config(tmp_path))
    assert (train_dataset.size, train_dataset.class_names, eval_dataset) == (
        6,
        tuple(class_names),
        None,
    )
    assert open_eval_split(create_tiny_config(tmp_path)).size == 6


@pytest.mark.parametrize(
    "names",
    [
        ("Training", "Testing"),
        ("training", "validation"),
        ("train", "dev", "test"),
        ("train_set", "val_set", "test_set"),
    ],
    ids=str,
)
def test_split_name_aliases_are_recognized(tmp_path, names):
    for index, name in enumerate(names):
        write_image_directory(tmp_path / name, ["a", "b"], 6 - index, seed=index)
    config = create_tiny_config(tmp_path)
    assert [dataset.size for dataset in sources.training_splits(config)] == [6, 5]
    config.data.eval_split = ""
    assert sources.training_splits(config)[1] is None


def test_ambiguous_layout_error_lists_both_interpretations(tmp_path):
    write_image_directory(tmp_path / "north", ["a", "b"], 4)
    write_image_directory(tmp_path / "south", ["a", "b"], 2, seed=1)
    config = create_tiny_config(tmp_path)
    with pytest.raises(UserError, match=r"If 'north', 'south' are splits.* If they are classes"):
        sources.training_splits(config)
    config.data.update(train_split="north", eval_split="south")
    assert [dataset.size for dataset in sources.training_splits(config)] == [4, 2]
    config.data.update(train_split=".", eval_split=None)
    assert sources.training_splits(config)[0].class_names == ("north", "south")


@pytest.mark.parametrize("other_directories", [["bus", "car"], ["bus/city", "car/sedan"]])
def test_class_named_train_with_subdirectories_requires_train_split(tmp_path, other_directories):
    write_image_directory(tmp_path, [*other_directories, "train/diesel", "train/steam"], 8)
    with pytest.raises(UserError, match=r"'diesel', 'steam'.* 'bus', 'car', 'train'"):
        sources.training_splits(create_tiny_config(tmp_path))
    dataset, _ = sources.training_splits(create_tiny_config(tmp_path, **{"data.train_split": "."}))
    assert dataset.class_names == ("bus", "car", "train")


@pytest.mark.parametrize("directories", [["cat", "dog/beach", "dog/park"], ["cat/x", "dog/x"]])
def test_class_directory_may_contain_only_subdirectories(tmp_path, directories):
    write_image_directory(tmp_path, directories, 6)
    assert sources.training_splits(create_tiny_config(tmp_path))[0].class_names == ("cat", "dog")


def test_csv_labeled_directories_are_rejected(tmp_path):
    write_image_directory(tmp_path, ["train_images", "test_images"], 6)
    (tmp_path / "train.csv").write_text("image,label")
    with pytest.raises(UserError, match=r"has no class.*'train\.csv'"):
        sources.training_splits(create_tiny_config(tmp_path))
    (tmp_path / "test_images").rename(tmp_path / "thumbnails")
    with pytest.raises(UserError, match="labels are not read from a CSV file"):
        sources.training_splits(create_tiny_config(tmp_path))


@pytest.mark.parametrize(("name", "count"), [("b/{}.dcm", 2), ("c/{}.CR2", 1), ("c/{}", 3)])
def test_unsupported_formats_are_rejected_above_threshold(tmp_path, name, count):
    write_image_directory(tmp_path, ["a", "b"], 20)
    (tmp_path / "models").mkdir()
    for other_file in ("a/0000.CR2", "a/0002.CR2", "a/clip.mp4", "a/other.mp4", "models/old.pth"):
        (tmp_path / other_file).touch()
    assert sources.training_splits(create_tiny_config(tmp_path))[0].size == 20
    for index in range(count):
        file = tmp_path / name.format(index)
        file.parent.mkdir(exist_ok=True)
        file.touch()
    with pytest.raises(UserError, match=f"{count} of the files in .*/{name[0]} have no supported"):
        sources.training_splits(create_tiny_config(tmp_path))


def test_listing_handles_unicode_nesting_and_non_image_files(tmp_path, capsys):
    train_directory = tmp_path / "train"
    write_image_directory(train_directory, [unicodedata.normalize("NFD", "café noir"), "tea"], 4)
    write_image_directory(train_directory / "tea", ["nested"], 1)
    write_image_directory(train_directory, ["__MACOSX", ".ipynb_checkpoints"], 2)
    (train_directory / "tea" / "0001.jpg").rename(train_directory / "tea" / "UPPERCASE.JPEG")
    (train_directory / "linked").symlink_to(train_directory / "tea" / "nested")
    for file_name in (".DS_Store", "README.txt", "tea/._0003.jpg", "tea/Thumbs.db"):
        (train_directory / file_name).write_text("not an image")
    dataset, _ = sources.training_splits(create_tiny_config(tmp_path))
    assert read_class_names(dataset) == ["café noir"] * 2 + ["linked"] + ["tea"] * 3
    assert "Thumbs.db" in capsys.readouterr().out


def test_directory_named_like_builtin_source_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image_directory(tmp_path / "digits", ["0", "1"], 2)
    with pytest.raises(UserError, match="both a built-in source and a directory"):
        sources.training_splits(create_tiny_config("digits"))
    assert sources.training_splits(create_tiny_config("./digits"))[0].size == 2


def test_listing_follows_symlinks_without_cycles(tmp_path):
    write_image_directory(tmp_path / "train", ["a", "b"], 4)
    write_image_directory(tmp_path / "external", ["more"], 1)
    for name, target in {"self": ".", "up": "..", "out": "../../external"}.items():
        (tmp_path / "train" / "a" / name).symlink_to(target)
    (tmp_path / "external" / "back").symlink_to("../train/a")
    (tmp_path / "train" / "b" / "link.jpg").symlink_to("0001.jpg")
    (tmp_path / "train" / "b" / "directory.jpg").mkdir()
    dataset, _ = sources.training_splits(create_tiny_config(tmp_path / "train"))
    assert read_class_names(dataset) == ["a"] * 3 + ["b"] * 3


def test_dataset_name_is_resolved_path(tmp_path, monkeypatch):
    write_image_directory(tmp_path / "photos", ["a", "b"], 2)
    monkeypatch.chdir(tmp_path / "photos" / "a")
    dataset = open_eval_split(create_tiny_config("../../photos/"))
    assert dataset.name == str(tmp_path / "photos")


def test_unlabeled_test_directory_is_skipped(tmp_path, capsys):
    write_image_directory(tmp_path / "train", ["a", "b"], 4)
    write_image_directory(tmp_path, ["test"], 2)
    assert sources.training_splits(create_tiny_config(tmp_path))[1] is None
    assert "has no class directories" in capsys.readouterr().out


@pytest.fixture
def kaggle_root(tmp_path):
    """Returns a root in Kaggle's ImageNet layout, with the first three validation file names."""
    data_directory = tmp_path / "ILSVRC" / "Data" / "CLS-LOC"
    write_image_directory(
        data_directory / "train", ["n01440764", *FIRST_VALIDATION_LABELS], 4, seed=1
    )
    write_image_directory(data_directory, ["val", "test"], 6)
    for number, file in enumerate(sorted((data_directory / "val").iterdir()), 1):
        file.rename(file.with_name(f"ILSVRC2012_val_{number:08}.JPEG"))
    (tmp_path / "ILSVRC" / "Annotations" / "CLS-LOC").mkdir(parents=True)
    return tmp_path


def read_validation_labels(source):
    """Returns the class name of each validation image, ordered by file number."""
    _, eval_dataset = sources.training_splits(create_tiny_config(source))
    labels = read_class_names(eval_dataset)
    labels_by_size = {eval_dataset.read(index)[0].size: label for index, label in enumerate(labels)}
    return [labels_by_size[photo.size] for photo in list(generate_photos(6))[::2]]


@pytest.mark.parametrize("subdirectory", ["", "ILSVRC", "ILSVRC/Data", "ILSVRC/Data/CLS-LOC"])
def test_kaggle_flat_validation_directory_is_labeled(kaggle_root, subdirectory):
    assert read_validation_labels(kaggle_root / subdirectory) == FIRST_VALIDATION_LABELS
    synsets_by_number = {3: "n01440764", 1: "n09193705", 2: "n01440764"}
    rows = [
        f"ILSVRC2012_val_{number:08},{synset} 85 1 499 272 {synset} 1 2 3 4 "
        for number, synset in synsets_by_number.items()
    ]
    solution_file = kaggle_root / "LOC_val_solution.csv"
    solution_file.write_text("\n".join(["ImageId,PredictionString", *rows]))
    assert read_validation_labels(kaggle_root / subdirectory) == [
        "n09193705",
        "n01440764",
        "n01440764",
    ]
    solution_file.write_text("\n".join(rows[1:]))
    with pytest.raises(UserError, match=r"solution.csv.* no label for ILSVRC2012_val_00000003"):
        read_validation_labels(kaggle_root / subdirectory)


def test_digits_splits_are_disjoint():
    train_images, eval_images = (
        {dataset.read(index)[0].decode_pixels().tobytes() for index in range(dataset.size)}
        for dataset in sources.training_splits(create_tiny_config("digits"))
    )
    assert (len(train_images), len(eval_images)) == (1437, 360)
    assert not train_images & eval_images


def test_empty_and_unlabeled_directories_are_rejected(tmp_path):
    with pytest.raises(UserError, match="contains no images"):
        sources.training_splits(create_tiny_config(tmp_path))
    write_image_directory(tmp_path / "train", ["a", "b"], 2)
    shutil.copytree(tmp_path / "train" / "a", tmp_path / "val")
    with pytest.raises(UserError, match=r"0000\.jpg has no class"):
        sources.training_splits(create_tiny_config(tmp_path))


def test_annotations_directory_without_images_is_ignored(tmp_path):
    write_image_directory(tmp_path, ["cat", "dog"], 2)
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations" / "1.xml").touch()
    assert image_folder.open_split(tmp_path).class_names == ("cat", "dog")

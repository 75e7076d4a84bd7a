import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rsic_jax.cli.main import main
from rsic_jax.data import check
from rsic_jax.data.synthetic import write_synthetic_dataset


@pytest.fixture
def dataset_directory(tmp_path):
    write_synthetic_dataset(tmp_path, count=10, size=16)
    return tmp_path


def run_check(capsys, *args):
    status = main(["check", *map(str, args)])
    return status, capsys.readouterr().out


def edit_annotations(dataset_directory, modify_document):
    document = json.loads((dataset_directory / "dataset.json").read_text())
    modify_document(document)
    (dataset_directory / "dataset.json").write_text(json.dumps(document))


def copy_train_image_to_test(dataset_directory):
    with Image.open(dataset_directory / "images" / "0000.png") as image:
        image.save(dataset_directory / "images" / "copy.tif")
    entry = {"filename": "copy.tif", "split": "test", "sentences": ["A copy."]}
    edit_annotations(dataset_directory, lambda document: document["images"].append(entry))


def test_valid_dataset_is_summarized(dataset_directory, capsys):
    status, output = run_check(capsys, dataset_directory)
    assert status == 0
    assert ["train", "8", "40"] in [line.split()[:3] for line in output.splitlines()]
    assert "16x16 (10)" in output
    assert "No problems found." in output


def test_all_problems_are_listed(dataset_directory, capsys):
    copy_train_image_to_test(dataset_directory)
    (dataset_directory / "images" / "0001.png").unlink()
    os.truncate(dataset_directory / "images" / "0002.png", 100)

    def add_invalid_entries(document):
        images = document["images"]
        images[3]["sentences"] = [" . ", "boat " * 250, "boat " * 251, "x" * 10_000]
        images[4]["sentences"] = []
        images.append({**images[5], "split": "val"})

    edit_annotations(dataset_directory, add_invalid_entries)
    status, output = run_check(capsys, dataset_directory)
    assert status == 1
    for problem in (
        "Problems (8)",
        "0000.png (train), copy.tif (test)",
        "0001.png is missing",
        "0002.png is corrupt",
        "0003.png: caption 1 is empty",
        "0003.png: caption 3 has 251 words",
        "0003.png: caption 4 has 10,000 characters",
        "0004.png has no caption",
        "0005.png is listed in train and val",
    ):
        assert problem in output


def test_duplicates_in_published_splits_are_only_reported(dataset_directory, capsys):
    copy_train_image_to_test(dataset_directory)
    edit_annotations(dataset_directory, lambda document: document.update(dataset="RSICD"))
    status, output = run_check(capsys, dataset_directory)
    assert status == 0
    assert "0000.png (train), copy.tif (test)" in output


@pytest.mark.parametrize(
    ("name", "other_name", "other_count"), [("UCM", "Sydney", 6), ("Sydney", "UCM", 12)]
)
def test_images_of_another_dataset_are_detected(
    dataset_directory, capsys, monkeypatch, name, other_name, other_count
):
    monkeypatch.setattr(check, "IMAGE_COUNT_BY_DATASET", {name: 10, other_name: other_count})
    write_synthetic_dataset(dataset_directory / "other", count=other_count, size=16)
    edit_annotations(dataset_directory, lambda document: document.update(dataset=name))
    (dataset_directory / "dataset.json").replace(dataset_directory / "other" / "dataset.json")
    status, output = run_check(capsys, dataset_directory / "other")
    assert status == 1
    assert f"contains {other_count}, as {other_name}-Captions does" in output


def test_image_flags_are_applied(tmp_path, capsys):
    Image.fromarray(np.zeros((4, 4, 3), np.uint8)).save(tmp_path / "a.png")
    (tmp_path / "captions.csv").write_text("file_name,caption\na.png,A field.")
    status, output = run_check(capsys, tmp_path, "--bands=3,2,1", "--range=0,100")
    assert (status, "There is no val split" in output) == (0, True)
    status, output = run_check(capsys, tmp_path, "--bands=4,3,2")
    assert (status, "has no band 4" in output) == (1, True)


def test_checking_tiles_imports_neither_jax_nor_gdal(dataset_directory):
    code = (
        "import sys; from rsic_jax.cli.main import main; main(sys.argv[1:]); "
        "sys.exit('jax' in sys.modules or 'rasterio' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, "check", dataset_directory]).returncode == 0


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["ucm", "sydney"])
def test_published_data_sets_pass(name, capsys):
    assert run_check(capsys, Path(os.environ["RSIC_DATA"]) / name)[0] == 0

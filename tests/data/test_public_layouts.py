import json

import pyarrow
import pyarrow.parquet
import pytest

from rsic_jax.data.annotations import read_annotations
from rsic_jax.data.exclusions import exclude_defects
from tests.data.test_annotations import write_file


def create_conversation(prompt, answer):
    turns = [{"from": "human", "value": f"<image>\n{prompt}"}, {"from": "gpt", "value": answer}]
    return {"image": "1.png", "conversations": turns}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "filepath\ttitle\n1.png\t<start> A dam <end>"),
        ("a.csv", "file,captions\n1.png,['A dam']"),
        ("captions.txt", "image,caption\n1.png,A dam"),
        ("Flickr8k.token.txt", "1.png#0\tA dam"),
        ("a.json", [{"image_id": "1.png", "ground_truth": "A dam"}]),
        ("a.json", {"annotations": [{"filename": "1.png", "text_output": "A dam"}]}),
        ("a.json", {"1.png": ["A dam"]}),
        (
            "a.json",
            [create_conversation("[caption] Go", "A dam"), create_conversation("[vqa] X", "2")],
        ),
    ],
)
def test_layout_is_read(tmp_path, name, content):
    write_file(tmp_path / name, content)
    [example] = read_annotations(tmp_path).examples
    assert (example.filename, example.captions) == ("1.png", ("A dam",))


def test_parquet_images_are_extracted(tmp_path):
    for split in "train", "test":
        row = {"image": {"bytes": split.encode(), "path": "1.png"}, "captions": ["a", "b"]}
        file = write_file(tmp_path / f"data/{split}-00000-of-00001.parquet")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), file)
    images = {e.split: e.path.read_text() for e in read_annotations(tmp_path).examples}
    assert images == {"train": "train", "test": "test"}


def test_published_defects_are_excluded_from_training_only(tmp_path):
    for split in "train", "val", "test":
        row = {"filename": f"{split}.png", "captions": ["a", " ."]}
        write_file(tmp_path / f"rsicd_{split}.jsonl", json.dumps(row))
        if split != "val":
            write_file(tmp_path / f"{split}.png")
    annotations = exclude_defects(read_annotations(tmp_path))
    captions = {example.split: example.captions for example in annotations.examples}
    assert captions == {"train": ("a",), "test": ("a", ".")}
    assert len(annotations.notes) == 3

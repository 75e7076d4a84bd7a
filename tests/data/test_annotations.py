import csv
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rsic_jax.data.annotations import read_annotations
from rsic_jax.data.formats import MAX_ANNOTATION_BYTES
from rsic_jax.data.splits import parse_split
from rsic_jax.utils.errors import UserError

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=40)

CLEAN_CSV = (
    'file_name,caption,split\na.png,"Río, 河流",train\na.png,A river,train\nb.png,A dam,val\n'
)
EXPECTED_EXAMPLES = {"a.png": (("Río, 河流", "A river"), "train"), "b.png": (("A dam",), "val")}


def write_file(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def read_examples(path):
    return {
        example.filename: (example.captions, example.split)
        for example in read_annotations(path).examples
    }


def serialize_csv(data):
    text = io.StringIO()
    rows = [(name, caption, split) for name, (texts, split) in data.items() for caption in texts]
    csv.writer(text).writerows([("file_name", "caption", "split"), *rows])
    return "captions.csv", text.getvalue()


def serialize_json_lines(data):
    rows = [{"file_name": name, "text": texts, "split": s} for name, (texts, s) in data.items()]
    return "metadata.jsonl", "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def serialize_karpathy(data):
    images = [
        {
            "filename": name,
            "imgid": index,
            "split": split,
            "sentences": [{"raw": text, "tokens": ["typo"]} for text in texts],
        }
        for index, (name, (texts, split)) in enumerate(data.items())
    ]
    return "dataset.json", {"images": images}


def serialize_coco(data):
    images = [{"id": name, "file_name": name, "split": split} for name, (_, split) in data.items()]
    captions = [
        {"image_id": n, "caption": text} for n, (texts, _) in data.items() for text in texts
    ]
    return "captions.json", {"images": images, "annotations": captions}


words = st.text("abZé河ب7,;\"'|\\", min_size=1, max_size=6)
captions = st.lists(st.lists(words, min_size=1, max_size=4).map(" ".join), min_size=1, max_size=4)
filenames = st.text("abé1,_", min_size=1, max_size=5).map("{}.png".format)
datasets = st.dictionaries(
    filenames,
    st.tuples(captions.map(tuple), st.sampled_from(["train", "val", "test"])),
    min_size=1,
    max_size=5,
)


@deterministic_settings
@given(datasets)
def test_every_format_round_trips(tmp_path_factory, data):
    for serialize in serialize_csv, serialize_json_lines, serialize_karpathy, serialize_coco:
        name, content = serialize(data)
        assert read_examples(write_file(tmp_path_factory.getbasetemp() / name, content)) == data


json_values = st.recursive(
    st.none() | st.integers(0, 2) | st.sampled_from(["", "a.png", "train"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["images", "annotations", "id", "filename", "raw", "caption", "split"]),
            inner,
        )
    ),
    max_leaves=10,
)


@deterministic_settings
@given(json_values)
def test_arbitrary_json_is_read_or_rejected_with_its_filename(tmp_path_factory, value):
    file = write_file(tmp_path_factory.getbasetemp() / "arbitrary.json", json.dumps(value))
    try:
        assert read_annotations(file).examples
    except UserError as error:
        assert "arbitrary.json" in str(error)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", ";").replace("Río;", "Río,"),
        CLEAN_CSV.replace(",", "\t").replace("Río\t", "Río,"),
        CLEAN_CSV.replace("file_name,caption,split", "File Name, Caption, SPLIT"),
        CLEAN_CSV.replace("val", "Validation").replace("train", " TRAIN "),
        "Survey of rivers,,\n\n" + CLEAN_CSV.replace("\n", "\n,,\n\n"),
        CLEAN_CSV.replace("\n", ",,\n"),
        CLEAN_CSV.replace("b.png", "file_name,caption,split\n./b.png"),
        'image,caption_1,caption_2,split\na.png,"Río, 河流",A river,train\nb.png,A dam,,val',
    ],
)
def test_spreadsheet_variants_equal_the_clean_table(tmp_path, text):
    assert read_examples(write_file(tmp_path / "table.csv", text)) == EXPECTED_EXAMPLES


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "file,caption\na.png,boats, and a quay", "line 2 has more cells"),
        ("a.csv", "file,caption,,\na.png,boats, and a quay,", "line 2 has more cells"),
        ("a.csv", "file,caption,note\na.png,boats, a quay,\nb.png,x,", "line 2 has more cells"),
        ("a.csv", 'file,caption\na.png,"boats\nb.png,a dam\n', "line 2: .*unclosed quote"),
        ("a.csv", "file,caption\na.png,\"['boats' ... 'a quay']\"", "malformed list"),
        ("a.csv", "file,caption\n,boats", "line 2 has no file name"),
        ("a.csv", "file,caption,caption\na.png,boats,a quay", "share a name"),
        ("a.csv", "a.png,boats", "no header"),
        ("a.csv", "file,caption\n", "lists no images"),
        ("a.csv", CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        ("a.csv", CLEAN_CSV.replace("val", "holdout"), "line 4: 'holdout' is not a split"),
        ("a.csv", CLEAN_CSV.replace("val", ""), "b.png has no split"),
        ("a.csv", CLEAN_CSV + "b.png,A dam,test", "b.png is listed in test and val"),
        ("a.csv", "file,imgid,caption\na.png,1,x\nb.png,1,y", "shares the id 1"),
        ("a.jsonl", '{"file": "a.png", "text": "x"}\n{"file"', "line 2 is not valid JSON"),
        ("a.jsonl", '{"file": "a.png", "label": "x"}', "line 1 has no caption"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", {"images": [], "annotations": [{"image_id": 7, "caption": "x"}]}, "image 7"),
        ("a.json", {"license": "none"}, "unsupported schema"),
        ("a.xlsx", "PK", "save a spreadsheet as CSV"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_ambiguous_file_is_rejected_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(UserError, match=cause):
        read_annotations(write_file(tmp_path / name, content))


def test_non_strict_reading_collects_invalid_rows(tmp_path):
    annotations = read_annotations(
        write_file(tmp_path / "a.csv", CLEAN_CSV + ",x,val\n" * 7), strict=False
    )
    assert (len(annotations.examples), len(annotations.errors)) == (2, 7)
    with pytest.raises(UserError, match="And 2 more"):
        read_annotations(tmp_path)


def test_oversized_file_is_rejected_before_parsing(tmp_path):
    os.truncate(write_file(tmp_path / "dataset.json"), MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(UserError, match="limit"):
        read_annotations(tmp_path)


@pytest.mark.parametrize(
    ("file", "directory"),
    [
        ("dataset.json", "imgs"),
        ("dataset.json", "."),
        ("dataset_rsicd.json", "RSICD_images"),
        ("annotations/custom.json", "images"),
    ],
)
def test_image_directory_is_found(tmp_path, file, directory):
    write_file(tmp_path / file, serialize_karpathy(EXPECTED_EXAMPLES)[1])
    write_file(tmp_path / "a_masks" / "a.png")
    image = write_file(tmp_path / directory / "a.png")
    [example] = read_annotations(tmp_path).get_split("train")
    assert (example.id, example.path) == (0, image)


def test_coco_ids_match_across_types(tmp_path):
    captions = [{"image_id": image_id, "caption": "x"} for image_id in (7, 7.0, "7")]
    coco = {"images": [{"id": 7, "file_name": "a.png"}], "annotations": captions}
    [example] = read_annotations(write_file(tmp_path / "a.json", coco)).examples
    assert (example.id, example.captions) == (7, ("x", "x", "x"))


def test_nwpu_layout(tmp_path):
    entry = {"filename": "dam_1.jpg", "imgid": 4, "split": "test", "raw": "a", "raw_1": "b"}
    write_file(tmp_path / "dataset_nwpu.json", {"dam": [entry]})
    image = write_file(tmp_path / "NWPU_images" / "dam" / "dam_1.jpg")
    [example] = read_annotations(tmp_path).get_split("test")
    assert (example.id, example.filename, example.path) == (4, "dam_1.jpg", image)
    assert example.captions == ("a", "b")


def test_split_directories_may_reuse_filenames(tmp_path):
    for directory in "train", "validation":
        write_file(tmp_path / directory / "metadata.csv", f"file_name,text\n1.png,{directory}")
    [example] = read_annotations(tmp_path).get_split("val")
    assert (example.id, example.captions) == ("validation/1.png", ("validation",))
    assert example.path == tmp_path / "validation" / "1.png"


def test_splits_are_inferred_from_paths(tmp_path):
    write_file(tmp_path / "one" / "metadata.csv", "file_name,text\ntrain\\1.png,a\ntest/1.png,b")
    assert read_examples(tmp_path / "one")["train/1.png"] == (("a",), "train")
    write_file(tmp_path / "two" / "train.csv", "file_name,text\n1.png,a")
    write_file(tmp_path / "two" / "test.csv", "file_name,text\n2.png,b")
    assert read_examples(tmp_path / "two") == {
        "1.png": (("a",), "train"),
        "2.png": (("b",), "test"),
    }


def test_single_train_directory_gets_assigned_splits(tmp_path):
    write_file(tmp_path / "train" / "metadata.csv", "file_name,text\n1.png,a\n2.png,b\n3.png,c")
    assert {split for _, split in read_examples(tmp_path).values()} == {"train", "val", "test"}


def test_directory_without_a_unique_annotation_file_is_rejected(tmp_path):
    write_file(tmp_path / "inner" / "a.csv", CLEAN_CSV)
    with pytest.raises(UserError, match=r"Did you mean .*a\.csv"):
        read_annotations(tmp_path)
    write_file(tmp_path / "inner" / "b.csv", CLEAN_CSV)
    with pytest.raises(UserError, match="several annotation files"):
        read_annotations(tmp_path / "inner")


@deterministic_settings
@given(st.integers(1, 6), st.integers(0, 99), st.randoms(use_true_random=True))
def test_assigned_splits_are_by_image_and_ignore_row_order(
    tmp_path_factory, held_out_count, seed, rng
):
    rows = [f"{image}.png,caption {n}" for image in range(10 * held_out_count) for n in range(2)]

    def assign_shuffled_rows():
        rng.shuffle(rows)
        file = write_file(
            tmp_path_factory.getbasetemp() / "rows.csv", "\n".join(["file,text", *rows])
        )
        annotations = read_annotations(file, seed)
        assert not annotations.has_given_splits
        return [
            {example.filename for example in annotations.get_split(s)}
            for s in ("train", "val", "test")
        ]

    first_splits = assign_shuffled_rows()
    assert first_splits == assign_shuffled_rows()
    assert [len(names) for names in first_splits] == [
        8 * held_out_count,
        held_out_count,
        held_out_count,
    ]


def test_seed_changes_the_assigned_splits(tmp_path):
    write_file(tmp_path / "a.csv", "file,text\n" + "".join(f"{n}.png,x\n" for n in range(50)))
    assert read_annotations(tmp_path, 0).get_split("test") != read_annotations(
        tmp_path, 1
    ).get_split("test")


def test_split_aliases_are_parsed():
    assert [parse_split(text) for text in ("restval", "Validation", "TEST")] == [
        "train",
        "val",
        "test",
    ]
    with pytest.raises(UserError, match="not a split"):
        parse_split("all")


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "sizes"), [("ucm", [1680, 210, 210]), ("sydney", [497, 58, 58])])
def test_published_data_sets(name, sizes):
    annotations = read_annotations(Path(os.environ["RSIC_DATA"]) / name)
    assert [len(annotations.get_split(split)) for split in ("train", "val", "test")] == sizes
    assert all(
        example.path.is_file() and len(example.captions) == 5 for example in annotations.examples
    )

import json
import statistics

import pytest

from rsic_jax.cli.main import main
from rsic_jax.data.annotations import read_annotations
from rsic_jax.metrics.scores import corpus_scores

# As in UCM-Captions, image id n is the file n + 1.
IMAGES = [
    ("train", ["A lake with two boats ."]),
    ("val", ["A field of corn ."]),
    ("test", ["A road through the woods .", "Trees line a road ."]),
    ("test", ["A lake with two boats .", "Boats float on a lake ."]),
    ("test", ["Many cars in a car park ."]),
]
REFERENCES = [captions for _, captions in IMAGES[2:]]
CAPTIONS = {2: "a road through trees", 3: "A lake with two boats", 4: "a lake, with two boats"}
EXPECTED_SCORES = corpus_scores(list(CAPTIONS.values()), REFERENCES)


def create_coco_results(captions):
    return [{"image_id": key, "caption": caption} for key, caption in captions.items()]


def format_lines(template):
    return "".join(template.format(id=i, file=i + 1, caption=c) for i, c in CAPTIONS.items())


@pytest.fixture
def evaluate(tmp_path, capsys, monkeypatch):
    """Writes each system to a file and scores them. Returns the report, or the error message."""
    images = [
        {
            "imgid": index,
            "filename": f"{index + 1}.tif",
            "split": split,
            "sentences": [{"raw": caption} for caption in captions],
        }
        for index, (split, captions) in enumerate(IMAGES)
    ]
    (tmp_path / "dataset.json").write_text(json.dumps({"images": images}))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # no Java

    def run_evaluate(*systems, flags=(), suffix=".json", references="dataset.json"):
        argv = ["evaluate", "--format=json", f"--references={references}", *flags]
        for number, system in enumerate(systems):
            text = system if isinstance(system, str) else json.dumps(system)
            (tmp_path / f"system{number}{suffix}").write_bytes(text.encode())
            argv.append(f"--predictions=system{number}{suffix}")
        status = main(argv)
        output, errors = capsys.readouterr()
        assert bool(status) != bool(output)
        return errors if status else json.loads(output)

    return run_evaluate


def test_single_system_report_is_correct_and_deterministic(evaluate):
    report = evaluate(create_coco_results(CAPTIONS))
    assert report["scores"] == pytest.approx(EXPECTED_SCORES)
    assert all(
        low < EXPECTED_SCORES[name] < high for name, (low, high) in report["intervals"].items()
    )
    [system] = report["systems"]
    assert (system["distinct_captions"], system["copied_share"]) == (2, 2 / 3)
    assert report["published"] is report["paired_test"] is report["standard_deviation"] is None
    assert "METEOR is absent: it needs Java" in report["notes"][0]
    assert evaluate(create_coco_results(CAPTIONS)) == report


@pytest.mark.parametrize(
    ("suffix", "system"),
    [
        (".json", create_coco_results(CAPTIONS)[::-1]),
        (
            ".json",
            "\ufeff" + json.dumps(create_coco_results({str(i): c for i, c in CAPTIONS.items()})),
        ),
        (
            ".json",
            create_coco_results({float(i): c.replace(" ", "\r\n") for i, c in CAPTIONS.items()}),
        ),
        (".json", create_coco_results({f"{i + 1}.tif": c for i, c in CAPTIONS.items()})),
        (".json", [{"id": 0, **entry} for entry in create_coco_results(CAPTIONS)]),
        (".json", CAPTIONS),
        (".json", {f"{i + 1}.tif": [c] for i, c in CAPTIONS.items()}),
        (".jsonl", format_lines('{{"image": "/data/imgs/{file}.tif", "caption": "{caption}"}}\n')),
        (".csv", "image_id,caption\n" + format_lines('{id},"{caption}"\n')),
        (".csv", "\ufeffFile Name;Caption\r\n" + format_lines("imgs\\{file}.tif;{caption}\r\n")),
    ],
)
def test_every_predictions_format_gives_the_same_scores(evaluate, suffix, system):
    assert evaluate(system, suffix=suffix)["scores"] == pytest.approx(EXPECTED_SCORES)


def test_empty_caption_is_scored(evaluate):
    expected = corpus_scores([CAPTIONS[2], "", CAPTIONS[4]], REFERENCES)
    assert evaluate(create_coco_results(CAPTIONS | {3: ""}))["scores"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("system", "expected_message"),
    [
        (create_coco_results(CAPTIONS | {9: "x"}), "'9' is not an image id"),
        (create_coco_results(CAPTIONS | {"3.tif": "x"}), "second caption for 3.tif"),
        ('{"2": "a", "3": "b", "4": "c", "2": "d"}', "second caption for 3.tif"),
        (create_coco_results(CAPTIONS | {1: "x"}), "--split=val"),
        (create_coco_results(CAPTIONS)[:2], "lacks 5.tif (id 4)"),
        (create_coco_results(CAPTIONS | {3: None}), 'entry 2 needs one "caption"'),
        (create_coco_results(CAPTIONS | {3: ["a", "b"]}), 'entry 2 needs one "caption"'),
        (create_coco_results(CAPTIONS | {3: "x" * 10_001}), "the limit is 10,000"),
        ([{"caption": "x"}], "names no image"),
        (["a road"], "is not an object"),
        ([], "contains no predictions"),
        ("7", "is not a list"),
        ("[{", "not valid JSON"),
    ],
)
def test_invalid_predictions_are_rejected_with_the_cause(evaluate, system, expected_message):
    message = evaluate(system)
    assert "system0.json" in message
    assert expected_message in message


def test_partial_flag_scores_a_subset(evaluate):
    report = evaluate(create_coco_results(CAPTIONS)[:2], flags=["--partial"])
    assert (report["split"], report["images"]) == ("part of test", 2)
    expected = corpus_scores([CAPTIONS[2], CAPTIONS[3]], REFERENCES[:2])
    assert report["scores"] == pytest.approx(expected)
    results = create_coco_results(CAPTIONS)
    assert "cannot be compared" in evaluate(results[:2], results, flags=["--partial"])


def test_single_image_is_rejected(evaluate):
    assert "always scores 0" in evaluate({1: "a field"}, flags=["--split=Validation"])


def test_references_without_splits_use_all_images_or_the_assigned_split(evaluate, tmp_path):
    captions = {f"{n}.png": f"there are {n} boats" for n in range(20)}
    rows = "".join(f"{name},{caption}\n" for name, caption in captions.items())
    (tmp_path / "unsplit.csv").write_text("file_name,caption\n" + rows)
    report = evaluate(captions, references="unsplit.csv")
    assert (report["split"], report["images"]) == ("all", 20)
    assert report["systems"][0]["copied_share"] is None
    test_predictions = {
        e.filename: "boats" for e in read_annotations(tmp_path / "unsplit.csv").get_split("test")
    }
    assert evaluate(test_predictions, references="unsplit.csv")["split"] == "test"


def test_two_systems_get_a_paired_test(evaluate):
    perfect = dict(zip(CAPTIONS, [image[0] for image in REFERENCES], strict=True))
    test = evaluate(perfect, dict.fromkeys(CAPTIONS, "a"))["paired_test"]
    assert test["intervals"]["CIDEr-D"][0] > 0
    assert test["p_values"]["CIDEr-D"] < 0.002
    identical_test = evaluate(CAPTIONS, create_coco_results(CAPTIONS)[::-1])["paired_test"]
    assert identical_test["intervals"]["BLEU-4"] == [0, 0]
    assert identical_test["p_values"]["BLEU-4"] == 1


def test_several_systems_get_a_mean_and_a_standard_deviation(evaluate):
    report = evaluate(CAPTIONS, CAPTIONS | {2: "a road"}, CAPTIONS | {4: "many cars"})
    system_scores = [system["scores"]["CIDEr-D"] for system in report["systems"]]
    assert report["scores"]["CIDEr-D"] == pytest.approx(statistics.mean(system_scores))
    assert report["standard_deviation"]["CIDEr-D"] == pytest.approx(statistics.stdev(system_scores))
    assert report["paired_test"] is None


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("", "Set --workdir=RUN"),
        ("--predictions=p.json", "requires --references"),
        ("--workdir=run --references=d", "use --data"),
        ("--predictions=p.json --references=d --beam=2", "requires --workdir"),
        ("--workdir=run --beam=0", "1 or more"),
        ("--workdir=a --workdir=b --output=o.json", "one run's captions"),
        ("--workdir=run --output=.", "is a directory"),
        ("--workdir=run --data=d.json --output=d.json", "overwrite an input"),
        ("--workdir=run --split=exam", "is not a split"),
    ],
)
def test_invalid_flags_are_rejected(flags, expected_message, capsys):
    assert main(["evaluate", *flags.split()]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("column", ["generated_caption", "Pred", "blip2", "output", "hybrid"])
def test_reference_column_is_never_scored(evaluate, column):
    rows = [{"image_id": i, "caption": IMAGES[i][1][0], column: c} for i, c in CAPTIONS.items()]
    if column in ("generated_caption", "Pred"):
        assert evaluate(rows)["scores"] == pytest.approx(EXPECTED_SCORES)
    else:
        assert "--caption-column" in evaluate(rows)
    report = evaluate(rows, flags=[f"--caption-column={column}"])
    assert report["scores"] == pytest.approx(EXPECTED_SCORES)


def test_markers_are_removed_with_a_note(evaluate):
    report = evaluate({i: f"<start> {caption}</s>[PAD]" for i, caption in CAPTIONS.items()})
    assert report["scores"] == pytest.approx(EXPECTED_SCORES)
    assert any("markers" in note for note in report["notes"])

import errno
import json
import shutil

import pytest
from PIL import Image

from rsic_jax import Captioner
from rsic_jax.evaluation import predictions


@pytest.fixture
def evaluate(rsic, run_copy, captioner, monkeypatch):
    monkeypatch.setattr(Captioner, "load", lambda *args, **kwargs: captioner)

    def run_evaluate(*flags):
        status, output, errors = rsic(
            "evaluate", f"--workdir={run_copy}", "--format=json", "--no-meteor", *flags
        )
        return errors if status else json.loads(output)

    return run_evaluate


def test_each_image_is_scored_once_and_saved_as_coco_results(evaluate, run_copy):
    report, results_path = evaluate(), run_copy / "results/test.json"
    results = json.loads(results_path.read_text())
    assert [result["image_id"] for result in results] == list(range(63, 70))
    assert (report["images"], report["published"]) == (7, None)
    comparison = evaluate(f"--predictions={results_path}", f"--references={run_copy / 'scenes'}")
    assert [system["scores"] for system in comparison["systems"]] == [report["scores"]] * 2


def test_changed_or_missing_data_requires_the_data_flag(evaluate, run_copy, tmp_path):
    Image.new("RGB", (32, 32)).save(run_copy / "scenes/images/0069.png")
    assert "0069.png is another image" in evaluate()
    moved_directory = shutil.move(run_copy / "scenes", tmp_path / "moved")
    assert "Add --data=DIR" in evaluate()
    assert evaluate(f"--data={moved_directory}")["images"] == 7


def test_read_only_run_is_scored(evaluate, monkeypatch):
    def raise_read_only_error(*args):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(predictions, "write_text", raise_read_only_error)
    assert evaluate()["images"] == 7


def test_outputs_never_replace_the_run_or_its_data(evaluate, run_copy):
    assert "one of a run's files" in evaluate(f"--output={run_copy / 'run.json'}")
    assert "would destroy" in evaluate(f"--report={run_copy / 'scenes/dataset.json'}")


def test_ensemble_is_not_scored_on_a_members_training_images(evaluate, run_copy, tmp_path):
    other_run = shutil.copytree(run_copy, tmp_path / "other")
    assert evaluate(f"--workdir={other_run}", "--ensemble")["images"] == 7
    manifest = json.loads((other_run / "data.json").read_text())
    manifest["0069.png"]["split"] = "train"
    (other_run / "data.json").write_text(json.dumps(manifest))
    assert "would be scored:\n  0069.png" in evaluate(f"--workdir={other_run}", "--ensemble")


def test_tilde_expands_to_the_home_directory(evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    evaluate("--output=~/captions.json")
    assert (tmp_path / "captions.json").exists()


def test_only_earlier_outputs_are_replaced(evaluate, run_copy, tmp_path):
    output = tmp_path / "results.json"
    assert evaluate(f"--output={output}") == evaluate(f"--output={output}")
    output.write_text(json.dumps(json.loads(output.read_text()), indent=1) + "\n")
    assert "--overwrite" in evaluate(f"--output={output}")
    comparison = evaluate(f"--predictions={output}", f"--references={run_copy / 'scenes'}")
    assert comparison["scores"] is comparison["standard_deviation"] is None
    assert comparison["paired_test"]["p_values"]["BLEU-4"] == 1
    assert evaluate(f"--output={output}", "--overwrite")["images"] == 7
    data = shutil.copytree(run_copy / "scenes", tmp_path / "data")
    flags = f"--data={data}", f"--report={data / 'images/0000.png'}", "--overwrite"
    assert "would destroy an input" in evaluate(*flags)


def test_missing_published_image_stays_in_the_split(evaluate, run_copy, tmp_path):
    data = shutil.copytree(run_copy / "scenes", tmp_path / "rsicd")
    (data / "images/0069.png").unlink()
    report = evaluate(f"--data={data}")
    assert report["images"] == 7
    assert any("0069.png is missing" in note for note in report["notes"])

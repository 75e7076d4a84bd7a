"""Runs and model files from every release must open and resume. The fixtures never change."""

import json
import shutil

import pytest
from flax.traverse_util import flatten_dict

from rsic_jax import Captioner, UserError
from rsic_jax.storage.loading import load_model
from rsic_jax.storage.model_file import write_model_file
from rsic_jax.storage.run import Run
from rsic_jax.training.train import train
from rsic_jax.utils.tensor_files import read_tensors
from tests.support import ROOT, read_log_records

FIXTURES = ROOT / "tests/fixtures"
each_version = pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("v*")), ids=lambda x: x.name)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_logs_match(records, expected_records):
    for record, expected in zip(records, expected_records, strict=True):
        assert record == {
            key: pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
            for key, value in expected.items()
        }


def list_checkpoint_keys(run):
    step, metadata = run.latest.find_latest_valid()
    return set(metadata), set(flatten_dict(run.latest.read_arrays(step)))


@each_version
@pytest.mark.parametrize("name", ["run", "model.safetensors"])
def test_fixture_captions_match(fixture, name):
    expected = read_json_lines(fixture / "captions.jsonl")
    images = [fixture / record.pop("image") for record in expected]
    captions = Captioner.load(fixture / name).caption(images, attention=False)
    for caption, record in zip(captions, expected, strict=True):
        assert (caption.text, caption.unfamiliar) == (record["text"], record["unfamiliar"])
        assert caption.confidence == pytest.approx(record["confidence"], rel=0.01)


@each_version
def test_finished_fixture_run_resumes(fixture, tmp_path):
    run = Run(shutil.copytree(fixture / "run", tmp_path / "run"))
    config, old_records = run.read_metadata().config, read_log_records(run.directory)
    config.train.update(epochs=config.train.epochs + 1, stop_patience=0)
    assert train(config, run.directory)
    records = read_log_records(run.directory)
    assert records[: len(old_records)] == old_records
    assert records[-1]["epoch"] == config.train.epochs


@each_version
def test_fixture_run_reproduces_its_log_from_previous_checkpoint(fixture, tmp_path):
    run = Run(shutil.copytree(fixture / "run", tmp_path / "run"))
    last_step, previous_step = run.latest.list_steps()
    shutil.rmtree(run.latest.get_path(last_step))
    assert run.latest.find_latest_valid()[0] == previous_step
    assert train(run.read_metadata().config, run.directory)
    assert_logs_match(read_log_records(run.directory), read_log_records(fixture / "run"))


def test_mid_epoch_fixture_resumes_to_expected_log(tmp_path):
    """The losses after step 6 depend on the restored optimizer state and on every stored path."""
    fixture = FIXTURES / "paused_v1"
    run = Run(shutil.copytree(fixture / "run", tmp_path / "run"))
    assert run.latest.list_steps()[0] == 6
    assert train(run.read_metadata().config, run.directory)
    expected_records = read_json_lines(fixture / "expected_log.jsonl")
    for record in expected_records:
        record.pop("seconds", None)
    assert_logs_match(read_log_records(run.directory), expected_records)
    assert list_checkpoint_keys(run) == list_checkpoint_keys(Run(fixture / "run"))


def test_model_file_keys_are_stable(tmp_path):
    fixture_path, path = FIXTURES / "v1/model.safetensors", tmp_path / "model.safetensors"
    write_model_file(path, load_model(fixture_path))
    (tensors, header), (expected_tensors, expected_header) = map(read_tensors, (path, fixture_path))
    assert (tensors.keys(), header.keys()) == (expected_tensors.keys(), expected_header.keys())
    keys, expected_keys = (
        flatten_dict(json.loads(x["rsic_model"])).keys() for x in (header, expected_header)
    )
    assert keys >= expected_keys


def test_unknown_config_key_requires_upgrade(tmp_path):
    directory = shutil.copytree(FIXTURES / "v1/run", tmp_path / "run")
    document = json.loads((directory / "run.json").read_text())
    document["config"]["model"]["head_count"] = 8
    (directory / "run.json").write_text(json.dumps(document))
    with pytest.raises(UserError, match=r"model\.head_count\. Upgrade rsic-jax"):
        load_model(directory)

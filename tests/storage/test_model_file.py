import json
import shutil
from dataclasses import replace

import huggingface_hub
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from rsic_jax.storage import model_file
from rsic_jax.storage.loading import load_model
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.tensor_files import read_tensors
from rsic_jax.weights.pretrained import PretrainedBackbone


@pytest.fixture
def model_path(rsic, tiny_run, tmp_path):
    assert rsic("export", f"--workdir={tiny_run}", tmp_path / "model.safetensors")[0] == 0
    return tmp_path / "model.safetensors"


def test_file_directory_and_hub_sources_match_run(model_path, tiny_run, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file: str(model_path))
    expected = load_model(tiny_run)
    for source in (model_path, model_path.parent, "somebody/captioner"):
        model = load_model(source)
        jax.tree.map(np.testing.assert_array_equal, model.variables, expected.variables)
        jax.tree.map(np.testing.assert_array_equal, model.ood_detector, expected.ood_detector)
        assert model.metadata.to_json() == expected.metadata.to_json()
        assert model.cider.document_frequencies == expected.cider.document_frequencies


def test_hub_backbone_is_stored_as_checksum_and_local_paths_are_removed(
    tiny_run, tmp_path, monkeypatch
):
    model, path = load_model(tiny_run), tmp_path / "model.safetensors"
    model.metadata.config.model.weights = "timm/tiny"
    model.metadata.config.data.path = "/home/somebody/secret"
    backbone = PretrainedBackbone("resnet18", flatten_dict(model.variables.frozen, sep="/"))
    monkeypatch.setattr(model_file, "load_from_hub", {"timm/tiny": backbone}.get)
    monkeypatch.setattr(model_file, "convert_from_hub", lambda name, **options: backbone)
    model_file.write_model_file(path, replace(model, ood_detector=None), half_precision=True)
    tensors, _ = read_tensors(path)
    assert not any(name.startswith("frozen") for name in tensors)
    assert tensors["trained/params/decoder/lstm_0"].dtype == np.float16
    assert b"secret" not in path.read_bytes()
    jax.tree.map(
        np.testing.assert_array_equal, load_model(path).variables.frozen, model.variables.frozen
    )

    backbone.tensors["params/conv1/kernel"] = backbone.tensors["params/conv1/kernel"] + 1
    with pytest.raises(UserError, match="other weights than timm/tiny has now"):
        load_model(path)


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda x: x[:-50], lambda x: x[:-1] + b"\x01", lambda x: b""]
)
def test_corrupt_file_is_rejected(model_path, corrupt_bytes):
    model_path.write_bytes(corrupt_bytes(model_path.read_bytes()))
    with pytest.raises(UserError, match=r"is corrupt|not a valid safetensors file"):
        load_model(model_path)


def test_export_rejects_run_file_as_output(rsic, run_copy):
    status, _, errors = rsic("export", f"--workdir={run_copy}", run_copy / "backbone.safetensors")
    assert status == 1
    assert "one of a run's files" in errors


def test_newer_format_version_requires_upgrade(run_copy):
    document = json.loads((run_copy / "run.json").read_text())
    (run_copy / "run.json").write_text(json.dumps(document | {"rsic_format_version": 99}))
    with pytest.raises(UserError, match="Upgrade rsic-jax"):
        load_model(run_copy)


def test_corrupt_best_checkpoint_is_rejected(run_copy):
    [checkpoint_path] = (run_copy / "checkpoints/best").iterdir()
    shutil.rmtree(checkpoint_path / "arrays/d")
    with pytest.raises(UserError, match="No valid checkpoint"):
        load_model(run_copy)

"""Pinned revisions, the backbone cache, and download failures."""

import errno
from dataclasses import replace
from unittest.mock import MagicMock

import huggingface_hub
import jax
import numpy as np
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from rsic_jax.storage.loading import load_model
from rsic_jax.storage.model_file import write_model_file
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.tensor_files import write_tensors
from rsic_jax.weights.conversion import convert_state_dict
from rsic_jax.weights.pretrained import PretrainedBackbone, get_backbone_cache_path, load_pretrained
from rsic_jax.weights.sources import PINNED_REVISIONS
from tests.support import ROOT

HUB_ID = "timm/tiny"


def get_std(backbone):
    return backbone.tensors["batch_stats/input/std"].tolist()


def write_version_1_entry(state_dict):
    """Caches HUB_ID as release 0.1.0 did, with a standard deviation of 0.5."""
    variant, tensors = convert_state_dict(state_dict, HUB_ID, [0.5] * 3, [0.5] * 3)
    write_tensors(
        get_backbone_cache_path(HUB_ID), tensors, {"rsic_resnet": variant, "format_version": "1"}
    )
    return PretrainedBackbone(variant, tensors)


def test_default_weights_use_the_pinned_revision(hub):
    hub.hub_ids.add(hub_id := "timm/resnet18.a1_in1k")
    load_pretrained(hub_id)
    assert {request.options["revision"] for request in hub.requests} == {PINNED_REVISIONS[hub_id]}


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda x: b"", lambda x: x[:-50], lambda x: x[:-1] + bytes([x[-1] ^ 1])]
)
def test_corrupt_cache_entry_is_replaced(hub, corrupt_bytes):
    expected = load_pretrained(HUB_ID).tensors
    cache_path = get_backbone_cache_path(HUB_ID)
    cache_path.write_bytes(corrupt_bytes(cache_path.read_bytes()))
    jax.tree.map(np.testing.assert_array_equal, load_pretrained(HUB_ID).tensors, expected)
    hub.hub_ids.clear()
    jax.tree.map(np.testing.assert_array_equal, load_pretrained(HUB_ID).tensors, expected)


def test_truncated_download_is_requested_again(hub):
    (hub.directory / "model.safetensors").write_bytes(b"truncated")
    with pytest.raises(UserError, match="not a valid safetensors file"):
        load_pretrained(HUB_ID)
    assert hub.requests[-1].options == {"revision": None, "force_download": True}


def test_version_1_cache_entry_is_used_offline_and_refreshed_online(hub, resnet18):
    write_version_1_entry(resnet18)
    hub.hub_ids.clear()
    assert get_std(load_pretrained(HUB_ID)) == [0.5] * 3
    hub.hub_ids.add(HUB_ID)
    assert get_std(load_pretrained(HUB_ID)) == [0.25] * 3


@pytest.mark.parametrize("settings", [{"do_normalize": False}, {"do_flip_channel_order": True}])
def test_model_trained_on_version_1_conversion_loads(hub, resnet18, tmp_path, settings):
    hub.write_json("config.json", {"model_type": "resnet"})
    statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    hub.write_json("preprocessor_config.json", statistics | settings)
    frozen = write_version_1_entry(resnet18).get_variables()
    model, path = load_model(ROOT / "tests/fixtures/v1/model.safetensors"), tmp_path / "model"
    model.metadata.config.model.update(weights=HUB_ID, frozen_stages=5)
    write_model_file(path, replace(model, variables=model.variables._replace(frozen=frozen)))

    jax.tree.map(np.testing.assert_array_equal, load_model(path).variables.frozen, frozen)
    assert not hub.requests
    get_backbone_cache_path(HUB_ID).unlink()
    jax.tree.map(np.testing.assert_array_equal, load_model(path).variables.frozen, frozen)


def test_unwritable_caches_are_bypassed(hub, tmp_path, monkeypatch):
    def download(hub_id, filename, **options):
        if "cache_dir" not in options:
            raise OSError(errno.EROFS, "Read-only file system")
        return hub.download(hub_id, filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    (tmp_path / "cache").touch()
    assert get_std(load_pretrained(HUB_ID)) == [0.25] * 3


@pytest.mark.parametrize("load", [load_pretrained, load_model])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GatedRepoError("403", response=MagicMock()), "is gated. Request access .* HF_TOKEN"),
        (RepositoryNotFoundError("401", response=MagicMock()), "does not exist or is private"),
        (OSError(errno.ENOSPC, "No space left on device"), "the disk of .*hub.* is full"),
        (ConnectionError(), "the network"),
    ],
)
def test_download_error_names_the_cause(hub, monkeypatch, load, error, message):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", MagicMock(side_effect=error))
    with pytest.raises(UserError, match=message):
        load(HUB_ID)

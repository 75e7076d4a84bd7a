import errno
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from rsic_jax.data.augmentation import AugmentedViews
from rsic_jax.model.caption_model import run_frozen_stages
from rsic_jax.training.feature_cache import create_input_loaders
from tests.support import SMALL_MODEL_CONFIG, create_random_variables

FEATURE_BYTES = 880  # of one view of a `FakeDataset`


class FakeDataset:
    def __init__(self, fingerprint="images"):
        self.fingerprint = fingerprint

    def __len__(self):
        return 5

    def read_image(self, index):
        return np.full((32, 32, 3), 40 * index, np.uint8)


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RSIC_CACHE", str(tmp_path))


def create_loader(
    fingerprint="images", *, seed=0, view_count=2, budget_bytes=1e9, reserved_bytes=0
):
    loaders = create_input_loaders(
        {"train": AugmentedViews(FakeDataset(fingerprint), view_count)},
        SMALL_MODEL_CONFIG,
        create_random_variables(seed=seed).frozen,
        budget_gb=budget_bytes / 1e9,
        reserved_bytes=reserved_bytes,
    )
    return loaders["train"]


def is_cached(load_input):
    return "pixels" not in load_input(0, 1)


def list_feature_files(cache_directory):
    return set(cache_directory.glob("features/*.features"))


def set_free_bytes(monkeypatch, free_bytes):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))


def test_cache_is_keyed_by_inputs_and_stays_within_budget(tmp_path, caplog):
    caplog.set_level("INFO", "rsic_jax")

    def load_features(fingerprint, seed, budget_bytes=2000):
        load_input = create_loader(fingerprint, seed=seed, view_count=1, budget_bytes=budget_bytes)
        return load_input(4, 0), list_feature_files(tmp_path)

    features, initial_files = load_features("images", seed=0)
    inputs = {"pixels": FakeDataset().read_image(4)[None]}
    expected = run_frozen_stages(SMALL_MODEL_CONFIG, create_random_variables().frozen, inputs)
    np.testing.assert_allclose(features["conv5"], expected["conv5"][0], rtol=2e-3)
    assert load_features("images", seed=0)[1] == initial_files
    assert caplog.text.count("Caching") == 1

    other_features, files = load_features("images", seed=1)
    assert (other_features["conv5"] != features["conv5"]).any()
    assert initial_files < files

    _, files = load_features("other images", seed=1)
    assert len(files) == 2
    assert not initial_files & files
    assert "pixels" in load_features("images", seed=0, budget_bytes=500)[0]


def test_cache_reserves_space_for_checkpoints(tmp_path, monkeypatch):
    set_free_bytes(monkeypatch, 2 * FEATURE_BYTES + 100)
    assert not is_cached(create_loader(reserved_bytes=101))
    assert not list_feature_files(tmp_path)
    assert is_cached(create_loader(reserved_bytes=100))
    set_free_bytes(monkeypatch, 0)
    assert is_cached(create_loader(reserved_bytes=100))  # a complete cache needs no space


def test_files_are_evicted_only_if_that_frees_enough_space(tmp_path, monkeypatch):
    assert is_cached(create_loader("old"))
    old_files = list_feature_files(tmp_path)
    set_free_bytes(monkeypatch, 0)
    assert not is_cached(create_loader("new", reserved_bytes=1))
    assert list_feature_files(tmp_path) == old_files
    assert is_cached(create_loader("new"))
    assert not old_files & list_feature_files(tmp_path)


def test_files_are_discarded_when_disk_is_full(tmp_path, monkeypatch):
    def fail_on_second_file(descriptor):
        if len(list_feature_files(tmp_path)) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_on_second_file)
    assert not is_cached(create_loader())
    assert not list_feature_files(tmp_path)

"""Checkpoint verification, and paths that contain special characters."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorstore

from rsic_jax.storage import checkpoints as checkpoints_module
from rsic_jax.storage.checkpoints import CheckpointStore
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.temporary_paths import get_literal_path

ARRAYS = {"kernel": np.random.default_rng(0).random((100, 100)), "count": np.array(3), "empty": {}}


def save_checkpoint(checkpoints, step):
    checkpoints.write_arrays(step, ARRAYS)
    checkpoints.commit_checkpoint(step, {"step": step})


def delete_chunk(arrays_path):
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{arrays_path}/"}).result()
    del store["kernel/0.0"]


def truncate_data_file(arrays_path):
    path = max(arrays_path.glob("*/d/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[:40_000])


@pytest.mark.parametrize(
    "name", ["run[1]", "a**b", "a?#%20 {é}", "a\\b", "gs:", "a.__lock", "a/../b"]
)
def test_special_path_round_trips(tmp_path, name):
    checkpoints = CheckpointStore(tmp_path / name / "latest", max_to_keep=1, recovery_hint="")
    save_checkpoint(checkpoints, 1)
    assert checkpoints.find_latest_valid() == (1, {"step": 1})
    np.testing.assert_array_equal(checkpoints.read_arrays(1)["kernel"], ARRAYS["kernel"])


def test_local_directory_is_not_mapped_to_cloud_storage():
    alias = get_literal_path(Path("/gs/project"))
    assert alias.readlink() == Path("/gs/project")


@pytest.mark.parametrize(
    "corrupt_arrays", [delete_chunk, truncate_data_file, lambda x: (x / "manifest.ocdbt").unlink()]
)
def test_unrestorable_checkpoint_is_not_committed(tmp_path, corrupt_arrays):
    checkpoints = CheckpointStore(tmp_path, max_to_keep=1, recovery_hint="")
    save_checkpoint(checkpoints, 1)
    checkpoints.write_arrays(2, ARRAYS)
    corrupt_arrays(checkpoints.get_path(2) / "arrays")
    with pytest.raises(UserError, match="00000002 cannot be restored"):
        checkpoints.commit_checkpoint(2, {})
    assert checkpoints.list_steps() == [1]


def test_committed_unrestorable_checkpoint_is_corrupt(tmp_path, monkeypatch):
    checkpoints = CheckpointStore(tmp_path / "run[1]", max_to_keep=2, recovery_hint="")
    save_checkpoint(checkpoints, 1)
    with monkeypatch.context() as patch:  # reproduces the behavior of release 0.1.0
        patch.setattr(checkpoints_module, "get_literal_path", lambda path: path)
        patch.setattr(checkpoints_module, "_verify_chunks", lambda path: None)
        save_checkpoint(checkpoints, 2)
    assert checkpoints.find_latest_valid() == (1, {"step": 1})
    shutil.rmtree(checkpoints.get_path(1))
    with pytest.raises(UserError, match="No valid checkpoint"):
        checkpoints.find_latest_valid()

"""A full disk is reported with its path."""

import errno
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from rsic_jax.cli import map_raster
from tests.support import ROOT, TINY_CONFIG_FLAG

DISK_FULL = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
# A file size limit makes TensorStore's writes fail midway, as a full disk does.
FAILING_CHECKPOINT_PROGRAM = """
import resource, sys
from pathlib import Path
import jax, numpy as np
from rsic_jax.cli import main, train
from rsic_jax.storage.checkpoints import CheckpointStore

arrays = {f"array{index}": jax.device_put(np.random.rand(3000)) for index in range(300)}
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
store = CheckpointStore(Path("checkpoints"), max_to_keep=1, recovery_hint="")
train.run_command = lambda args: store.write_arrays(1, arrays)
sys.exit(main.run_cli("train", "--config=demo"))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_failed_checkpoint_write_prints_one_line(tmp_path):
    command = [sys.executable, "-c", FAILING_CHECKPOINT_PROGRAM]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert f"Cannot save a checkpoint in {tmp_path / 'checkpoints'}" in line


def test_atomic_write_names_its_target(rsic, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", DISK_FULL)
    output = tmp_path / "model.safetensors"
    status, _, errors = rsic("export", f"--workdir={ROOT / 'tests/fixtures/v1/run'}", output)
    assert status == 1
    assert f"Cannot write {output}: the disk is full" in errors
    assert not list(tmp_path.iterdir())


def test_error_without_filename_names_the_output_flag(rsic, tmp_path, monkeypatch):
    monkeypatch.setattr(map_raster, "run_command", DISK_FULL)
    status, _, errors = rsic("map", "scene.tif", f"--output={tmp_path / 'map.geojson'}")
    assert status == 1
    assert f"Cannot write {tmp_path / 'map.geojson'}: the disk is full" in errors


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_failed_write_to_standard_output_is_reported():
    with Path("/dev/full").open("w") as output:
        command = [sys.executable, ROOT / "train.py", TINY_CONFIG_FLAG, "--show-config"]
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert "Cannot write standard output: the disk is full" in line

"""Commands run without the packages and POSIX calls that Windows lacks."""

import json
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions

import numpy as np
import pytest
import rasterio
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rsic_jax.cli.train import TRAINING_PACKAGES
from tests.support import ROOT, TINY_CONFIG_FLAG

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/v1"
PROGRAM = """
import fcntl, json, os, sys

absent_modules, commands = json.loads(sys.argv[1])
sys.modules.update(dict.fromkeys(absent_modules))
del os.pread, os.pwrite, os.statvfs
posix_fsync = os.fsync

def fsync(descriptor):
    assert fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    posix_fsync(descriptor)

os.fsync = fsync
from rsic_jax.cli.main import main

sys.exit(max(map(main, commands)))
"""

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="simulates Windows on POSIX")


def list_absent_modules():
    """Returns the top-level modules that requirements.txt installs only outside Windows."""
    lines = (ROOT / "requirements.txt").read_text().splitlines()
    names = {
        requirement.name
        for requirement in (Requirement(line) for line in lines if not line.startswith("#"))
        if requirement.marker
        and requirement.marker.evaluate()
        and not requirement.marker.evaluate({"sys_platform": "win32"})
    } - {"uvloop"}  # Orbax substitutes another package on Windows
    return [
        module
        for module, distributions in packages_distributions().items()
        if names.issuperset(map(canonicalize_name, distributions))
    ]


def run_commands(directory, *commands):
    arguments = json.dumps([list_absent_modules(), commands], default=str)
    command = [sys.executable, "-c", PROGRAM, arguments]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_training_packages_are_not_required():
    assert TRAINING_PACKAGES.keys() <= set(list_absent_modules())


def test_captioning_maps_and_scoring_run(tmp_path):
    profile = {"width": 64, "height": 64, "count": 3, "dtype": "uint8", "crs": "EPSG:32611"}
    transform = rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 4_000_000)
    with rasterio.open(tmp_path / "scene.tif", "w", transform=transform, **profile) as dataset:
        dataset.write(np.random.default_rng(0).integers(1, 255, (3, 64, 64), np.uint8))
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "run", tmp_path / "run")
    workdir, data = f"--workdir={run_directory}", f"--data={run_directory / 'scenes'}"
    model = f"--model={FIXTURE_DIRECTORY / 'model.safetensors'}"
    result = run_commands(
        tmp_path,
        [
            "caption",
            f"--model={FIXTURE_DIRECTORY / 'run'}",
            FIXTURE_DIRECTORY / "run/scenes/images/0001.png",
        ],
        ["map", model, "scene.tif", "--output=map.geojson"],
        ["evaluate", workdir, data, "--no-meteor", "--output=test.json", "--report=test.html"],
        ["check", FIXTURE_DIRECTORY / "run/scenes"],
        ["export", f"--workdir={FIXTURE_DIRECTORY / 'run'}", "model.safetensors"],
    )
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "map.geojson").read_text())["features"]
    assert "CIDEr-D" in result.stdout


def test_training_names_the_missing_package(tmp_path):
    result = run_commands(tmp_path, ["train", TINY_CONFIG_FLAG])
    assert result.returncode == 1
    assert result.stderr.startswith("error: Training needs array-record")
    assert not list(tmp_path.iterdir())

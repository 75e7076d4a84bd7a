"""Which existing files `rsic export` replaces."""

import shutil

import pytest

from tests.support import ROOT

RUN = ROOT / "tests/fixtures/v1/run"


def test_only_a_model_is_replaced_without_overwrite(rsic, tmp_path):
    output = shutil.copy(RUN / "backbone.safetensors", tmp_path / "weights.safetensors")
    status, _, errors = rsic("export", f"--workdir={RUN}", output)
    assert (status, output.read_bytes()) == (1, (RUN / "backbone.safetensors").read_bytes())
    assert "--overwrite" in errors
    assert rsic("export", f"--workdir={RUN}", output, "--overwrite")[0] == 0
    assert rsic("export", f"--workdir={RUN}", output)[0] == 0


def test_model_inside_the_run_is_replaced(rsic, tmp_path):
    run_directory = shutil.copytree(RUN, tmp_path / "run")
    for _ in range(2):
        assert rsic("export", f"--workdir={run_directory}", run_directory / "a.safetensors")[0] == 0


@pytest.mark.parametrize(
    "name",
    [
        "other/ngrams.safetensors",
        "link.safetensors",
        "shared.safetensors",
        "run/checkpoints/best/00000095/arrays/new.safetensors",
    ],
)
def test_run_files_are_never_written(rsic, tmp_path, name):
    run_directory = shutil.copytree(RUN, tmp_path / "run")
    shutil.copytree(RUN, tmp_path / "other")
    (tmp_path / "link.safetensors").symlink_to(tmp_path / "other/backbone.safetensors")
    (run_directory / "backbone.safetensors").rename(tmp_path / "shared.safetensors")
    (run_directory / "backbone.safetensors").symlink_to(tmp_path / "shared.safetensors")
    status, _, errors = rsic("export", f"--workdir={run_directory}", tmp_path / name, "--overwrite")
    assert status == 1
    assert "Give another output path" in errors

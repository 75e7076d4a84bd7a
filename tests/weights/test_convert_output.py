"""Which existing files `rsic convert` replaces."""

import shutil

import pytest

from rsic_jax.weights.pretrained import load_pretrained
from tests.support import ROOT

FIXTURE_DIRECTORY = ROOT / "tests/fixtures/v1"


def assert_rejected(rsic, source, output, *flags):
    contents = output.read_bytes()
    status, _, errors = rsic("convert", source, output, *flags)
    assert (status, output.read_bytes()) == (1, contents)
    return errors


def test_only_a_converted_file_is_replaced_without_overwrite(hub, rsic, tmp_path):
    output = shutil.copy(FIXTURE_DIRECTORY / "model.safetensors", tmp_path / "output.safetensors")
    assert "--overwrite" in assert_rejected(rsic, "timm/tiny", output)
    assert not hub.requests
    assert rsic("convert", "timm/tiny", output, "--overwrite")[0] == 0
    assert rsic("convert", "timm/tiny", output)[0] == 0
    assert load_pretrained(str(output)).variant == "resnet18"


@pytest.mark.parametrize("source", ["~/repository", "~/repository/model.safetensors", "~/link"])
@pytest.mark.parametrize(
    "output", ["model.safetensors", "../link/model.safetensors", "config.json"]
)
def test_source_is_never_replaced(hub, rsic, tmp_path, monkeypatch, source, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to(hub.directory)
    assert "destroy an input" in assert_rejected(
        rsic, source, hub.directory / output, "--overwrite"
    )


def test_converted_source_is_never_replaced(hub, rsic):
    path = hub.directory / "model.safetensors"
    load_pretrained("timm/tiny").save(path)
    assert "destroy an input" in assert_rejected(rsic, hub.directory, path)


@pytest.mark.parametrize(
    "name", ["backbone.safetensors", "scenes/dataset.json", "checkpoints/best/00000095/seal.json"]
)
def test_run_files_are_never_replaced(hub, rsic, tmp_path, name):
    run_directory = shutil.copytree(FIXTURE_DIRECTORY / "run", tmp_path / "run")
    assert_rejected(rsic, "timm/tiny", run_directory / name, "--overwrite")
    assert not hub.requests

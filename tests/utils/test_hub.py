from pathlib import Path

import pytest

from rsic_jax.utils.hub import is_hub_id, resolve_source

HUB_ID = "timm/resnet50.a1_in1k"


@pytest.mark.parametrize(
    "source", ["runs/typo", "a/b.pth", "a/b.safetensors", "./a/b", "a/b/c", "a"]
)
def test_paths_are_not_hub_ids(source):
    assert not is_hub_id(source)
    assert resolve_source(source) == str(Path(source).absolute())


def test_hub_id_is_independent_of_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("timm").mkdir()
    assert resolve_source(HUB_ID) == HUB_ID
    assert resolve_source(Path(HUB_ID)) == str(tmp_path / HUB_ID)
    Path(HUB_ID).mkdir()
    assert is_hub_id(HUB_ID)
    assert resolve_source(HUB_ID) == str(tmp_path / HUB_ID)

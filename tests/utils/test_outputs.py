import json
import os
from pathlib import Path

import pytest

from rsic_jax import UserError
from rsic_jax.utils.outputs import OutputKind, check_output

KIND = OutputKind("a test output", lambda path: json.loads(path.read_bytes()) == "output")


@pytest.fixture(autouse=True)
def create_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in Path(), Path("run"):
        directory.mkdir(exist_ok=True)
        (directory / "earlier").write_text('"output"')
        (directory / "unrelated").write_bytes(b"\xff not JSON")


@pytest.mark.parametrize("name", ["new", "earlier", "run/new", "run/earlier"])
def test_new_files_and_earlier_outputs_are_accepted(name):
    assert check_output(Path(name), kind=KIND, inputs=[Path("run")], overwrite=False) is None


def test_unrelated_file_requires_overwrite():
    with pytest.raises(UserError, match=r"is not a test output.*`overwrite`"):
        check_output(Path("unrelated"), kind=KIND, inputs=[], overwrite=False)
    check_output(Path("unrelated"), kind=KIND, inputs=[Path("missing")], overwrite=True)


@pytest.mark.parametrize("name", ["earlier", "run/../earlier", "symbolic", "hard", "run/unrelated"])
def test_input_is_rejected_even_with_overwrite(name):
    Path("symbolic").symlink_to("earlier")
    Path("hard").hardlink_to("earlier")
    with pytest.raises(UserError, match="destroy an input"):
        check_output(Path(name), kind=KIND, inputs=[Path("earlier"), Path("run")], overwrite=True)


@pytest.mark.parametrize("name", ["run", os.devnull])
def test_directories_and_devices_are_rejected(name):
    with pytest.raises(UserError, match="regular file"):
        check_output(Path(name), kind=KIND, inputs=[], overwrite=True)

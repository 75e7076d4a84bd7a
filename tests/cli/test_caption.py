import csv
import io
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image

from rsic_jax import Captioner


@pytest.fixture
def run_caption(rsic, tiny_run, captioner, tmp_path, monkeypatch):
    """Returns a function that runs `rsic caption` in `tmp_path` with the compiled `captioner`."""
    monkeypatch.setattr(Captioner, "load", lambda *args, **kwargs: captioner)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiles/more").mkdir(parents=True)
    for index, name in enumerate(
        ["tiles/a.png", "tiles/more/A.PNG", "tiles/.hidden.png", "=1.png"]
    ):
        shutil.copy(tiny_run / f"scenes/images/000{index}.png", name)
    return lambda *args: rsic("caption", f"--model={tiny_run}", *args)


def test_every_format_has_the_same_captions(run_caption, captioner):
    paths = ["tiles/a.png", "tiles/more/A.PNG", "=1.png"]
    expected_captions = captioner.caption(paths)
    text_output, jsonl_output, csv_output = (
        run_caption("tiles", "=1.png", "--alternatives=1", f"--format={name}")[1]
        for name in ("text", "jsonl", "csv")
    )
    records = [json.loads(line) for line in jsonl_output.splitlines()]
    rows = list(csv.DictReader(io.StringIO(csv_output)))
    for path, expected, record, row in zip(paths, expected_captions, records, rows, strict=True):
        assert f"{path}: {expected.text} (confidence" in text_output
        assert record.items() >= {"image": path, **expected.to_record()}.items()
        assert (row["caption"], row["unfamiliar"]) == (expected.text, str(expected.unfamiliar))
        assert row["caption_2"] == record["alternatives"][0]["caption"]
    assert rows[-1]["image"] == "'=1.png"


def test_corrupt_file_is_reported_and_skipped(run_caption, tmp_path):
    (tmp_path / "tiles/corrupt.jpg").write_bytes(b"\xff\xd8\xff")
    status, output, errors = run_caption("tiles")
    assert status == 1
    assert len(output.splitlines()) == 2
    assert "tiles/corrupt.jpg" in errors


def test_duplicate_filenames_get_distinct_figures(run_caption, tmp_path):
    assert run_caption("tiles", "--attention=figures")[0] == 0
    names = {path.name for path in (tmp_path / "figures").iterdir()}
    assert names == {"a.attention.png", "A-2.attention.png"}


def test_figures_replace_only_earlier_figures(run_caption, tmp_path):
    for _ in range(2):
        status, output, _ = run_caption("tiles", "--attention=tiles")
        assert (status, len(output.splitlines())) == (0, 2)
    figure_path = tmp_path / "tiles/a.attention.png"
    assert (
        "destroy an input"
        in run_caption("tiles", figure_path, "--attention=tiles", "--overwrite")[2]
    )
    shutil.copy("=1.png", figure_path)
    assert "is not an attention figure" in run_caption("tiles", "--attention=tiles")[2]
    assert figure_path.read_bytes() == (tmp_path / "=1.png").read_bytes()


def test_large_image_warning_suggests_map(run_caption):
    Image.new("RGB", (500, 500)).save("large.png")
    assert "rsic map" in run_caption("large.png")[2]


def test_cli_module_does_not_import_jax_numpy_or_pillow():
    code = "import sys, rsic_jax.cli.main; print({'jax', 'numpy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

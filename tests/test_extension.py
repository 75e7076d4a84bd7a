"""The custom backbone and decoder from docs/architecture.md, through the commands shown there."""

import json
import re
import shlex

import pytest

from rsic_jax.model.backbones import BACKBONES, register_backbone
from rsic_jax.model.decoders import DECODERS, register_decoder
from tests.support import ROOT

SECTION = (ROOT / "docs/architecture.md").read_text().split("## Adding a backbone")[1]
[CONFIG_SOURCE, COMMANDS, *_] = re.findall(r"```\w+\n(.*?)```", SECTION, re.DOTALL)
SMALL_RUN_FLAGS = [
    "--config.data.generated=70",
    "--config.data.image_size=32",
    "--config.model.frozen_stages=3",
    "--config.model.gist=True",
    "--config.train.epochs=3",
]


def unregister_custom_modules():
    BACKBONES.pop("small", None)
    DECODERS.pop("gru", None)


@pytest.fixture
def custom_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.py").write_text(CONFIG_SOURCE)
    yield
    unregister_custom_modules()


def test_documented_example_trains_scores_and_captions(custom_config, rsic, tmp_path):
    train, evaluate, caption = (shlex.split(line)[1:] for line in COMMANDS.splitlines())
    export = ["export", "--extension=custom.py", "--workdir=runs/custom", "model.safetensors"]
    outputs = []
    for command in [*train, *SMALL_RUN_FLAGS], [*evaluate, "--no-meteor"], export, caption:
        status, output, errors = rsic(*command)
        assert status == 0, errors
        outputs.append(output)
        unregister_custom_modules()  # as in a new process
    assert "CIDEr-D" in outputs[1]
    assert re.search(r"0001\.png: [a-z]", outputs[3])
    records = map(json.loads, (tmp_path / "runs/custom/log.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if record["kind"] == "train"]
    assert losses[-1] < losses[0] - 0.3

    status, _, errors = rsic("caption", "--model=model.safetensors", caption[-1])
    assert status == 1
    assert re.search("backbone='small', which is not registered.*--extension", errors)
    assert rsic("caption", "--model=model.safetensors", caption[1], caption[-1])[1] == outputs[3]


def test_builtin_entries_cannot_be_replaced():
    with pytest.raises(ValueError, match="built-in backbone"):
        register_backbone(BACKBONES["resnet50"])
    with pytest.raises(ValueError, match="built-in decoder"):
        register_decoder("stacked_lstm", DECODERS["stacked_lstm"])

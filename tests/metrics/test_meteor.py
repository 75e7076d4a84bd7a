import os

import numpy as np
import pytest

from rsic_jax.metrics import meteor
from rsic_jax.metrics.meteor import MeteorUnavailableError, compute_meteor_statistics
from rsic_jax.metrics.scores import compute_weighted_scores
from rsic_jax.text.tokenizer import tokenize
from tests.metrics.coco import needs_java

REFERENCES = [
    ["a big road near an automobile", "a street with cars"],
    ["two planes stand at the gate"],
    ["a café beside the lake", "a lake"],
    ["a lot of trees ||| in a forest"],
]
SYSTEMS = [
    ["the large roads near cars", "two planes stand at the gate", "", "many trees\nin ||| woods"],
    ["cars on a street", "an airplane", "a café by a lake", "a forest"],
    ["", "", "", ""],
]
PYCOCOEVALCAP_SCORES = [30.3594849, 18.4285994, 0.0]  # recorded, to avoid a second Java startup


def compute_meteor_scores():
    statistics = compute_meteor_statistics(
        [list(map(tokenize, captions)) for captions in SYSTEMS],
        [list(map(tokenize, image)) for image in REFERENCES],
    )
    return [compute_weighted_scores([x], np.ones(len(REFERENCES)))["METEOR"] for x in statistics]


@pytest.fixture
def install_fake_java(tmp_path, monkeypatch):
    def install_script(script):
        java = tmp_path / "java"
        java.write_text(f"#!/bin/sh\n{script}\n")
        java.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install_script


@needs_java
def test_scores_match_pycocoevalcap_in_a_decimal_comma_locale(monkeypatch):
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-Duser.language=de -Duser.country=DE")
    monkeypatch.setenv("LC_ALL", "C")
    assert compute_meteor_scores() == pytest.approx(PYCOCOEVALCAP_SCORES, abs=1e-6)


def test_missing_java_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MeteorUnavailableError, match="needs Java"):
        compute_meteor_scores()


@pytest.mark.parametrize(
    ("script", "reason"), [("echo no heap >&2; exit 1", "no heap"), ("echo 1 2", "1 2")]
)
def test_java_failure_includes_its_output(install_fake_java, script, reason):
    install_fake_java(script)
    with pytest.raises(MeteorUnavailableError, match=reason):
        compute_meteor_scores()


def test_java_is_killed_after_the_timeout(install_fake_java, tmp_path, monkeypatch):
    install_fake_java(f"echo $$ > '{tmp_path}/pid'; exec sleep 60")
    monkeypatch.setattr(meteor, "STARTUP_TIMEOUT_SECONDS", 0.5)
    with pytest.raises(MeteorUnavailableError, match="timed out"):
        compute_meteor_scores()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)

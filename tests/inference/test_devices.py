import json
import os
import subprocess
import sys

import pytest

from tests.support import PROCESS_TIMEOUT_SECONDS


def test_two_devices_give_the_captions_of_one(tiny_run, captioner):
    paths = sorted(tiny_run.glob("scenes/images/*.png"))[:11]
    code = "from rsic_jax.cli.main import run_cli; run_cli()"
    output = subprocess.check_output(
        [sys.executable, "-c", code, "caption", f"--model={tiny_run}", "--format=jsonl", *paths],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
        timeout=PROCESS_TIMEOUT_SECONDS,
    )
    for line, expected in zip(output.splitlines(), captioner.stream(paths), strict=True):
        record = json.loads(line)
        assert record["caption"] == expected.text
        assert record["confidence"] == pytest.approx(expected.confidence, abs=2e-3)

"""Training with special paths, unusable caches, and signals during setup."""

import signal
import socket
import time

import pytest

from rsic_jax.config import load_config
from rsic_jax.storage.run import Run
from tests.support import TINY_CONFIG_FLAG, assert_same_run, start_training, wait_for_exit


def test_special_paths_train_resume_and_caption(rsic, tiny_run, tmp_path, monkeypatch):
    directory = tmp_path / "a[1] **?#%20{é}\\"
    workdir = directory / "run[1]"
    monkeypatch.setenv("RSIC_CACHE", str(directory / "cache"))
    pause_flag = "--config.train.pause_at_step=7"
    assert rsic("train", TINY_CONFIG_FLAG, f"--workdir={workdir}", pause_flag)[0] == 0
    status, _, errors = rsic("train", TINY_CONFIG_FLAG, f"--workdir={workdir}")
    assert (status, "from step 7" in errors) == (0, True)
    assert_same_run(workdir, tiny_run)
    [events_path] = (workdir / "tensorboard").iterdir()
    assert events_path.read_bytes().count(b"train/loss") == 20
    assert rsic("caption", f"--model={workdir}", workdir / "scenes/images/0001.png")[0] == 0


def test_training_runs_without_a_writable_cache(rsic, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # permission bits would not stop root
    monkeypatch.setenv("RSIC_CACHE", str(tmp_path / "file/cache"))
    flags = f"--workdir={tmp_path / 'run'}", "--config.train.pause_at_step=1"
    status, _, errors = rsic("train", TINY_CONFIG_FLAG, *flags)
    assert status == 0
    assert "prepared in a temporary directory" in errors
    assert "The backbone will run at every step" in errors


@pytest.mark.parametrize(
    "name", ["demo", "ucm", "ucm_cpu", "sydney", "sydney_cpu", "rsicd", "nwpu"]
)
def test_no_config_filters_images(name):
    assert load_config(name).data.min_agreement == 0


def test_resumed_run_keeps_its_min_agreement(rsic, run_copy):
    metadata = Run(run_copy).read_metadata()
    metadata.config.data.min_agreement = 0.02
    Run(run_copy).write_metadata(metadata)
    assert rsic("train", TINY_CONFIG_FLAG, f"--workdir={run_copy}")[0] == 0
    assert Run(run_copy).read_metadata().config.data.min_agreement == 0.02
    assert (
        rsic("train", TINY_CONFIG_FLAG, f"--workdir={run_copy}", "--config.data.min_agreement=0.5")[
            0
        ]
        == 1
    )


def test_sigterm_stops_hosts_during_setup(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = f"--config.hosts.coordinator=127.0.0.1:{port}", "--config.hosts.count=2"
    processes = [
        start_training(tmp_path / "run", *flags, f"--config.hosts.index={index}")
        for index in (0, 1)
    ]
    try:
        while not (tmp_path / "run/run.json").exists():  # written once both have connected
            assert all(process.poll() is None for process in processes)
            time.sleep(0.01)
        for process in reversed(processes):
            process.terminate()
        for process in processes:
            wait_for_exit(process, expected_status=-signal.SIGTERM)
    finally:
        for process in processes:
            process.kill()

"""Resuming after signals, corruption and full disks. benchmarks/kills.py is the stress test."""

import errno
import json
import shutil
import signal
import time

import numpy as np
import orbax.checkpoint as ocp
import pytest
from PIL import Image
from tensorboardX.event_file_writer import EventsWriter

from rsic_jax.storage.run import Run
from rsic_jax.training.compiled_step import CompiledTrainStep
from tests.support import (
    TINY_CONFIG_FLAG,
    assert_same_run,
    read_log_records,
    start_training,
    wait_for_exit,
)


@pytest.fixture
def resume_run(rsic, run_copy):
    def run_train_command(*flags):
        status, _, errors = rsic("train", TINY_CONFIG_FLAG, f"--workdir={run_copy}", *flags)
        return status, errors

    return run_train_command


def send_signal_when(process, condition, signal_number):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.send_signal(signal_number)


def test_resume_after_signal_is_bit_identical(tiny_run, tmp_path):
    workdir, cache = tmp_path / "run", tmp_path / "cache"
    run = Run(workdir)
    interruptions = [
        (lambda: any(cache.glob("data/*.tmp/*")), signal.SIGKILL),  # preparing the data
        (lambda: len(run.read_log()) >= 2, signal.SIGTERM),  # in a step
        (lambda: run.latest.get_path(10).exists(), signal.SIGKILL),  # writing a checkpoint
    ]
    for condition, signal_number in interruptions:
        process = start_training(workdir, RSIC_CACHE=str(cache))
        send_signal_when(process, condition, signal_number)
        errors = wait_for_exit(
            process, expected_status=75 if signal_number == signal.SIGTERM else -signal_number
        )
        assert ("Saved at step" in errors) == (signal_number == signal.SIGTERM)
    for path in cache.glob("features/*.features"):  # simulates SIGKILL during caching
        path.write_bytes(path.read_bytes()[:1001])
    wait_for_exit(start_training(workdir, RSIC_CACHE=str(cache)))
    assert_same_run(workdir, tiny_run)


def test_corrupt_checkpoint_is_skipped_and_recreated(resume_run, run_copy, tiny_run):
    files = filter(lambda path: path.is_file(), Run(run_copy).latest.get_path(20).rglob("d/*"))
    largest_path = max(files, key=lambda path: path.stat().st_size)
    contents = bytearray(largest_path.read_bytes())
    contents[len(contents) // 2] ^= 1
    largest_path.write_bytes(contents)
    status, errors = resume_run("--config.train.save_minutes=1e-9")
    assert status == 0
    assert f"corrupt checkpoint {Run(run_copy).latest.get_path(20)}" in errors
    assert "Resuming from step 15" in errors
    assert Run(run_copy).latest.list_steps() == [20, 19]  # step 19 is a periodic save
    assert_same_run(run_copy, tiny_run)


def test_run_resumes_after_checkpoint_fills_disk(resume_run, run_copy, monkeypatch):
    def raise_disk_full(self, path, *args, **kwargs):
        path.mkdir(parents=True)
        raise ValueError("RESOURCE_EXHAUSTED: Failed writing: No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(ocp.Checkpointer, "save", raise_disk_full)
        status, errors = resume_run("--config.train.epochs=5")
    assert status == 1
    assert "the disk is full" in errors
    assert Run(run_copy).latest.find_latest_valid()[0] == 20

    assert resume_run("--config.train.epochs=5")[0] == 0
    assert [record["step"] for record in read_log_records(run_copy, "train")] == list(range(1, 26))


def test_consecutive_nonfinite_steps_stop_training(resume_run, run_copy, monkeypatch):
    monkeypatch.setattr(CompiledTrainStep, "compile_executables", lambda *_: None)
    metrics = {"loss": np.float32("inf"), "finite": np.False_}
    monkeypatch.setattr(CompiledTrainStep, "__call__", lambda self, state, *_: (state, metrics))
    status, errors = resume_run("--config.train.epochs=9")
    assert status == 1
    assert "stopped at step 30" in errors
    assert "since step 21" in errors


def test_changed_settings_are_rejected_and_listed(resume_run, run_copy, tiny_run):
    status, errors = resume_run("--config.model.hidden=16", "--config.seed=3")
    assert status == 1
    assert "config.model.hidden was 8 and is 16" in errors
    assert "config.seed was 0 and is 3" in errors
    assert_same_run(run_copy, tiny_run)


def test_changed_data_is_rejected_and_listed(resume_run, run_copy):
    Image.new("RGB", (32, 32)).save(run_copy / "scenes/images/0003.png")
    document = json.loads((run_copy / "scenes/dataset.json").read_text())
    document["images"][1]["sentences"][0]["raw"] = "a zebra"
    (run_copy / "scenes/dataset.json").write_text(json.dumps(document))
    status, errors = resume_run()
    assert status == 1
    for change in ("0003.png is another image", "0001.png has other captions", "such as 'zebra'"):
        assert change in errors


def test_locked_run_is_rejected(resume_run, run_copy):
    with Run(run_copy).acquire_lock():
        status, errors = resume_run()
    assert status == 1
    assert "Another process is training" in errors


def test_run_with_only_best_checkpoint_is_not_overwritten(resume_run, run_copy):
    shutil.rmtree(run_copy / "checkpoints/latest")
    status, errors = resume_run()
    assert status == 1
    assert "init_from" in errors
    assert Run(run_copy).read_model().ood_detector


def test_unrelated_directory_is_not_modified(rsic, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    status, _, errors = rsic("train", TINY_CONFIG_FLAG, f"--workdir={tmp_path}")
    assert status == 1
    assert "is not a run" in errors
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.json", "{}")]


def test_corrupt_best_checkpoint_is_replaced_by_latest(resume_run, run_copy):
    run = Run(run_copy)
    run.latest.commit_checkpoint(
        20, run.latest.read_metadata(20) | {"best_step": 15, "best_score": 999.0}
    )
    shutil.rmtree(run.best.get_path(run.best.list_steps()[0]) / "arrays/d")
    status, errors = resume_run()
    assert status == 0
    assert "The latest one replaces it" in errors
    assert run.best.find_latest_valid() == (
        20,
        {"CIDEr-D": read_log_records(run_copy)[-1]["CIDEr-D"]},
    )


def test_truncated_log_is_repaired(resume_run, run_copy):
    log_path = run_copy / "log.jsonl"
    log_path.write_bytes(log_path.read_bytes()[:-30])
    assert resume_run("--config.train.epochs=5", "--config.train.pause_at_step=22")[0] == 0
    assert [record["step"] for record in read_log_records(run_copy, "train")] == list(range(1, 23))


def test_pause_step_is_skipped_on_resume(resume_run, run_copy):
    for last_step in 22, 25:
        assert resume_run("--config.train.epochs=5", "--config.train.pause_at_step=22")[0] == 0
        steps = [record["step"] for record in read_log_records(run_copy, "train")]
        assert steps == list(range(1, last_step + 1))


def test_epoch_count_below_progress_is_rejected(resume_run, run_copy):
    status, errors = resume_run("--config.train.epochs=2")
    assert status == 1
    assert "has reached epoch 4" in errors
    assert Run(run_copy).read_metadata().config.train.epochs == 4


def test_full_disk_during_logging_is_reported(resume_run, monkeypatch):
    def raise_disk_full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(EventsWriter, "write_event", raise_disk_full)
    status, errors = resume_run()
    assert status == 1
    assert "is full. Earlier checkpoints are intact" in errors


def test_moved_init_from_path_is_accepted(resume_run, run_copy):
    metadata = Run(run_copy).read_metadata()
    metadata.config.train.init_from = "/before/base"
    Run(run_copy).write_metadata(metadata)
    assert resume_run("--config.train.init_from=/after/base")[0] == 0
    assert resume_run("--config.train.init_from=/after/other")[0] == 1

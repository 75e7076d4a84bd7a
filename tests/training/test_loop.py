"""Checkpoints that skip epochs or lag behind the steps, and the automatic micro-batch size."""

import shutil
import threading

import jax
import numpy as np
import pytest

from rsic_jax.storage.checkpoints import CheckpointStore
from rsic_jax.storage.run import Run
from rsic_jax.training import checkpointing
from rsic_jax.training.compiled_step import CompiledTrainStep
from rsic_jax.training.validation import Validator
from tests.support import TINY_CONFIG_FLAG, assert_same_run

TIMEOUT_SECONDS = 60


@pytest.fixture
def run_training(rsic, tmp_path):
    return lambda *flags: rsic("train", TINY_CONFIG_FLAG, f"--workdir={tmp_path / 'run'}", *flags)


def test_skipped_epoch_saves_give_the_same_run(run_training, tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointing, "MAX_BYTES_PER_SECOND", 1)
    assert run_training()[0] == 0
    assert Run(tmp_path / "run").latest.list_steps() == [20, 5]
    assert_same_run(tmp_path / "run", tiny_run)


def test_best_variables_of_an_unsaved_epoch_are_kept(run_training, tmp_path, monkeypatch):
    scores = iter([1.0, 9.0, 2.0, 1.0, 9.0])
    monkeypatch.setattr(
        Validator, "compute_scores", lambda *_: {"BLEU-4": 0.0, "CIDEr-D": next(scores)}
    )
    monkeypatch.setattr(checkpointing, "MAX_BYTES_PER_SECOND", 1)
    run, reference_run = Run(tmp_path / "run"), Run(tmp_path / "reference")
    assert run_training("--config.train.pause_at_step=17")[0] == 0
    assert (
        run_training("--config.train.pause_at_step=11", f"--workdir={reference_run.directory}")[0]
        == 0
    )
    assert (run.latest.list_steps(), run.best.list_steps()) == ([17, 5], [10])
    jax.tree.map(
        np.testing.assert_array_equal, run.best.read_arrays(10), reference_run.best.read_arrays(10)
    )


def test_steps_continue_during_a_write(run_training, tiny_run, tmp_path, monkeypatch):
    has_advanced, write_arrays, run_step = (
        threading.Event(),
        CheckpointStore.write_arrays,
        CompiledTrainStep.__call__,
    )

    def write_after_step_8(*args):
        assert has_advanced.wait(TIMEOUT_SECONDS)
        write_arrays(*args)

    def run_and_signal_step(self, state, batch, progress):
        if progress.step == 8:
            has_advanced.set()
        return run_step(self, state, batch, progress)

    monkeypatch.setattr(CheckpointStore, "write_arrays", write_after_step_8)
    monkeypatch.setattr(CompiledTrainStep, "__call__", run_and_signal_step)
    assert run_training("--config.train.pause_at_step=9")[0] == 0
    monkeypatch.undo()
    shutil.rmtree(Run(tmp_path / "run").latest.get_path(9))
    assert run_training()[0] == 0  # from step 5, whose write overlapped steps 6 to 8
    assert_same_run(tmp_path / "run", tiny_run)


def test_largest_micro_batch_that_fits_is_recorded(run_training, tmp_path, monkeypatch):
    compile_executables = CompiledTrainStep.compile_executables

    def compile_at_most_3_images(self, *args):
        if self.sharding_plan.per_device_batch_size > 3:
            raise MemoryError("a step needs 99.0 GB")
        compile_executables(self, *args)

    monkeypatch.setattr(CompiledTrainStep, "compile_executables", compile_at_most_3_images)
    flags = "--config.train.pause_at_step=1", "--config.train.self_critical=0"
    status, _, errors = run_training(*flags)
    assert (status, "Lower config.train.images_per_device" in errors) == (1, True)
    assert run_training(*flags, "--config.train.images_per_device=0")[0] == 0
    assert Run(tmp_path / "run").read_metadata().config.train.images_per_device == 3

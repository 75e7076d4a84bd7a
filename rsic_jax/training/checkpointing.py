"""Saves the training state in the background, in an order that a kill at any time leaves usable."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rsic_jax.model.caption_model import Variables
from rsic_jax.storage.checkpoints import CheckpointStore
from rsic_jax.storage.run import Run
from rsic_jax.training.hosts import is_primary_host, synchronize_hosts
from rsic_jax.training.optimizer import deserialize_opt_state, serialize_opt_state
from rsic_jax.training.schedule import Progress
from rsic_jax.training.sharding import ShardingPlan
from rsic_jax.training.step import TrainState
from rsic_jax.utils.errors import UserError

# Keys in a checkpoint's metadata, and the `Progress` fields that they hold.
_METADATA_KEY_TO_FIELD = {
    "step": "step",
    "validated_step": "validated_step",
    "best_step": "best_step",
    "best_score": "best_score",
    "stale_epochs": "epochs_without_improvement",
    "decay": "plateau_scale",
    "failed_steps": "nonfinite_step_count",
    "log_bytes": "log_size",
}
_VARIABLES_KEY, _OPT_STATE_KEY, _EMA_KEY = "variables", "optimiser", "average"
# Epoch ends are saved only up to this average rate: once a minute for the paper's 1.2 GB state.
MAX_BYTES_PER_SECOND = 20e6

log = logging.getLogger(__name__)


@jax.jit
def copy_variables(variables: Variables) -> Variables:
    """Copies on the devices, because the next step overwrites its donated input."""
    return jax.tree.map(jnp.copy, variables)


class CheckpointWriter:
    """Copies the state to the primary host, whose background thread then writes it.

    Every host must call `save_checkpoint` and `wait_until_saved` together.

    Attributes:
        unsaved_best: The variables of `Progress.best_step`, until a checkpoint includes them.
    """

    def __init__(self, run: Run, sharding_plan: ShardingPlan) -> None:
        self._run, self._sharding_plan = run, sharding_plan
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending_write: Future | None = None
        self._last_save_time = time.monotonic()
        self.unsaved_best: Variables | None = None

    @property
    def seconds_since_save(self) -> float:
        return time.monotonic() - self._last_save_time

    @property
    def has_failed(self) -> bool:
        """Whether `wait_until_saved` would raise an error at once."""
        write = self._pending_write
        return bool(write and write.done() and write.exception())

    def is_epoch_save_due(self, state: TrainState) -> bool:
        state_bytes = sum(x.nbytes for x in jax.tree.leaves(state))
        return self.seconds_since_save >= state_bytes / MAX_BYTES_PER_SECOND

    def save_checkpoint(self, state: TrainState, progress: Progress) -> None:
        """Blocks only for the previous write, if it is unfinished, and for the copy to the host."""
        self.wait_until_saved()
        state = self._sharding_plan.gather_to_host(state)
        best = self.unsaved_best
        if best is not None:
            is_current = progress.best_step == progress.step
            best = state.eval_variables if is_current else self._sharding_plan.gather_to_host(best)
        if is_primary_host():
            write = self._executor.submit(
                _write_checkpoints, self._run, state, replace(progress), best
            )
            self._pending_write = write
        self.unsaved_best, self._last_save_time = None, time.monotonic()

    def wait_until_saved(self) -> None:
        """Raises `UserError` or `OSError` if the pending write fails."""
        write, self._pending_write = self._pending_write, None
        with synchronize_hosts():
            if write:
                write.result()

    def close(self) -> None:
        """Completes the pending write, so that the run's lock can be released."""
        self._executor.shutdown()


def _write_checkpoints(
    run: Run, state: TrainState, progress: Progress, best: Variables | None
) -> None:
    """A committed latest checkpoint never refers to best variables that would be lost by a kill.

    Those of an earlier step are written before it. Those of the same step are part of it.
    """
    if best is not None and progress.best_step < progress.step:
        _write_best_checkpoint(run, best, progress)
    arrays = {_VARIABLES_KEY: state.variables, _OPT_STATE_KEY: serialize_opt_state(state.opt_state)}
    if state.ema_variables:
        arrays[_EMA_KEY] = state.ema_variables
    metadata = {key: getattr(progress, field) for key, field in _METADATA_KEY_TO_FIELD.items()}
    # The arrays exist if this step was also saved before its validation.
    has_arrays = run.latest.read_metadata(progress.step) is not None
    _write_checkpoint(run.latest, progress.step, arrays, metadata, has_arrays=has_arrays)
    if best is not None and progress.best_step == progress.step:
        _write_best_checkpoint(run, best, progress)


def recreate_best_checkpoint(run: Run, state: TrainState, progress: Progress) -> None:
    """Writes the best checkpoint from a restored `state` of the same step, unless it is valid."""
    if progress.step and progress.step == progress.best_step:
        _write_best_checkpoint(run, state.eval_variables, progress)


def _write_best_checkpoint(run: Run, variables: Variables, progress: Progress) -> None:
    metadata = {"CIDEr-D": progress.best_score}
    # The scores are compared because steps repeated after a corrupt checkpoint may differ.
    has_arrays = run.best.read_metadata(progress.best_step) == metadata
    _write_checkpoint(run.best, progress.best_step, variables, metadata, has_arrays=has_arrays)


def _write_checkpoint(
    store: CheckpointStore, step: int, arrays: dict, metadata: dict[str, Any], *, has_arrays: bool
) -> None:
    if not has_arrays:
        store.write_arrays(step, arrays)
    store.commit_checkpoint(step, metadata)


def restore_checkpoint(
    run: Run, optimizer: optax.GradientTransformation
) -> tuple[TrainState, Progress]:
    """Returns the latest valid state, as NumPy arrays.

    Raises:
        UserError: If the run has no valid checkpoint of its training state.
    """
    if not (latest := run.latest.find_latest_valid()):
        raise UserError(
            f"{run.latest.directory} is empty, so the run cannot resume. To continue from its best "
            f"weights, use another `workdir` with config.train.init_from={run.directory}."
        )
    step, metadata = latest
    progress = Progress(**{field: metadata[key] for key, field in _METADATA_KEY_TO_FIELD.items()})
    needs_earlier_best = progress.best_step not in (0, step)
    if needs_earlier_best and not any(map(run.best.read_metadata, run.best.list_steps())):
        log.warning("The best checkpoint is corrupt or missing. The latest one replaces it.")
        scores = {record["step"]: record.get("CIDEr-D") for record in run.read_log()}
        progress.best_step, progress.best_score = step, scores.get(step) or Progress.best_score
    arrays = run.latest.read_arrays(step)
    opt_state = deserialize_opt_state(optimizer, arrays[_OPT_STATE_KEY])
    return TrainState(arrays[_VARIABLES_KEY], opt_state, arrays.get(_EMA_KEY)), progress

"""The run's progress, and the hyperparameters and decisions that follow from it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import optax
from ml_collections import ConfigDict

from rsic_jax.config.base import count_cross_entropy_epochs

WARMUP_FRACTION = 0.15  # of a one-cycle schedule


@dataclass
class Progress:
    """The training state that is not arrays. Every checkpoint stores it.

    Attributes:
        step: Number of completed steps.
        validated_step: The step of the last validation.
        best_step: The step of the best validation, or 0 before the first.
        best_score: Its CIDEr-D.
        epochs_without_improvement: Validations since then.
        plateau_scale: The plateau schedule's multiplier for the learning rates.
        nonfinite_step_count: Consecutive steps whose loss or gradient was not finite.
        log_size: Length of the log in bytes.
    """

    step: int = 0
    validated_step: int = 0
    best_step: int = 0
    best_score: float = -1.0
    epochs_without_improvement: int = 0
    plateau_scale: float = 1.0
    nonfinite_step_count: int = 0
    log_size: int = 0


@dataclass(frozen=True)
class Schedule:
    """A cross-entropy phase, then an optional self-critical one. Both scale with `epochs`."""

    train_config: ConfigDict
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return self.train_config.epochs * self.steps_per_epoch

    @property
    def first_self_critical_step(self) -> int:
        return count_cross_entropy_epochs(self.train_config) * self.steps_per_epoch

    def is_self_critical(self, step: int) -> bool:
        return step >= self.first_self_critical_step

    def get_learning_rate_scale(self, progress: Progress) -> float:
        if self.train_config.schedule == "plateau" and not self.is_self_critical(progress.step):
            return progress.plateau_scale
        return float(self._one_cycle_scales[progress.step])

    def get_sampling_probability(self, step: int) -> float:
        """Rises linearly over the cross-entropy phase."""
        phase_fraction = min(1, step / max(1, self.first_self_critical_step))
        return self.train_config.scheduled_sampling * phase_fraction

    def get_ema_step_size(self, step: int) -> float:
        """The time constant is at most a quarter of `step`, so that the initial weights decay."""
        time_constant = min(self.train_config.average * self.total_steps, step / 4)
        return 1 / max(1, time_constant)

    def get_epoch(self, step: int) -> int:
        """Returns the one-based epoch of a one-based step."""
        return (step - 1) // self.steps_per_epoch + 1

    def depends_on_next_score(self, progress: Progress) -> bool:
        """Whether a score without improvement would decay the learning rates or stop the run."""
        config, epoch_count = self.train_config, progress.epochs_without_improvement + 1
        return epoch_count % config.decay_patience == 0 or 0 < config.stop_patience <= epoch_count

    def record_score(self, progress: Progress, step: int, score: float) -> None:
        """Updates `progress` with the validation CIDEr-D at `step`."""
        progress.validated_step = step
        if score > progress.best_score or self.train_config.keep_last:
            progress.best_step, progress.best_score = step, score
            progress.epochs_without_improvement = 0
            return
        progress.epochs_without_improvement += 1
        if progress.epochs_without_improvement % self.train_config.decay_patience == 0:
            progress.plateau_scale *= self.train_config.decay_factor

    def needs_validation(self, progress: Progress) -> bool:
        return progress.step % self.steps_per_epoch == 0 and progress.validated_step < progress.step

    def is_finished(self, progress: Progress) -> bool:
        """A run with a self-critical phase never stops early, because it would skip that phase."""
        config = self.train_config
        has_plateaued = 0 < config.stop_patience <= progress.epochs_without_improvement
        stops_early = has_plateaued and not config.self_critical
        is_complete = progress.step >= self.total_steps
        return (stops_early or is_complete) and not self.needs_validation(progress)

    @cached_property
    def _one_cycle_scales(self) -> np.ndarray:
        """One cycle per phase, tabulated so that a lookup does not wait for a device."""
        boundary, self_critical_peak = (
            self.first_self_critical_step,
            self.train_config.self_critical_rate,
        )
        cross_entropy_scales = _tabulate_one_cycle(boundary, peak=1.0)
        self_critical_scales = _tabulate_one_cycle(self.total_steps - boundary, self_critical_peak)
        return np.concatenate([cross_entropy_scales, self_critical_scales])


def _tabulate_one_cycle(step_count: int, peak: float) -> np.ndarray:
    """Evaluates linear warmup and cosine decay at the middle of each step, so that none is 0."""
    # The schedule's unit of time is the full cycle.
    schedule = optax.warmup_cosine_decay_schedule(
        init_value=0.0,
        peak_value=peak,
        warmup_steps=WARMUP_FRACTION,  # type: ignore[arg-type]
        decay_steps=1,
    )
    return np.asarray(schedule((np.arange(step_count) + 0.5) / max(1, step_count)))

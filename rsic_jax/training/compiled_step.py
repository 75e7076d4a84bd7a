"""Compiles the train step for the devices ahead of time, and calls it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from rsic_jax.data.pipeline import EncodedCaptions
from rsic_jax.metrics.cider import CiderD
from rsic_jax.model.caption_model import ModelVariables, Variables
from rsic_jax.storage.metadata import ModelMetadata
from rsic_jax.training.loader import IndexedBatch, TrainLoader
from rsic_jax.training.objective import Objective
from rsic_jax.training.schedule import Progress, Schedule
from rsic_jax.training.self_critical import compute_advantages, compute_rewards, sample_captions
from rsic_jax.training.sharding import ShardingPlan
from rsic_jax.training.step import Batch, StepHyperparameters, TrainState, create_train_step
from rsic_jax.utils.prefetch import map_with_prefetch

MAX_MEMORY_FRACTION = 0.85  # the rest is for prefetched batches and copies of the best variables


@dataclass(kw_only=True)
class CompiledTrainStep:
    """The executables of both training phases, and the host's work around each call.

    Attributes:
        frozen: Variables of the frozen backbone stages, on the devices.
        captions: The training split's captions, which self-critical rewards are computed against.
    """

    metadata: ModelMetadata
    optimizer: optax.GradientTransformation
    schedule: Schedule
    sharding_plan: ShardingPlan
    loader: TrainLoader
    frozen: Variables
    captions: EncodedCaptions
    cider: CiderD

    def compile_executables(self, state: TrainState, progress: Progress) -> None:
        """Compiles every batch shape of the remaining steps, so that no step waits for that.

        Raises:
            MemoryError: If a step needs more memory than a device has.
        """
        config, model_config = self.metadata.config.train, self.metadata.model_config
        plan, first_batch = self.sharding_plan, self.loader.load_first_batch()
        hyperparameters = self._get_hyperparameters(progress)

        def compile_step(objective: Objective, caption_count: int, length: int) -> Any:
            # This is pjit: one program, partitioned according to its arguments' shardings.
            step = jax.jit(
                create_train_step(model_config, self.optimizer, objective),
                out_shardings=(plan.get_state_shardings(state), plan.replicated),
                donate_argnums=0,
            )
            token_ids = np.zeros((config.batch_size, caption_count, length), np.int32)
            weights = np.zeros(token_ids.shape[:2], np.float32)
            batch = self.loader.create_batch(first_batch.inputs, token_ids, weights)
            executable = step.lower(state, self.frozen, batch, hyperparameters).compile()
            _check_memory(executable)
            return executable

        if not self.schedule.is_self_critical(progress.step):
            objective = Objective(
                label_smoothing=config.label_smoothing,
                scheduled_sampling=config.scheduled_sampling > 0,
            )
            lengths = self.loader.padded_lengths
            compile_length = partial(compile_step, objective, first_batch.token_ids.shape[2])
            executables = map_with_prefetch(compile_length, lengths)  # XLA releases the GIL
            self._cross_entropy_step_by_length = dict(zip(lengths, executables, strict=True))
        if config.self_critical:
            sample_count, max_length = config.self_critical_samples, self.metadata.max_length
            objective = Objective(self_critical=True)
            self._self_critical_step = compile_step(objective, sample_count, max_length)
            sample = jax.jit(
                partial(
                    sample_captions, model_config, sample_count=sample_count, max_length=max_length
                ),
                out_shardings=plan.replicated,
            )
            variables = ModelVariables(self.frozen, state.variables)
            lowered = sample.lower(variables, first_batch.inputs, hyperparameters.rng_key)
            self._sample_captions = lowered.compile()

    def __call__(
        self, state: TrainState, indexed_batch: IndexedBatch, progress: Progress
    ) -> tuple[TrainState, dict[str, Any]]:
        """Dispatches one step, and returns the new state and the metrics. `state` is donated."""
        hyperparameters, batch = self._get_hyperparameters(progress), indexed_batch.batch
        host_metrics = {"rate_scale": hyperparameters.learning_rate_scale}
        if self.schedule.is_self_critical(progress.step):
            step = self._self_critical_step
            batch, rewards = self._sample_batch(state, indexed_batch, hyperparameters.rng_key)
            host_metrics["reward"] = 100 * rewards.mean()
        else:
            step = self._cross_entropy_step_by_length[batch.token_ids.shape[-1]]
        state, metrics = step(state, self.frozen, batch, hyperparameters)
        return state, metrics | host_metrics

    def _sample_batch(
        self, state: TrainState, indexed_batch: IndexedBatch, rng_key: np.ndarray
    ) -> tuple[Batch, np.ndarray]:
        """Returns the batch with sampled captions weighted by advantage, and their rewards."""
        image_indices, inputs = indexed_batch.image_indices, indexed_batch.batch.inputs
        variables = ModelVariables(self.frozen, state.variables)
        token_ids = np.array(self._sample_captions(variables, inputs, rng_key))
        token_ids = token_ids.reshape(-1, *token_ids.shape[2:])
        references = [self.captions[index] for index in image_indices]
        rewards = compute_rewards(self.cider, token_ids, references)
        weights = self.loader.get_image_weights(image_indices) * compute_advantages(rewards)
        return self.loader.create_batch(inputs, token_ids, weights), rewards

    def _get_hyperparameters(self, progress: Progress) -> StepHyperparameters:
        schedule, step = self.schedule, progress.step
        return StepHyperparameters(
            # Any two 32-bit integers are a valid Threefry key.
            rng_key=np.array([self.metadata.config.seed, step], np.uint32),
            learning_rate_scale=np.float32(schedule.get_learning_rate_scale(progress)),
            sampling_probability=np.float32(schedule.get_sampling_probability(step)),
            ema_step_size=np.float32(schedule.get_ema_step_size(step)),
        )


def _check_memory(executable: Any) -> None:
    device_stats, usage = jax.local_devices()[0].memory_stats(), executable.memory_analysis()
    if not device_stats:  # a CPU reports none
        return
    step_bytes = usage.argument_size_in_bytes + usage.temp_size_in_bytes
    if step_bytes > MAX_MEMORY_FRACTION * device_stats["bytes_limit"]:
        raise MemoryError(f"a step needs {step_bytes / 1e9:.1f} GB")


def is_out_of_memory(error: Exception) -> bool:
    is_xla_error = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return isinstance(error, MemoryError) or (is_xla_error and "RESOURCE_EXHAUSTED" in str(error))

"""Measures the training loop's overhead per step, and the input pipeline's throughput.

It takes the flags of `rsic train`, as in --config=ucm_cpu --config.data.path=DIR.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from threading import Event

import jax
from ml_collections import ConfigDict

from rsic_jax.config import load_config
from rsic_jax.runtime import prepare_process
from rsic_jax.storage.run import Run
from rsic_jax.training.setup import create_trainer
from rsic_jax.training.trainer import Trainer

WARMUP_STEP_COUNT, TIMED_STEP_COUNT, PIPELINE_BATCH_COUNT = 3, 30, 500


class TimingStopEvent(Event):
    """Records when the loop checks it, which it does before every step."""

    def __init__(self) -> None:
        super().__init__()
        self.timestamps: list[float] = []

    def is_set(self) -> bool:
        self.timestamps.append(time.perf_counter())
        return len(self.timestamps) > WARMUP_STEP_COUNT + TIMED_STEP_COUNT


def create_temporary_trainer(config: ConfigDict, exit_stack: ExitStack) -> Trainer:
    run = Run(Path(exit_stack.enter_context(tempfile.TemporaryDirectory())))
    return create_trainer(config, run, exit_stack)


def measure_overhead_ratio(trainer: Trainer) -> float:
    trainer.run_loop(stop_event := TimingStopEvent())
    loop_seconds = stop_event.timestamps[-1] - stop_event.timestamps[WARMUP_STEP_COUNT]
    batches = list(trainer.loader.iterate_steps(WARMUP_STEP_COUNT, trainer.progress.step))
    start_time = time.perf_counter()
    for batch in batches:
        trainer.state, _ = trainer.train_step(trainer.state, batch, trainer.progress)
    jax.block_until_ready(trainer.state)
    return loop_seconds / (time.perf_counter() - start_time)


def measure_images_per_second(trainer: Trainer) -> float:
    start_time, image_count = time.perf_counter(), 0
    for indexed_batch in trainer.loader.iterate_steps(0, PIPELINE_BATCH_COUNT):
        jax.block_until_ready(indexed_batch.batch)
        image_count += len(indexed_batch.image_indices)
    return image_count / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config", required=True)
    args, overrides = parser.parse_known_args()
    prepare_process()
    config = load_config(args.config, overrides)
    with ExitStack() as exit_stack:
        ratio = measure_overhead_ratio(create_temporary_trainer(config, exit_stack))
        print(f"{TIMED_STEP_COUNT} steps in the loop take {ratio:.3f} times as long as alone.")
        config.data.update(cache_gb=0, views=8)
        rate = measure_images_per_second(create_temporary_trainer(config, exit_stack))
        print(f"The pipeline delivers {rate:,.0f} augmented images per second.")


if __name__ == "__main__":
    main()

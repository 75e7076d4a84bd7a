"""Kills training at random times, and checks that it ends exactly as an uninterrupted run does.

A run that finishes is compared, and a new one is started, until `--kills` is reached.
"""

import argparse
import random
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

from rsic_jax.storage.run import Run
from tests.support import assert_same_run, start_training, wait_for_exit

# More images and epochs than the tests' run, so that every phase lasts long enough to be hit.
FLAGS = (
    "--config.data.generated=400",
    "--config.train.epochs=8",
    "--config.train.save_minutes=0.002",
)
STEPS_PER_EPOCH, FEATURE_FILE_COUNT = 27, 3
PROGRESS_SUFFIXES = ".jsonl", ".features", ".png", ".tmp"  # of files whose growth shows progress


class Trial:
    """One run, with separate caches that are initially empty."""

    def __init__(self, directory: Path, compiled: Path) -> None:
        self.run, self._cache, self._compiled = (
            Run(directory / "run"),
            directory / "cache",
            compiled,
        )

    def start_process(self) -> subprocess.Popen:
        caches = {"RSIC_CACHE": str(self._cache), "JAX_COMPILATION_CACHE_DIR": str(self._compiled)}
        return start_training(self.run.directory, *FLAGS, **caches)

    def get_file_sizes(self) -> Counter[Path]:
        try:
            paths = (
                path
                for path in self.run.directory.parent.rglob("*")
                if path.suffix in PROGRESS_SUFFIXES
            )
            return Counter({path: path.stat().st_size for path in paths})
        except FileNotFoundError:  # deleted since it was listed
            return Counter()

    def infer_phase(self) -> str:
        """Returns the phase that a kill interrupted, from the files that it left."""
        if not self.run.log_path.exists():
            return "preparing data"
        if not (log := self.run.read_log()):
            cached_file_count = sum(
                x.stat().st_size > 0 for x in self._cache.glob("features/*.features")
            )
            return "compiling" if cached_file_count == FEATURE_FILE_COUNT else "caching features"
        if any(not (x / "seal.json").exists() for x in self.run.directory.glob("checkpoints/*/*")):
            return "writing a checkpoint"
        at_epoch_end = log[-1]["step"] == log[-1]["epoch"] * STEPS_PER_EPOCH
        return "validating" if at_epoch_end and log[-1]["kind"] == "train" else "stepping"


def kill_training(trial: Trial, rng: random.Random) -> bool:
    """Kills the run at a random time after a file has grown. Returns False if it finished."""
    initial_sizes, process = trial.get_file_sizes(), trial.start_process()
    while process.poll() is None and not trial.get_file_sizes() - initial_sizes:
        time.sleep(0.02)
    try:
        process.wait(rng.expovariate(1 / 0.8))
    except subprocess.TimeoutExpired:
        process.kill()
    errors = process.communicate()[1]
    assert process.returncode in (0, -9), errors
    return process.returncode != 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, phase_counts = random.Random(args.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        reference = Trial(directory / "reference", directory / "compiled")
        wait_for_exit(reference.start_process())
        while phase_counts.total() < args.kills:
            trial = Trial(directory / "killed", directory / "compiled")
            while phase_counts.total() < args.kills and kill_training(trial, rng):
                phase_counts[trial.infer_phase()] += 1
            wait_for_exit(trial.start_process())
            assert_same_run(trial.run.directory, reference.run.directory)
            print(
                f"Identical weights, optimizer state and logs after {phase_counts.total()} kills."
            )
            shutil.rmtree(directory / "killed")
    print(*(f"{count} while {phase}" for phase, count in phase_counts.most_common()), sep="\n")


if __name__ == "__main__":
    main()

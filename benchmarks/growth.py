"""Measures time and memory for one epoch from empty caches, at 1 and 10 times UCM's size.

The images are 256x256, and the network is the tests' tiny one, so that handling data dominates.
"""

import csv
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from tests.support import start_training, wait_for_exit

IMAGE_COUNTS = 2_100, 21_000
FLAGS = (
    *("--config.data.image_size=256", "--config.data.views=1", "--config.model.fusion_stride=4"),
    *("--config.train.epochs=1", "--config.train.self_critical=0", "--config.train.batch_size=8"),
)


def write_dataset(directory: Path, image_count: int) -> None:
    rng, words = np.random.default_rng(0), [f"word{n}" for n in range(300)]
    directory.mkdir()
    with (directory / "captions.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["file_name", "caption"])
        for name in (f"{n}.jpg" for n in range(image_count)):
            blocks = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
            blocks.resize((256, 256), Image.Resampling.NEAREST).save(directory / name)
            writer.writerows([name, " ".join(row)] for row in rng.choice(words, (5, 11)))


def measure_training(directory: Path, image_count: int) -> None:
    data, run = directory / f"data{image_count}", directory / f"run{image_count}"
    write_dataset(data, image_count)
    start_time, log_path, peak_gb_by_step = time.perf_counter(), run / "log.jsonl", {}
    process = start_training(run, f"--config.data.path={data}", *FLAGS, RSIC_CACHE=str(directory))
    monitored_process = psutil.Process(process.pid)
    while process.poll() is None:
        step = log_path.read_bytes().count(b"\n") if log_path.exists() else 0
        peak_gb_by_step[step] = max(
            peak_gb_by_step.get(step, 0), monitored_process.memory_info().rss / 1e9
        )
        time.sleep(0.1)
    wait_for_exit(process)
    seconds, peak = time.perf_counter() - start_time, max(peak_gb_by_step.values())
    print(f"{image_count:,} images: {seconds:.0f} s, and at most {peak:.2f} GB")
    for target_step in range(100, max(peak_gb_by_step), 500):
        step = min(peak_gb_by_step, key=lambda step: abs(step - target_step))
        print(f"  at step {step}: {peak_gb_by_step[step]:.3f} GB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for image_count in IMAGE_COUNTS:
            measure_training(Path(name), image_count)

"""Times `rsic caption` against transformers' SigLIP 2 vision tower alone. Needs `parity`."""

import argparse
import subprocess
import time
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import SiglipVisionModel

from benchmarks.commands import RSIC_PATH
from benchmarks.workload import measure_median_seconds
from rsic_jax.model.backbones import BACKBONES
from rsic_jax.runtime import restart_with_huge_pages, retain_freed_memory

IMAGE_COUNT, TORCH_BATCH_SIZE = 120, 4


def time_command(model: Path, images: list[Path]) -> None:
    """The rate excludes the start-up, which is reported separately."""
    start_time, line_times, peak_bytes = time.perf_counter(), [], 0
    process = psutil.Popen(
        [RSIC_PATH, "caption", f"--model={model}", *images], stdout=subprocess.PIPE
    )
    for line_index, _ in enumerate(process.stdout):
        line_times.append(time.perf_counter() - start_time)
        if line_index < len(images) // 2:
            peak_bytes = max(peak_bytes, process.memory_info().rss)
    process.wait()
    seconds = (line_times[-1] - line_times[7]) / (len(line_times) - 8)
    print(
        f"rsic caption: {1e3 * seconds:.0f} ms per image, {line_times[0]:.1f} s to the first, "
        f"{line_times[-1]:.1f} s in total, {peak_bytes / 1e9:.2f} GB"
    )


@torch.inference_mode()
def time_vision_tower() -> None:
    model = SiglipVisionModel.from_pretrained(BACKBONES["siglip2_base"].default_weights).eval()
    compiled_model = torch.compile(model, options={"freezing": True})
    pixels = torch.randn(TORCH_BATCH_SIZE, 3, model.config.image_size, model.config.image_size)
    for name, function in ("eager", model), ("compiled", compiled_model):
        seconds = measure_median_seconds(partial(function, pixels), duration_seconds=5)
        print(f"transformers, {name}: {1e3 * seconds / TORCH_BATCH_SIZE:.0f} ms per image")


def main() -> None:
    restart_with_huge_pages()
    retain_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model with the `siglip2_base` backbone")
    parser.add_argument("images", type=Path, help=f"a directory of at least {IMAGE_COUNT} images")
    args = parser.parse_args()
    time_command(args.model, sorted(args.images.iterdir())[:IMAGE_COUNT])
    time_vision_tower()


if __name__ == "__main__":
    main()

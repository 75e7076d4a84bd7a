"""Times the commands and the Python API as users call them, with warm caches."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rsic_jax.runtime import prepare_process

RSIC_PATH = Path(sys.executable).with_name("rsic")


def time_command(title: str, *arguments: object, repeat_count: int = 1) -> None:
    times = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        subprocess.run([RSIC_PATH, *map(str, arguments)], capture_output=True, check=True)
        times.append(time.perf_counter() - start_time)
    print(f"| {title} | {statistics.median(times):.2f} |", flush=True)


def time_api(run: Path, images: list[Path]) -> None:
    from rsic_jax import Captioner

    captioner = Captioner.load(run)
    captioner.caption(images[:1])
    for count in 1, len(images):
        start_time = time.perf_counter()
        captioner.caption(images[:count])
        print(f"| `Captioner.caption`, {count} | {time.perf_counter() - start_time:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("images", type=Path, help="a directory of at least 400 images")
    args = parser.parse_args()
    images, model = sorted(args.images.iterdir())[:400], f"--model={args.run}"
    print("| Command | Seconds |\n|---|--:|")
    with tempfile.TemporaryDirectory() as directory:
        model_path, source = Path(directory, "model.safetensors"), "timm/resnet50.a1_in1k"
        time_command("`rsic --help`", "--help", repeat_count=5)
        time_command("`rsic convert`", "convert", source, Path(directory, "resnet.safetensors"))
        time_command("`rsic export`", "export", f"--workdir={args.run}", model_path)
        time_command("`rsic caption`, 1", "caption", model, images[0], repeat_count=5)
        time_command("The same, bundled model", "caption", images[0], repeat_count=5)
        time_command("`rsic caption`, 400", "caption", model, *images)
        time_command("`rsic evaluate`", "evaluate", f"--workdir={args.run}", "--split=val")
    prepare_process()
    time_api(args.run, images)


if __name__ == "__main__":
    main()

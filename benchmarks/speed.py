"""Times training and captioning against PyTorch. Needs the `parity` extra."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.workload import READY_MESSAGE, Workload
from rsic_jax.runtime import restart_with_huge_pages

ROWS = {
    f"{task}-{model_size}{suffix}": {
        "task": task,
        "model_size": model_size,
        "use_offsets": suffix != "-plain",
    }
    for task, suffix in [("train", ""), ("caption", ""), ("train", "-plain")]
    for model_size in ("paper", "cpu")
}
CPU_TORCH_MODES = {"eager": "PyTorch", "compiled": "torch.compile"}
GPU_TORCH_MODES = {**CPU_TORCH_MODES, "graphs": "With CUDA graphs"}
PROFILED_ROWS = ("train-paper", "caption-cpu")


class Measurement(NamedTuple):
    seconds_per_image: float
    compile_seconds: float
    peak_gb: float

    def __str__(self) -> str:
        milliseconds = 1e3 * self.seconds_per_image
        return f"{milliseconds:.4g} ({self.compile_seconds:.0f} s, {self.peak_gb:.1f} GB)"


def build_command(module: str, workload: Workload) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{module}", json.dumps(workload)]


def start_workers(commands: Iterable[list[str]]) -> list[subprocess.Popen]:
    """Starts each command in a separate process, and waits until all have compiled."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, **pipes) for command in commands]
    for worker in workers:
        for line in worker.stdout:
            if line.strip() == READY_MESSAGE:
                break
    return workers


def time_worker(worker: subprocess.Popen) -> Measurement | None:
    """Returns None if the worker fails."""
    output, _ = worker.communicate()
    return None if worker.returncode else Measurement(*json.loads(output.splitlines()[-1]))


def main() -> None:
    restart_with_huge_pages()  # the workers of both frameworks inherit the setting
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="on one CUDA device, in bfloat16")
    parser.add_argument("--batch", type=int, help="(default: 4, or 32 with --gpu)")
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--parts", nargs="*", choices=ROWS, default=PROFILED_ROWS, help="to profile"
    )
    parser.add_argument("--seconds", type=float, default=5, help="duration of each measurement")
    parser.add_argument(
        "--at-once", action="store_true", help="compile in parallel, then time sequentially"
    )
    args = parser.parse_args()
    batch_size = args.batch or (32 if args.gpu else 4)
    workloads = {
        name: Workload(
            **row, batch_size=batch_size, use_gpu=args.gpu, duration_seconds=args.seconds
        )
        for name, row in ROWS.items()
    }

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share one GPU
    torch_modes, commands = GPU_TORCH_MODES if args.gpu else CPU_TORCH_MODES, []
    for name in args.rows:
        for mode in torch_modes:
            commands.append(
                build_command("torch_worker", workloads[name]._replace(torch_mode=mode))
            )
        commands.append(build_command("jax_worker", workloads[name]))

    print(f"Milliseconds per image (compile time, peak memory) at batch size {batch_size}\n")
    print(f"| Workload | {' | '.join(torch_modes.values())} | rsic-jax | Ratio |")
    print(f"|---|{'--:|' * (len(torch_modes) + 2)}")
    groups = [commands] if args.at_once else [[command] for command in commands]
    measurements = (time_worker(worker) for group in groups for worker in start_workers(group))
    for name in args.rows:
        torch_results, jax_result = [next(measurements) for _ in torch_modes], next(measurements)
        if not (jax_result and any(torch_results)):
            sys.exit(f"{name} failed.")
        torch_seconds = min(result.seconds_per_image for result in torch_results if result)
        ratio = f"{torch_seconds / jax_result.seconds_per_image:.2f}x"
        cells = [name, *(result or "failed" for result in torch_results), jax_result, ratio]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    for name in args.parts:
        subprocess.run(build_command("parts", workloads[name]), check=True)


if __name__ == "__main__":
    main()

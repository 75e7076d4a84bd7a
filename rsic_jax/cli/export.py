"""Write a run's best model as one file."""

import argparse

from rsic_jax.cli.flags import add_extension_flag, add_overwrite_flag, parse_path
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=parse_path, help="the .safetensors file to write")
    parser.add_argument("--workdir", type=parse_path, required=True, metavar="RUN")
    parser.add_argument("--half", action="store_true", help="store weights in half precision")
    add_extension_flag(parser)
    add_overwrite_flag(parser)


def run_command(args: argparse.Namespace) -> int:
    from rsic_jax.storage.model_file import MODEL_FILE, write_model_file
    from rsic_jax.storage.run import Run, find_enclosing_runs

    if args.output.suffix != ".safetensors":
        raise UserError(f"{args.output} must end in .safetensors. Give another output path.")
    run = Run(args.workdir)
    # The run's files are listed too, because they may be links to other directories.
    inputs = [args.workdir, *run.list_files(), *find_enclosing_runs(args.output)]
    check_output(args.output, kind=MODEL_FILE, inputs=inputs, overwrite=args.overwrite)
    write_model_file(args.output, run.read_model(), half_precision=args.half)
    print(f"Wrote {args.output}, {args.output.stat().st_size / 1e6:.1f} MB")
    return 0

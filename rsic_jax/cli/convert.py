"""Convert the PyTorch weights of a ResNet, SigLIP 2 or DINOv2."""

import argparse

from rsic_jax.cli.flags import add_overwrite_flag, parse_path
from rsic_jax.utils.outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a hub id, or a .safetensors or .pth file")
    parser.add_argument(
        "output", type=parse_path, help="the file to write, for --config.model.weights"
    )
    add_overwrite_flag(parser)


def run_command(args: argparse.Namespace) -> int:
    from rsic_jax.storage.run import find_enclosing_runs
    from rsic_jax.utils.hub import resolve_source
    from rsic_jax.weights.pretrained import CONVERTED_BACKBONE, list_source_paths, load_pretrained

    source = resolve_source(args.source)
    output_path = args.output / "resnet.safetensors" if args.output.is_dir() else args.output
    inputs = [*list_source_paths(source), *find_enclosing_runs(output_path)]
    check_output(output_path, kind=CONVERTED_BACKBONE, inputs=inputs, overwrite=args.overwrite)
    backbone = load_pretrained(source)
    backbone.save(output_path)
    print(f"Wrote {backbone.variant}, {len(backbone.tensors)} tensors, to {output_path}")
    return 0

"""Caption image files, and the images in directories."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rsic_jax.cli.caption_output import WRITER_FACTORIES, create_record
from rsic_jax.cli.flags import add_captioning_flags, load_captioner, parse_path
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=parse_path, metavar="PATH", help="an image or a directory"
    )
    parser.add_argument(
        "--format", choices=WRITER_FACTORIES, default="text", help="(default: text)"
    )
    parser.add_argument(
        "--alternatives", type=int, default=0, metavar="N", help="also give up to N other captions"
    )
    parser.add_argument(
        "--attention",
        type=parse_path,
        metavar="DIR",
        help="plot each caption's attention, word by word, into DIR",
    )
    add_captioning_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from rsic_jax.inference.file_captioning import caption_files, find_images

    paths = find_images(args.paths)
    captioner = load_captioner(args.model, args, image_check=args.image_check)
    beam_count = captioner.decoding_options.beam_count
    if not 0 <= args.alternatives < beam_count:
        raise UserError(
            f"--alternatives={args.alternatives} must be at least 0 and less than the beam width, "
            f"{beam_count}. Raise --beam for more."
        )
    figure_paths = _choose_figure_paths(paths, args) if args.attention else {}
    write_record, captioned_count = WRITER_FACTORIES[args.format](args.alternatives), 0
    results = caption_files(captioner, paths, attention=bool(args.attention))
    progress = tqdm(results, total=len(paths), leave=False, unit="image", disable=None)
    for path, image, caption in progress:
        if caption.attention is not None and len(caption.attention) == 0:
            raise UserError("The model's decoder has no attention layer. Omit --attention.")
        with tqdm.external_write_mode():
            write_record(create_record(path, caption, args.alternatives))
            sys.stdout.flush()
        if args.attention and caption.words:
            from rsic_jax.inference.figures import write_attention_figure

            write_attention_figure(figure_paths[path], image.pixels, caption)
            tqdm.write(f"Attention figure: {figure_paths[path]}", sys.stderr)
        captioned_count += 1
    if failed_count := len(paths) - captioned_count:
        raise UserError(f"{failed_count:,} of {len(paths):,} images could not be captioned.")
    return 0


def _choose_figure_paths(image_paths: list[Path], args: argparse.Namespace) -> dict[Path, Path]:
    """Returns each image's figure path, after checking that all of them may be written."""
    from rsic_jax.inference.figures import ATTENTION_FIGURE
    from rsic_jax.inference.file_captioning import ATTENTION_FIGURE_SUFFIX

    stems = _make_unique_stems(image_paths)
    figure_paths = [args.attention / (stem + ATTENTION_FIGURE_SUFFIX) for stem in stems]
    images_by_target = {path.resolve(): path for path in image_paths}  # avoids comparing all pairs
    for path in figure_paths:
        inputs = filter(None, [images_by_target.get(path.resolve())])
        check_output(path, kind=ATTENTION_FIGURE, inputs=inputs, overwrite=args.overwrite)
    return dict(zip(image_paths, figure_paths, strict=True))


def _make_unique_stems(paths: list[Path]) -> Iterator[str]:
    """Numbers repeated filenames, ignoring letter case as some file systems do."""
    used_stems: set[str] = set()
    counts: Counter[str] = Counter()
    for path in paths:
        stem, key = path.stem, path.stem.casefold()
        while stem.casefold() in used_stems:
            counts[key] += 1
            stem = f"{path.stem}-{counts[key] + 1}"
        used_stems.add(stem.casefold())
        yield stem

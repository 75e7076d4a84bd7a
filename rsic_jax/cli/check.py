"""Summarize a data set and list its problems."""

import argparse

from rsic_jax.cli.flags import add_image_flags, parse_path

# With more problems than this, the first, which often causes the rest, is repeated at the end.
MAX_VISIBLE_PROBLEMS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=parse_path, help="the data set's directory or annotation file")
    parser.add_argument(
        "--seed", type=int, default=0, help="assigns the splits if the data has none (default: 0)"
    )
    add_image_flags(parser)


def run_command(args: argparse.Namespace) -> int:
    from rsic_jax.data.annotations import read_annotations
    from rsic_jax.data.check import check_dataset, check_splits
    from rsic_jax.data.exclusions import exclude_defects
    from rsic_jax.imagery.read_options import ReadOptions

    options = ReadOptions.parse(args.bands, args.range, args.nodata)
    annotations = exclude_defects(read_annotations(args.path, args.seed, strict=False))
    report, split_report = check_dataset(annotations, options), check_splits(annotations)
    report.notes += [*annotations.notes, *split_report.notes]
    report.problems += split_report.problems
    print(report.summary)
    for title, lines in ("Notes", report.notes), ("Problems", report.problems):
        if lines:
            print(f"\n{title} ({len(lines):,}):", *lines, sep="\n  ")
    if not report.problems:
        print("\nNo problems found.")
    elif len(report.problems) > MAX_VISIBLE_PROBLEMS:
        print(f"\n{len(report.problems):,} problems. The first: {report.problems[0]}")
    return 1 if report.problems else 0

"""Validates a data set's captions, images and splits, and summarizes them."""

import hashlib
import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from rsic_jax.data.annotations import Annotations, Example
from rsic_jax.data.footprints import read_footprints
from rsic_jax.data.images import read_image
from rsic_jax.data.spatial_splits import find_split_overlaps
from rsic_jax.data.splits import SPLITS, UNUSED
from rsic_jax.imagery.image_files import IMAGE_SUFFIXES
from rsic_jax.imagery.read_options import ReadOptions
from rsic_jax.text.tokenizer import tokenize
from rsic_jax.utils.errors import UserError, format_list
from rsic_jax.utils.prefetch import map_with_prefetch

MAX_CAPTION_WORDS = 250  # the longest caption of RSICap has 188
MAX_CAPTION_CHARACTERS = 2000  # checked first, so that a huge caption is never tokenized

FINGERPRINT_IMAGE_SIZE = 64

# Both name their images 1.tif onward, so the annotations of one also match the images of the other.
IMAGE_COUNT_BY_DATASET = {"UCM": 2100, "Sydney": 613}


@dataclass
class CheckReport:
    """The result of a check. `problems` prevent training; `notes` are only reported."""

    summary: str = ""
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def raise_on_problems(self, source: Path) -> None:
        if self.problems:
            raise UserError(
                f"The data set cannot be trained on:{format_list(self.problems)}\n"
                f"`rsic check {source}` lists every problem."
            )


class ImageFingerprint(NamedTuple):
    """Equal for equal pixels, regardless of the file's name or format."""

    width: int
    height: int
    digest: bytes


ExamplesByImage = dict[ImageFingerprint, list[Example]]


def check_dataset(annotations: Annotations, options: ReadOptions) -> CheckReport:
    """Checks every caption, and decodes every image to find unreadable ones and duplicates."""
    report = CheckReport(problems=list(annotations.errors))
    _check_directories(annotations, report)
    tokenized_captions = {
        example: _check_captions(example, report, allow_empty=bool(annotations.name))
        for example in annotations.examples
    }
    examples_by_image = _check_images(annotations, options, report)
    _check_duplicates(annotations, examples_by_image, report)
    report.notes += [
        f"There is no {split} split. Training needs train and val, and scoring uses test."
        for split in SPLITS
        if not annotations.get_split(split)
    ]
    report.summary = _format_summary(annotations, tokenized_captions, examples_by_image)
    return report


def check_splits(annotations: Annotations) -> CheckReport:
    """Reports georeferenced images that overlap across splits, and images that are in no split."""
    report = CheckReport()
    splits = {example.filename: example.split for example in annotations.examples}
    if unused_names := [name for name, split in splits.items() if split == UNUSED]:
        cause = "are in no split list" if annotations.has_given_splits else "overlap another split"
        report.notes.append(
            f"{len(unused_names):,} images {cause} and are not used, such as {unused_names[0]}."
        )
    footprints = read_footprints({x.filename: x.path for x in annotations.examples})
    overlaps = [
        f"{name} ({splits[name]}) overlaps {other_name} ({splits[other_name]})"
        for name, other_name in find_split_overlaps(footprints, splits).items()
    ]
    if annotations.name and annotations.has_given_splits:
        report.notes += [f"In the published splits, {overlap}." for overlap in overlaps]
    elif annotations.has_given_splits:
        report.problems += [
            f"{overlap}, which inflates scores. Put both in one split, or give no splits."
            for overlap in overlaps
        ]
    elif overlaps:
        report.problems.append(
            f"The images overlap too much for three disjoint splits: {overlaps[0]}, for example. "
            "Add images of other areas, cut the tiles without overlap, or correct their "
            "georeferencing. Images of a run in config.train.init_from keep their splits."
        )
    return report


def _check_directories(annotations: Annotations, report: CheckReport) -> None:
    listed_paths = {example.path for example in annotations.examples}
    directories = sorted({path.parent for path in listed_paths})
    existing_paths = {
        path
        for directory in filter(os.path.isdir, directories)
        for path in directory.iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
    }
    dataset_by_image_count = {count: name for name, count in IMAGE_COUNT_BY_DATASET.items()}
    listed_dataset = dataset_by_image_count.get(len(listed_paths))
    existing_dataset = dataset_by_image_count.get(len(existing_paths))
    if listed_dataset == annotations.name and existing_dataset not in (None, annotations.name):
        report.problems.append(
            f"{annotations.source} is {annotations.name}-Captions, with {len(listed_paths):,} "
            f"images, but {directories[0]} contains {len(existing_paths):,}, as "
            f"{existing_dataset}-Captions does. Both name their images 1.tif onward: unpack each "
            "data set into a separate directory."
        )
    elif unlisted_paths := existing_paths - listed_paths:
        report.notes.append(
            f"The annotations omit {len(unlisted_paths):,} of the images, such as "
            f"{min(unlisted_paths)}."
        )


def _check_captions(example: Example, report: CheckReport, *, allow_empty: bool) -> list[list[str]]:
    """Returns the tokens of each valid caption."""
    if not example.captions:
        report.problems.append(f"{example.filename} has no caption. Add one or remove the image.")
    valid_captions = []
    for number, caption in enumerate(example.captions, start=1):
        label = f"{example.filename}: caption {number}"
        if len(caption) > MAX_CAPTION_CHARACTERS:
            report.problems.append(
                f"{label} has {len(caption):,} characters; the limit is "
                f"{MAX_CAPTION_CHARACTERS:,}. Shorten it, or look for an unclosed quote."
            )
        elif not (tokens := tokenize(caption)):
            if not allow_empty:
                report.problems.append(f"{label} is empty. Write it or remove it.")
        elif len(tokens) > MAX_CAPTION_WORDS:
            report.problems.append(
                f"{label} has {len(tokens)} words; the limit is {MAX_CAPTION_WORDS}. Shorten it."
            )
        else:
            valid_captions.append(tokens)
    return valid_captions


def _check_images(
    annotations: Annotations, options: ReadOptions, report: CheckReport
) -> ExamplesByImage:
    """Decodes every image. Returns the examples of the readable ones."""

    def compute_fingerprint(path: Path) -> ImageFingerprint | UserError:
        try:
            image = read_image(path, FINGERPRINT_IMAGE_SIZE, options)
        except UserError as error:
            return error
        digest = hashlib.sha256(image.pixels.tobytes()).digest()
        return ImageFingerprint(image.width, image.height, digest)

    paths = [example.path for example in annotations.examples]
    examples_by_image: ExamplesByImage = {}
    results = map_with_prefetch(compute_fingerprint, paths)
    progress_bar = tqdm(results, "Checking", len(paths), leave=False, unit="image", disable=None)
    for example, result in zip(annotations.examples, progress_bar, strict=True):
        if isinstance(result, UserError):
            report.problems.append(str(result))
        else:
            examples_by_image.setdefault(result, []).append(example)
    return examples_by_image


def _check_duplicates(
    annotations: Annotations, examples_by_image: ExamplesByImage, report: CheckReport
) -> None:
    # Published splits must stay unchanged, or scores would not be comparable.
    is_published = bool(annotations.name) and annotations.has_given_splits
    for duplicates in examples_by_image.values():
        if len({example.split for example in duplicates} - {UNUSED}) <= 1:
            continue
        names = ", ".join(f"{example.filename} ({example.split})" for example in duplicates)
        if is_published:
            report.notes.append(f"The published splits share an image: {names}.")
        else:
            report.problems.append(
                f"One image is in two splits, which inflates scores: {names}. Keep one copy."
            )


def _format_summary(
    annotations: Annotations,
    tokenized_captions: dict[Example, list[list[str]]],
    examples_by_image: ExamplesByImage,
) -> str:
    origin = "given" if annotations.has_given_splits else "none given, so 80/10/10 by image"
    lines = [f"Annotations: {annotations.source}", f"Splits: {origin}", ""]
    format_row = "{:<6}{:>9}{:>10}{:>12}{:>20}".format
    lines.append(format_row("split", "images", "captions", "vocabulary", "words not in train"))
    vocabularies = {}
    for split in SPLITS:
        examples = annotations.get_split(split)
        captions = [caption for example in examples for caption in tokenized_captions[example]]
        vocabularies[split] = set(chain.from_iterable(captions))
        unseen_words = vocabularies[split] - vocabularies["train"]
        counts = len(examples), len(captions), len(vocabularies[split]), len(unseen_words)
        lines.append(format_row(split, *(f"{count:,}" for count in counts)))
    lines.append("")

    if lengths := list(map(len, chain.from_iterable(tokenized_captions.values()))):
        mean_length = sum(lengths) / len(lengths)
        lines.append(
            f"Words per caption: {min(lengths)} to {max(lengths)}, {mean_length:.1f} on average"
        )
    size_counts = Counter(
        f"{image.width}x{image.height}"
        for image, examples in examples_by_image.items()
        for _ in examples
    )
    if size_counts:
        common_sizes = [f"{size} ({count:,})" for size, count in size_counts.most_common(3)]
        omitted_count = len(size_counts) - len(common_sizes)
        suffix = f" and {omitted_count:,} more" if omitted_count else ""
        lines.append(f"Image sizes: {', '.join(common_sizes)}{suffix}")
    return "\n".join(lines).rstrip()

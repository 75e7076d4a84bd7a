"""Finds the annotation files and the images in a data set's directory."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from rsic_jax.data.splits import find_split
from rsic_jax.utils.errors import UserError

ANNOTATION_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".token", ".txt")
# In a directory, only the files that match the first pattern with any match are considered.
ANNOTATION_NAMES = (
    r"(?!dataset_infos?\.json).*\.(json|jsonl|ndjson|csv|tsv)",
    r".*\.parquet",
    r"(?!.*lemma)(.*(caption|token).*\.txt|.*\.token)",  # Flickr8k also has lemmatized captions
)
ANNOTATION_DIRECTORIES = ("annotations", "data", "Flickr8k_text")
CONVENTIONAL_STEM = re.compile(
    r"dataset(_(?!info)\w+)?|metadata|captions|annotations", re.IGNORECASE
)
# imgs, images, RSICD_images, Images_train, Flicker8k_Dataset
IMAGE_DIRECTORY_NAME = re.compile(r"img|image|flicke?r8k_dataset", re.IGNORECASE)

# File stems that contain a split, in order of priority. One data set's files share `name`.
SPLIT_STEMS = (
    r"(?P<name>)(?P<split>[a-z]+)(-\d+-of-\d+(-\w+)?)?",  # train, train-00000-of-00002
    r"(?P<name>.+)[-_.](?P<split>[a-z]+)(20\d\d)?",  # rsicd_train, captions_train2017
    r"(?P<split>[a-z]+)[-_.](?P<name>.+)",  # train_captions
)
PUBLISHED_SPLITS = {"VRSBench_train.json": "train", "VRSBench_EVAL_Cap.json": "test"}
PUBLISHED_NAME = re.compile(
    r"(?:^|[-_.])(rsicd|rsitmd|nwpu|ucm|rsicap|vrsbench|flickr(?:8|30)k)(?:$|[-_.])", re.IGNORECASE
)
FLICKR_SPLIT_LISTS = {
    "Flickr_8k.trainImages.txt": "train",
    "Flickr_8k.devImages.txt": "val",
    "Flickr_8k.testImages.txt": "test",
}


def find_annotation_files(path: Path) -> dict[Path, str | None]:
    """Returns the annotation files at `path`, each with the split that its path implies, if any.

    Raises:
        UserError: If there is none, or the choice is ambiguous.
    """
    if path.is_file():
        return {path: None}
    if not path.is_dir():
        raise UserError(f"{path} does not exist. Give a data set's directory or annotation file.")

    directories = [path, *(path / name for name in ANNOTATION_DIRECTORIES)]
    files = next(filter(None, map(_list_annotation_files, directories)), [])
    published_splits = {
        file: PUBLISHED_SPLITS[file.name] for file in files if file.name in PUBLISHED_SPLITS
    }
    if published_splits:
        return dict(published_splits)
    conventional_files = [file for file in files if CONVENTIONAL_STEM.fullmatch(file.stem)]
    if len(conventional_files) == 1:
        return {conventional_files[0]: None}
    if split_by_file := _find_split_files(path, conventional_files or files):
        return split_by_file
    if len(files) == 1:
        return {files[0]: None}
    if files:
        names = ", ".join(file.name for file in (conventional_files or files)[:10])
        raise UserError(
            f"{path} contains several annotation files ({names}). Give the path of one."
        )
    nested_files = [
        file
        for directory in _list_subdirectories(path)
        for file in _list_annotation_files(directory)
    ]
    raise UserError(
        f"{path} contains no annotation file ({', '.join(ANNOTATION_SUFFIXES)}). "
        + (
            f"Did you mean {nested_files[0]}?"
            if nested_files
            else "Give the unpacked directory with one."
        )
    )


def find_published_name(file: Path) -> str:
    """Returns the published data set that `file` or its directory is named after, or ""."""
    match = PUBLISHED_NAME.search(file.stem) or PUBLISHED_NAME.fullmatch(file.parent.name)
    return match[1] if match else ""


def read_split_lists(annotation_file: Path) -> dict[str, str]:
    """Returns splits by image name, if Flickr8k's lists are beside `annotation_file`."""
    split_by_list = {
        annotation_file.with_name(name): split for name, split in FLICKR_SPLIT_LISTS.items()
    }
    if not all(map(Path.is_file, split_by_list)):
        return {}
    return {
        name: split
        for file, split in split_by_list.items()
        for name in file.read_text("utf-8-sig", errors="replace").split()
    }


def find_image_directory(annotation_file: Path, relative_paths: Sequence[str]) -> Path:
    """Returns the candidate directory that contains the most of `relative_paths`.

    Only conventionally named directories are candidates, since masks and thumbnails often have the
    same filenames as the images.
    """
    roots = [annotation_file.parent]
    is_annotation_directory = roots[0].name.lower() in map(str.lower, ANNOTATION_DIRECTORIES)
    if is_annotation_directory and not _list_image_directories(roots[0]):
        roots.append(roots[0].parent)
    candidates = [path for root in roots for path in [root, *_list_image_directories(root)]]
    # Unpacking Images.zip into Images/ repeats the directory.
    candidates += [path / path.name for path in candidates if (path / path.name).is_dir()]
    sampled_paths = sorted(relative_paths)[:: max(1, len(relative_paths) // 100)]

    def count_images(directory: Path) -> int:
        # Unlike `Path.is_file`, this returns False for a name that is too long.
        return sum(os.path.isfile(directory / path) for path in sampled_paths)  # noqa: PTH113

    return max(candidates, key=count_images)


def _find_split_files(directory: Path, files: list[Path]) -> dict[Path, str | None]:
    """Finds either train.csv, val.csv, ... or Hugging Face's train/metadata.csv, ..."""
    split_by_file = _match_split_stems(files)
    for subdirectory in _list_subdirectories(directory):
        if split := find_split(subdirectory.name):
            metadata = [
                f for f in _list_annotation_files(subdirectory) if f.stem.lower() == "metadata"
            ]
            split_by_file |= dict.fromkeys(metadata, split)
    if len({file.with_suffix("") for file in split_by_file}) < len(split_by_file):
        names = ", ".join(str(file.relative_to(directory)) for file in split_by_file)
        raise UserError(f"{directory} contains a split in two formats ({names}). Keep one of them.")
    return split_by_file


def _match_split_stems(files: list[Path]) -> dict[Path, str | None]:
    """Returns the splits of the one data set whose file stems match a pattern of `SPLIT_STEMS`."""
    for pattern in SPLIT_STEMS:
        splits_by_dataset: dict[str, dict[Path, str | None]] = {}
        for file in files:
            match = re.fullmatch(pattern, file.stem.strip().lower())
            if match and (split := find_split(match["split"])):
                splits_by_dataset.setdefault(match["name"], {})[file] = split
        names = [
            name
            for name, splits in splits_by_dataset.items()
            if not name or len(set(splits.values())) > 1
        ]
        if len(names) > 1:  # COCO's captions_train2017 is beside instances_train2017
            names = [name for name in names if name == "captions"]
        if names:
            return splits_by_dataset[names[0]]
    return {}


def _list_entries(directory: Path) -> list[Path]:
    """Omits hidden files, macOS's archive directory and Office's lock files."""
    entries = sorted(directory.iterdir()) if directory.is_dir() else []
    return [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "~$"))]


def _list_annotation_files(directory: Path) -> list[Path]:
    entries = _list_entries(directory)
    for pattern in ANNOTATION_NAMES:
        if files := [f for f in entries if re.fullmatch(pattern, f.name.lower()) and f.is_file()]:
            return files
    return []


def _list_subdirectories(directory: Path) -> list[Path]:
    return [entry for entry in _list_entries(directory) if entry.is_dir()]


def _list_image_directories(directory: Path) -> list[Path]:
    matches = [
        entry for entry in _list_entries(directory) if IMAGE_DIRECTORY_NAME.search(entry.name)
    ]
    return [entry for entry in matches if entry.is_dir()]

"""A data set's images, captions and splits, independent of the annotation format."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from rsic_jax.data.formats import AnnotationFile, Record, read_annotation_file
from rsic_jax.data.layout import find_annotation_files, find_image_directory, read_split_lists
from rsic_jax.data.spatial_splits import assign_spatial_splits
from rsic_jax.data.splits import UNUSED, assign_splits, find_split, parse_split
from rsic_jax.text.markers import describe_markers, remove_markers
from rsic_jax.utils.errors import UserError

MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True)
class Example:
    """One image. Its `id` is the annotation file's image id, or else its `filename`."""

    id: int | str
    filename: str
    path: Path
    captions: tuple[str, ...]
    split: str


@dataclass(frozen=True)
class Annotations:
    """A data set without its pixels.

    Attributes:
        source: The annotation file, or the directory if each split has a separate file.
        examples: In the order of the annotation files.
        has_given_splits: False if the splits were assigned by a seed.
        name: The name of a published data set, such as "UCM"; empty for other data.
        errors: One message per invalid row. Always empty if read with `strict=True`.
        notes: What was modified or skipped while reading.
        files: The annotation files that were read.
    """

    source: Path
    examples: tuple[Example, ...]
    has_given_splits: bool
    name: str = ""
    errors: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()

    def get_split(self, name: str) -> list[Example]:
        split = parse_split(name)
        return [example for example in self.examples if example.split == split]


def read_annotations(path: Path, seed: int = 0, *, strict: bool = True) -> Annotations:
    """Reads a data set's annotations. The images need not exist.

    Args:
        path: The data set's directory or annotation file.
        seed: Determines, with the filenames, the 80/10/10 splits of data that has none.
            Georeferenced images that overlap are assigned to the same split.
        strict: Whether invalid rows raise an error, instead of being listed in `errors`.

    Raises:
        UserError: If there is no readable annotation file, or `strict` is set and a row is invalid.
    """
    path = Path(path).expanduser().absolute()
    split_by_file = find_annotation_files(path)
    # Hugging Face Datasets stores data without splits in train/ alone.
    has_file_splits = set(split_by_file.values()) != {"train"}
    records: list[Record] = []
    errors: list[str] = []
    notes: list[str] = []
    for file, split in split_by_file.items():
        parsed = read_annotation_file(file)
        errors += parsed.errors
        notes += _describe_skipped_text(file, parsed)
        # train/ and test/ may each contain a 1.png.
        prefix = f"{file.parent.name}/" if split and file.stem.lower() == "metadata" else ""
        records += _resolve_records(
            file, parsed.records, prefix=prefix, default_split=split if has_file_splits else None
        )

    records = _infer_directory_splits(_disambiguate_embedded_names(records))
    has_given_splits = any(record.split for record in records)
    if not has_given_splits:
        image_paths = {record.filename: Path(record.image_path) for record in records}
        splits = assign_spatial_splits(image_paths, seed)
        records = [replace(record, split=splits[record.filename]) for record in records]
    examples = _merge_by_image(records, errors)
    if parsed.name and {example.split for example in examples} == {"train", "test"}:
        examples = _hold_out_validation(examples, seed)
        notes.append("The data set has no val split, so a tenth of train is held out as one.")
    if strict and errors:
        lines = errors[:MAX_REPORTED_ERRORS]
        if omitted_count := len(errors) - len(lines):
            lines.append(f"And {omitted_count:,} more; `rsic check {path}` lists them.")
        raise UserError("\n".join(lines))
    files = tuple(split_by_file)
    source = files[0] if len(files) == 1 else path
    return Annotations(
        source, examples, has_given_splits, parsed.name, tuple(errors), tuple(notes), files
    )


def _describe_skipped_text(file: Path, parsed: AnnotationFile) -> list[str]:
    notes = []
    if count := parsed.other_task_count:
        notes.append(f"{count:,} entries of {file} are not captioning tasks, and are skipped.")
    captions = [caption for record in parsed.records for caption in record.captions]
    return notes + describe_markers(str(file), captions)


def _resolve_records(
    file: Path, records: list[Record], *, prefix: str, default_split: str | None
) -> list[Record]:
    """Returns one file's records with absolute paths, without markers, and with their splits."""
    image_directory = find_image_directory(file, [record.image_path for record in records])
    if listed_splits := read_split_lists(file):
        default_split = UNUSED
    return [
        replace(
            record,
            filename=prefix + record.filename,
            image_path=str(image_directory / record.image_path),
            captions=tuple(map(remove_markers, record.captions)),
            split=record.split or listed_splits.get(record.filename, default_split),
        )
        for record in records
    ]


def _disambiguate_embedded_names(records: list[Record]) -> list[Record]:
    """Prefixes the digest to a name that a Parquet table gives to different images."""
    images = {(record.filename, record.image_path) for record in records if record.is_embedded}
    image_counts = Counter(filename for filename, _ in images)
    return [
        replace(record, filename=f"{Path(record.image_path).name[:16]}/{record.filename}")
        if image_counts[record.filename] > 1
        else record
        for record in records
    ]


def _hold_out_validation(examples: tuple[Example, ...], seed: int) -> tuple[Example, ...]:
    splits = assign_splits((x.filename for x in examples if x.split == "train"), seed)
    return tuple(
        replace(example, split="val") if splits.get(example.filename) == "val" else example
        for example in examples
    )


def _infer_directory_splits(records: list[Record]) -> list[Record]:
    """Takes the splits from names such as train/1.png and test/2.png, if no record has one."""
    if any(record.split for record in records):
        return records
    splits = [
        next(filter(None, map(find_split, record.filename.split("/")[:-1])), None)
        for record in records
    ]
    if None in splits or set(splits) == {"train"}:
        return records
    return [replace(record, split=split) for record, split in zip(records, splits, strict=True)]


def _merge_by_image(records: list[Record], errors: list[str]) -> tuple[Example, ...]:
    """Returns one example per filename, and appends the conflicts between rows to `errors`."""
    records_by_filename: dict[str, list[Record]] = {}
    for record in records:
        records_by_filename.setdefault(record.filename, []).append(record)

    examples = []
    for filename, rows in records_by_filename.items():
        splits = sorted({row.split for row in rows if row.split})
        ids = list(dict.fromkeys(row.id for row in rows if row.id is not None))
        label = f"{rows[-1].source_location}: {filename}"
        if not splits:
            errors.append(f"{label} has no split, though other images do. Give it one.")
        elif len(splits) > 1:
            errors.append(f"{label} is listed in {' and '.join(splits)}. Keep it in one split.")
        elif len(ids) > 1:
            errors.append(f"{label} has two ids, {ids[0]} and {ids[1]}. Give it one.")
        elif len({row.image_path for row in rows}) > 1:
            errors.append(
                f"{label} names images in two directories. Include the directory in the filename."
            )
        captions = tuple(caption for row in rows for caption in row.captions)
        image_id = ids[0] if ids else filename
        split = splits[0] if splits else "train"
        examples.append(Example(image_id, filename, Path(rows[0].image_path), captions, split))

    id_counts = Counter(example.id for example in examples)
    errors.extend(
        f"{records_by_filename[example.filename][0].source_location}: {example.filename} shares "
        f"the id {example.id} with another image. Give each image a unique id."
        for example in examples
        if id_counts[example.id] > 1
    )
    return tuple(examples)

"""Parses every supported annotation format into `Record`s."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rsic_jax.data.conversations import ANSWER_ROLES, get_first_turn, is_other_task
from rsic_jax.data.layout import ANNOTATION_SUFFIXES, find_published_name
from rsic_jax.data.parquet import EmbeddedImage, read_parquet_rows
from rsic_jax.data.splits import find_split
from rsic_jax.data.tables import (
    Row,
    is_token_file,
    normalize_field_name,
    parse_json,
    parse_list_cell,
    read_csv_rows,
    read_json_lines,
    read_token_rows,
)
from rsic_jax.imagery.image_files import IMAGE_SUFFIXES
from rsic_jax.utils.errors import UserError

MAX_ANNOTATION_BYTES = 256_000_000

# Normalized field names, in order of priority.
FILE_FIELDS = ("filename", "file", "imagepath", "imagename", "filepath", "path", "image", "img")
CAPTION_FIELDS = (
    *("caption", "sentence", "raw", "text", "description"),
    *("textoutput", "groundtruth", "reference"),  # RSICap, VRSBench, results tables
    *("title", "comment"),  # open_clip, Flickr30k
)
ID_FIELDS = ("cocoid", "imgid", "imageid")
SPLIT_FIELDS = ("split", "subset", "set")


@dataclass(frozen=True)
class Record:
    """One row or entry of an annotation file. An image may have several.

    Attributes:
        source_location: File and line or entry number, for error messages.
        filename: Identifies the image.
        image_path: Absolute, or relative to the image directory.
        captions: With whitespace normalized.
        split: One of `SPLITS`, or None if the row has none.
        id: The row's image id, if it has one.
        is_embedded: Whether the image was extracted from a Parquet table.
    """

    source_location: str
    filename: str
    image_path: str
    captions: tuple[str, ...]
    split: str | None
    id: int | str | None
    is_embedded: bool = False


@dataclass
class AnnotationFile:
    """The parsed contents of one file.

    Attributes:
        name: The name of a published data set; empty for other data.
        records: The valid rows.
        errors: One message per invalid row.
        other_task_count: Number of rows skipped as another task, such as question answering.
    """

    name: str = ""
    records: list[Record] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    other_task_count: int = 0


def read_annotation_file(file: Path) -> AnnotationFile:
    """Parses `file`, or raises `UserError` if it is too large, malformed or has no captions."""
    byte_count = file.stat().st_size
    # Parquet files are read in batches, so they have no limit.
    if byte_count > MAX_ANNOTATION_BYTES and file.suffix.lower() != ".parquet":
        raise UserError(
            f"{file} is {byte_count / 1e6:,.0f} MB; the limit for an annotation file is "
            f"{MAX_ANNOTATION_BYTES / 1e6:.0f} MB. Remove unused fields or use a subset."
        )
    parsed = AnnotationFile()
    for source_location, entry in _read_rows(file, parsed):
        try:
            if not isinstance(entry, dict):
                raise UserError(
                    f'{source_location} is not an object with a "file_name" and a "caption".'
                )
            row = {normalize_field_name(key): value for key, value in entry.items()}
            if is_other_task(row):
                parsed.other_task_count += 1
            else:
                parsed.records.append(_parse_record(source_location, row))
        except UserError as error:
            parsed.errors.append(str(error))
    if not parsed.records and parsed.other_task_count:
        raise UserError(
            f"{file} has no caption rows: its rows belong to other tasks. Give a file of captions."
        )
    parsed.name = parsed.name or find_published_name(file)
    if any(record.is_embedded for record in parsed.records):
        parsed.name = parsed.name or "Parquet"
    if not parsed.records and not parsed.errors:
        raise UserError(f"{file} lists no images. Add a file name and a caption for each.")
    return parsed


def _read_rows(file: Path, parsed: AnnotationFile) -> Iterable[tuple[str, Any]]:
    match file.suffix.lower():
        case ".parquet":
            return read_parquet_rows(file)
        case ".txt" | ".tsv" | ".token" if is_token_file(file):
            parsed.name = "Flickr"
            return read_token_rows(file, parsed.errors)
        case ".csv" | ".tsv" | ".txt" | ".token":
            return read_csv_rows(file, _is_header, parsed.errors)
        case ".jsonl" | ".ndjson":
            return read_json_lines(file)
        case ".json":
            return _read_json_rows(file, parsed)
    raise UserError(
        f"{file} is not an annotation file. Give one of {', '.join(ANNOTATION_SUFFIXES)}; "
        "save a spreadsheet as CSV, and unpack an archive."
    )


def _read_json_rows(file: Path, parsed: AnnotationFile) -> Iterable[tuple[str, Any]]:
    document = parse_json(file.read_bytes(), str(file))
    match document:
        case {"images": list(images), "annotations": list(annotations)}:
            return _read_coco_rows(file, images, annotations, parsed.errors)
        case {"images": list(images)}:  # Karpathy
            parsed.name = str(document.get("dataset") or "")
            return _enumerate_entries(f"{file}, image", images)
        case {"annotations": list(annotations)}:  # RSICap
            return _enumerate_entries(f"{file}, annotation", annotations)
        case list():
            return _enumerate_entries(f"{file}, entry", document)
        case dict() if document and all(map(_is_nwpu_class, document.values())):
            parsed.name = "NWPU"
            return (
                (source_location, {**entry, "filepath": class_name})
                for class_name, entries in document.items()
                for source_location, entry in _enumerate_entries(
                    f"{file}, {class_name} image", entries
                )
            )
        case dict() if document and all(map(_is_image_key, document)):
            return (
                (f"{file}, key {key[:200]!r}", {"imageid": key, "captions": captions})
                for key, captions in document.items()
            )
    raise UserError(
        f'{file} has an unsupported schema. Expected Karpathy JSON ("images" with "sentences"), '
        'COCO captions ("images" and "annotations"), NWPU-Captions, a list of objects with '
        '"file_name" and "caption", or an object from image id or file name to captions.'
    )


def _is_image_key(key: str) -> bool:
    """Whether `key` can be an image id or a file name, unlike the keys of a configuration file."""
    return any(map(str.isdigit, key)) or key.lower().endswith(IMAGE_SUFFIXES)


def _is_nwpu_class(entries: Any) -> bool:
    return isinstance(entries, list) and all(isinstance(e, dict) and "raw" in e for e in entries)


def _read_coco_rows(
    file: Path, images: list[Any], annotations: list[Any], errors: list[str]
) -> Iterator[tuple[str, Any]]:
    captions: dict[int | str, list[Any]] = {}
    for source_location, annotation in _enumerate_entries(f"{file}, annotation", annotations):
        match annotation:
            case {"image_id": int(image_id) | float(image_id) | str(image_id), "caption": caption}:
                captions.setdefault(_parse_image_id(image_id), []).append(caption)
            case _:
                errors.append(f'{source_location} requires an "image_id" and a "caption".')
    unlisted_ids = dict.fromkeys(captions)
    for source_location, image in _enumerate_entries(f"{file}, image", images):
        match image:
            case {"id": int(image_id) | float(image_id) | str(image_id)}:
                image_id = _parse_image_id(image_id)
                unlisted_ids.pop(image_id, None)
                yield (
                    source_location,
                    {**image, "cocoid": image_id, "captions": captions.get(image_id, [])},
                )
            case _:
                errors.append(f'{source_location} requires an "id".')
    errors.extend(
        f'{file} has captions for image {image_id}, which "images" does not list. Add it there.'
        for image_id in unlisted_ids
    )


def _enumerate_entries(prefix: str, entries: list[Any]) -> Iterator[tuple[str, Any]]:
    return ((f"{prefix} {number}", entry) for number, entry in enumerate(entries, start=1))


def _is_header(names: list[str]) -> bool:
    has_key = any(name in FILE_FIELDS or name in ID_FIELDS for name in names)
    return has_key and bool(_find_caption_fields(names))


def _find_caption_fields(names: Iterable[str]) -> list[str]:
    """Returns the fields with one stem, such as caption; captions; or raw, raw1 and raw2."""
    for stem in CAPTION_FIELDS:
        if fields := [name for name in names if name.rstrip("0123456789") in (stem, f"{stem}s")]:
            return sorted(fields)
    return []


def _parse_record(source_location: str, row: Row) -> Record:
    filename = _get_first_value(row, FILE_FIELDS)
    images = [value for value in row.values() if isinstance(value, EmbeddedImage)]
    embedded = next((row[name] for name in FILE_FIELDS if row.get(name) in images), None)
    embedded = embedded or (images[0] if len(images) == 1 else None)
    raw_image_id = _get_first_value(row, ID_FIELDS)
    if embedded and not isinstance(filename, str):
        filename = embedded.name
    elif raw_image_id is not None and row.keys().isdisjoint(FILE_FIELDS):
        # VRSBench's ids are file names, and references for scoring need no image.
        filename = str(_parse_image_id(raw_image_id))
    if not isinstance(filename, str):
        raise UserError(f'{source_location} has no file name. Set "file_name" to a string.')
    if not filename.isascii() and any("\ud800" <= character <= "\udfff" for character in filename):
        raise UserError(
            f"{source_location}: the file name {filename!r} is not valid Unicode. Rename it."
        )
    filename = _normalize_path(filename)
    image_path = filename
    if embedded:
        image_path = str(embedded.path)
    elif isinstance(row.get("filepath"), str):
        # Karpathy's "filepath" is a directory; in a table it is usually the full path.
        image_path = _normalize_path(row["filepath"])
        if posixpath.basename(image_path) != posixpath.basename(filename):
            image_path = posixpath.normpath(posixpath.join(image_path, filename))

    split_text = _get_first_value(row, SPLIT_FIELDS)
    split = None if split_text is None else find_split(str(split_text))
    if split_text is not None and split is None:
        raise UserError(
            f"{source_location}: {split_text!r} is not a split. Use train, val or test."
        )

    image_id = None if raw_image_id is None else _parse_image_id(raw_image_id)
    captions = _parse_captions(source_location, row)
    return Record(
        source_location,
        filename,
        image_path,
        captions,
        split,
        image_id,
        is_embedded=bool(embedded),
    )


def _parse_captions(source_location: str, row: Row) -> tuple[str, ...]:
    values = [row[name] for name in _find_caption_fields(row)]
    if not values and (answer := get_first_turn(row, ANSWER_ROLES)) is not None:
        values = [answer]
    if not values:
        raise UserError(f'{source_location} has no caption. Set the "caption" field.')
    if len(values) > 1:  # an image with fewer captions leaves some numbered columns blank
        values = [value for value in values if not _is_blank(value)]
    captions = []
    for value in values:
        for caption in value if isinstance(value, list) else [value]:
            if isinstance(caption, dict):  # Karpathy's "tokens" differ from "raw" and contain typos
                caption = caption.get("raw", caption.get("caption", caption))
            if not isinstance(caption, str | None):
                raise UserError(
                    f'{source_location}: a caption must be a string or {{"raw": string}}, got '
                    f"{type(caption).__name__}."
                )
            items = parse_list_cell(" ".join((caption or "").split()), source_location)
            captions += [" ".join(item.split()) for item in items]
    return tuple(captions)


def _get_first_value(row: Row, names: Iterable[str]) -> Any:
    return next((row[name] for name in names if not _is_blank(row.get(name))), None)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _normalize_path(text: str) -> str:
    return posixpath.normpath(text.strip().replace("\\", "/"))


def _parse_image_id(value: Any) -> int | str:
    """Maps 7, 7.0 and "7" to the integer 7, but keeps "007" as a string."""
    text = str(value).strip()
    number = re.fullmatch(r"(0|[1-9][0-9]{0,18})(\.0)?", text)
    return int(number[1]) if number else text

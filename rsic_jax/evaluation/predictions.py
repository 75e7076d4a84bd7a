"""Reads any system's captions and pairs them with references; writes COCO results."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rsic_jax.data.annotations import Annotations, Example
from rsic_jax.data.formats import MAX_ANNOTATION_BYTES
from rsic_jax.data.tables import (
    Row,
    normalize_field_name,
    parse_json,
    parse_list_cell,
    read_csv_rows,
    read_json_lines,
)
from rsic_jax.evaluation.columns import (
    KEY_FIELDS,
    MAX_PREDICTION_CHARACTERS,
    are_reference_copies,
    select_caption_column,
)
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.files import write_text
from rsic_jax.utils.outputs import OutputKind

MAX_LISTED_EXAMPLES = 5
FORMAT_EXAMPLE = '[{"image_id": 80, "caption": "a field"}, ...]'


@dataclass(frozen=True)
class PredictionSet:
    """One system's captions for the images of a split.

    Attributes:
        name: The system's label in tables and messages.
        split: The split's label, which may also be "all" or "part of test".
        examples: The images to score, with their references.
        captions: One caption per example.
        training_captions: The captions of the training split; empty if they are unknown.
        notes: Remarks on the inputs, to print with the scores.
        is_from_model: True for a run or a model file, and False for a predictions file.
    """

    name: str
    split: str
    examples: Sequence[Example]
    captions: Sequence[str]
    training_captions: Sequence[str] = ()
    notes: Sequence[str] = ()
    is_from_model: bool = False


class _LocatedRow(NamedTuple):
    source_location: str
    row: Row


def write_coco_results(path: Path, predictions: PredictionSet) -> None:
    results = [
        {"image_id": example.id, "caption": caption}
        for example, caption in zip(predictions.examples, predictions.captions, strict=True)
    ]
    text = json.dumps(results, indent=1)
    write_text(path, f"{text}\n{_encode_checksum(text)}\n")


def _encode_checksum(text: str) -> str:
    """Returns the CRC-32 of `text` as 32 spaces and tabs, which JSON parsers ignore.

    COCO results have no field for metadata, and human references or another system's results can
    have the same shape. This last line identifies an unedited output of `write_coco_results`.
    """
    return f"{zlib.crc32(text.encode()):032b}".translate(str.maketrans("01", " \t"))


def _is_saved_results(path: Path, *, require_checksum: bool = True) -> bool:
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        return False
    content = path.read_text("utf-8")
    text = content.rstrip()
    if content == f"{text}\n{_encode_checksum(text)}\n":
        return True
    if require_checksum or not text.startswith('[\n {\n  "image_id": '):
        return False
    return content == json.dumps(parse_json(text, str(path)), indent=1) + "\n"


SAVED_RESULTS = OutputKind("an unedited results file of `rsic evaluate`", _is_saved_results)
# Runs of release 0.1.0 have results without a checksum at the default path.
RUN_RESULTS = SAVED_RESULTS._replace(
    matches=lambda path: _is_saved_results(path, require_checksum=False)
)


def read_predictions(
    path: Path,
    references: Annotations,
    split: str,
    *,
    partial: bool = False,
    caption_column: str | None = None,
) -> PredictionSet:
    """Reads a predictions file, and orders its captions like the images of `split`.

    Args:
        path: A JSON, JSON-lines or CSV file, keyed by image id or filename.
        references: The data set that the keys refer to.
        split: The split to score. If `references` has no given splits and the file has images
            outside the assigned one, all images are scored.
        partial: Whether the file may omit images of the split.
        caption_column: The column or key to score. By default it is inferred.

    Raises:
        UserError: If the file is malformed, or its images differ from those of the split.
    """
    rows = _match_rows(path, references)
    reference_texts = [example.captions for example in rows]
    table = [row for _, row in rows.values()]
    column = select_caption_column(str(path), table, reference_texts, caption_column)
    captions = {example: _get_caption(row, column) for example, row in rows.items()}
    notes = list(references.notes)
    if column != "caption" and caption_column is None:
        notes.append(f"The predictions of {path} were read from its column {column!r}.")
    if are_reference_copies(list(captions.values()), reference_texts):
        notes.append(
            f"Every caption of {path} equals a reference. Check that they are predictions."
        )
    examples, training_examples = references.get_split(split), references.get_split("train")
    split_examples = set(examples)
    out_of_split_examples = [example for example in captions if example not in split_examples]
    if out_of_split_examples and not references.has_given_splits:
        # `read_annotations` assigned the splits, and this system did not use that assignment.
        split, examples, training_examples = "all", list(references.examples), []
    elif out_of_split_examples:
        actual_split = out_of_split_examples[0].split
        raise UserError(
            f"{path} has {len(out_of_split_examples):,} of its {len(captions):,} images outside "
            f"the {split} split of {references.source}: {_format_examples(out_of_split_examples)}. "
            f"The first is in {actual_split}. Use `split={actual_split}` to score that split; "
            "otherwise check that the ids belong to this data set."
        )
    if not partial and (missing := [example for example in examples if example not in captions]):
        raise UserError(
            f"{path} covers {len(captions):,} of the {len(examples):,} images to score in "
            f"{references.source}. It lacks {_format_examples(missing)}. Add them, or use "
            "`partial` for scores that cannot be compared with those of the full split."
        )
    scored_examples = [example for example in examples if example in captions]
    return PredictionSet(
        name=str(path) if caption_column is None else f"{path} ({caption_column})",
        split=split if len(scored_examples) == len(examples) else f"part of {split}",
        examples=scored_examples,
        captions=[captions[example] for example in scored_examples],
        training_captions=[text for example in training_examples for text in example.captions],
        notes=notes,
    )


def _match_rows(path: Path, references: Annotations) -> dict[Example, _LocatedRow]:
    """Returns the row of each image that `path` has a prediction for."""
    example_by_key = {str(example.id): example for example in references.examples}
    example_by_key |= {example.filename: example for example in references.examples}
    rows: dict[Example, _LocatedRow] = {}
    for source_location, entry in _read_entries(path):
        if not isinstance(entry, dict):
            raise UserError(f"{source_location} is not an object. Expected {FORMAT_EXAMPLE}.")
        row = {normalize_field_name(name): value for name, value in entry.items()}
        value = next((row[name] for name in KEY_FIELDS if row.get(name) not in (None, "")), None)
        if value is None:
            raise UserError(f'{source_location} names no image. Add "image_id" or "file_name".')
        key = str(value).strip()
        example = next(filter(None, map(example_by_key.get, _generate_key_variants(key))), None)
        if example is None:
            raise UserError(
                f"{source_location}: {key[:200]!r} is not an image id or a filename in "
                f"{references.source}, whose first image is "
                f"{_format_examples(references.examples[:1])}. "
                "Check that both files belong to the same data set."
            )
        if example in rows:
            raise UserError(
                f"{source_location} is a second caption for {_format_examples([example])}, after "
                f"{rows[example].source_location}. Keep one caption for each image."
            )
        rows[example] = _LocatedRow(source_location, row)
    if not rows:
        raise UserError(f"{path} contains no predictions. Expected {FORMAT_EXAMPLE}.")
    return rows


def _generate_key_variants(key: str) -> Iterator[str]:
    """Yields `key` and its path suffixes, longest first, since `rsic caption` prints full paths."""
    parts = key.replace("\\", "/").split("/")
    yield from ("/".join(parts[start:]) for start in range(len(parts)))
    yield key.removesuffix(".0")  # an integer id that was stored as a float


def _get_caption(located_row: _LocatedRow, column: str) -> str:
    source_location, row = located_row
    caption = row.get(column)
    if isinstance(caption, str) and len(caption) <= MAX_PREDICTION_CHARACTERS:
        caption = parse_list_cell(caption, source_location)
    if isinstance(caption, list) and len(caption) == 1:  # pycocoevalcap's input format
        [caption] = caption
    if not isinstance(caption, str):
        raise UserError(f'{source_location} needs one "{column}", as text. Use "" for no caption.')
    if len(caption) > MAX_PREDICTION_CHARACTERS:
        raise UserError(
            f"{source_location} has a caption of {len(caption):,} characters; the limit is "
            f"{MAX_PREDICTION_CHARACTERS:,}. Shorten it."
        )
    return caption


def _read_entries(path: Path) -> Iterable[tuple[str, Any]]:
    """Returns each entry's source location and its unvalidated value."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. `predictions` takes JSON, JSON lines or CSV.")
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise UserError(f"{path} is over {MAX_ANNOTATION_BYTES / 1e6:.0f} MB. Drop unused fields.")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return read_json_lines(path)
    if path.suffix.lower() in (".csv", ".tsv"):
        errors: list[str] = []
        rows = list(read_csv_rows(path, _is_header, errors))
        if errors:
            raise UserError(errors[0])
        return rows

    content = path.read_bytes()
    entries = parse_json(content, str(path))
    if isinstance(entries, dict):  # {image: caption}, read as pairs to preserve duplicate keys
        keys = [key for key, _ in json.loads(content, object_pairs_hook=tuple)]
        return [(f"{path}, key {key[:200]!r}", _convert_to_row(key, entries[key])) for key in keys]
    if not isinstance(entries, list):
        raise UserError(f"{path} is not a list of predictions. Expected {FORMAT_EXAMPLE}.")
    return [(f"{path}, entry {number}", entry) for number, entry in enumerate(entries, start=1)]


def _convert_to_row(key: str, value: Any) -> Row:
    match value:
        case dict(row) | [dict(row)]:  # the second is pycocoevalcap's {id: [{"caption": ...}]}
            return row | {"id": key}
    return {"id": key, "caption": value}


def _is_header(names: list[str]) -> bool:
    nonempty_names = [name for name in names if name]
    return len(nonempty_names) > 1 and any(name in KEY_FIELDS for name in nonempty_names)


def _format_examples(examples: Sequence[Example]) -> str:
    names = [
        example.filename + (f" (id {example.id})" if example.id != example.filename else "")
        for example in examples[:MAX_LISTED_EXAMPLES]
    ]
    omitted_count = len(examples) - len(names)
    return ", ".join(names) + (f" and {omitted_count:,} more" if omitted_count else "")

"""Reads CSV, JSON lines and JSON files into plain rows and values."""

import ast
import csv
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from rsic_jax.utils.errors import UserError

MAX_TITLE_LINES = 20
DELIMITERS = ",;\t|"

FLICKR_TOKEN_LINE = re.compile(r"([^\t]+)#\d+\t(.*)")  # 1.jpg#0<TAB>A caption
_QUOTED_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_PRINTED_LIST = re.compile(r"""\[\s*['"].*['"]\s*,?\s*\]""")

Row = dict[str, Any]


def normalize_field_name(text: str) -> str:
    """Maps "File Name", "file_name" and "filename" to the same text."""
    return re.sub(r"[\s_-]+", "", text).lower()


def parse_json(text: str | bytes, source_location: str) -> Any:
    try:
        return json.loads(text)
    except UnicodeDecodeError as error:
        raise UserError(f"{source_location} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        # `source_location` already has the line number of a JSON-lines file.
        cause = str(error).replace(": line 1 column", ": column")
        raise UserError(
            f"{source_location} is not valid JSON: {cause}. Fix it or download it again."
        ) from error


def read_json_lines(file: Path) -> Iterator[tuple[str, Any]]:
    """Yields each line's source location and its value."""
    for line_number, line in enumerate(_read_lines(file), start=1):
        if line.strip():
            source_location = f"{file}, line {line_number}"
            yield source_location, parse_json(line.strip(), source_location)


def parse_list_cell(text: str, source_location: str) -> list[str]:
    """Returns the items of a list as JSON, Python or NumPy prints it, or else `[text]`."""
    if not _PRINTED_LIST.fullmatch(text):
        return [text]
    with suppress(ValueError, RecursionError):
        items = json.loads(text)
        if all(isinstance(item, str) for item in items):
            return items
    # Item by item, since NumPy prints no commas and Python would concatenate its strings.
    if not _QUOTED_STRING.sub("", text[1:-1]).strip(", "):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in _QUOTED_STRING.findall(text)]
    raise UserError(
        f"{source_location} contains a malformed list. Give each caption a separate row."
    )


def is_token_file(file: Path) -> bool:
    return bool(FLICKR_TOKEN_LINE.match(next(filter(str.strip, _read_lines(file)), "")))


def read_token_rows(file: Path, errors: list[str]) -> Iterator[tuple[str, Row]]:
    """Yields the rows of a Flickr token file, and appends malformed lines to `errors`."""
    for line_number, line in enumerate(_read_lines(file), start=1):
        if match := FLICKR_TOKEN_LINE.match(line):
            yield f"{file}, line {line_number}", {"filename": match[1], "caption": match[2]}
        elif line.strip():
            errors.append(f"{file}, line {line_number} is not FILE#NUMBER, a tab and a caption.")


def read_csv_rows(
    file: Path, is_header: Callable[[list[str]], bool], errors: list[str]
) -> Iterator[tuple[str, Row]]:
    """Yields each row's source location and its cells by normalized column name.

    Args:
        file: A table with any of `DELIMITERS`.
        is_header: Identifies the header by its normalized names. Earlier lines are skipped.
        errors: Receives a message for each row with too many cells.
    """
    lines = _read_lines(file)
    header_line, delimiter, header = _find_header(file, lines, is_header)
    rows = [
        (source_location, cells)
        for source_location, cells in _split_into_cells(file, lines, delimiter, header_line)
        if any(cell.strip() for cell in cells)
        and [normalize_field_name(cell) for cell in cells[: len(header)]]
        != header  # as in concatenated files
    ]
    # Extra blank cells in every row are padding; in only some rows they indicate shifted columns.
    column_count = max(len(header), min((len(cells) for _, cells in rows), default=0))
    for source_location, cells in rows:
        if len(cells) > column_count or any(cell.strip() for cell in cells[len(header) :]):
            errors.append(
                f"{source_location} has more cells than the header's {len(header)}. "
                f'Put a caption that contains {delimiter!r} in "double quotes".'
            )
        else:
            yield source_location, dict(zip(header, chain(cells, repeat("")), strict=False))


def _split_into_cells(
    file: Path, lines: Iterator[str], delimiter: str, line_offset: int
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = line_offset + 1
    try:
        for cells in reader:
            yield f"{file}, line {line_number}", cells
            line_number = line_offset + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file}, line {line_number}: {error}. Look for a stray or unclosed quote; inside a "
            'quoted caption, write a quote as "".'
        ) from error


def _read_lines(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            yield from lines
    except UnicodeDecodeError as error:
        raise UserError(
            f'{file} is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error


def _find_header(
    file: Path, lines: Iterator[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """Consumes `lines` up to the header. Returns its line number, delimiter and column names."""
    for line_number, line in zip(range(1, MAX_TITLE_LINES + 2), lines, strict=False):
        for delimiter in DELIMITERS:
            line_prefix = line[: csv.field_size_limit()]
            cells = next(csv.reader([line_prefix], delimiter=delimiter, skipinitialspace=True), [])
            names = [normalize_field_name(cell) for cell in cells]
            if not is_header(names):
                continue
            while not names[-1]:
                names.pop()  # so that cells after the last named column are detected
            nonempty_names = [name for name in names if name]
            if len(set(nonempty_names)) < len(nonempty_names):
                raise UserError(
                    f"{file}, line {line_number}: two columns share a name. "
                    "For several captions per row, use caption_1, caption_2 and so on."
                )
            return line_number, delimiter, names
    raise UserError(
        f"{file} has no header that names a file column and a caption column. "
        "Start it with a line such as: file_name,caption"
    )

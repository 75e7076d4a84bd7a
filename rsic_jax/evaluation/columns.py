"""Selects the column of a predictions table that contains the system's captions."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from rsic_jax.data.formats import FILE_FIELDS, ID_FIELDS, SPLIT_FIELDS
from rsic_jax.data.tables import Row, normalize_field_name
from rsic_jax.text.markers import remove_markers
from rsic_jax.text.tokenizer import tokenize
from rsic_jax.utils.errors import UserError

MAX_PREDICTION_CHARACTERS = 10_000  # allows the paragraphs of a large language model

# Filenames take precedence over ids, which are ambiguous: UCM's imgid 80 is 81.tif.
KEY_FIELDS = (*FILE_FIELDS, *ID_FIELDS, "id")

# Patterns to search for in normalized column names. The first match gives the column's role.
COLUMN_ROLES = {
    "metadata": r"(id|class|score|prob|confidence|time|date|name|path|url|type|tokens|config)s?$"
    r"|(pred.*label)|prompt|question|instruction|input|^(model|error|words|concepts)$",
    "reference": r"truth|^gts?|gts?$|^refs?(\d|cap|text|$)|refs?$|reference|target|gold|^true"
    r"|human|actual|expected|label",
    "prediction": r"pred|generat|^gen(cap|text|$)|hyp(oth|s?$)|candidate"
    r"|^model(caption|output|answer|response)",
    "generic": r"^(caption|sentence|raw|text|description|answer|output|response|result)s?$",
}
_NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false|nan", re.IGNORECASE)


def select_caption_column(
    source_name: str,
    rows: Sequence[Row],
    references: Sequence[Collection[str]],
    caption_column: str | None = None,
) -> str:
    """Returns the name of the column to score.

    Args:
        source_name: Name of the table, for error messages.
        rows: The table's rows, with keys from `normalize_field_name`.
        references: The reference captions of each row's image.
        caption_column: Name of the column to score, or None to infer it.

    Raises:
        UserError: If `caption_column` is absent, or is None and the column is ambiguous.
    """
    all_names = dict.fromkeys(name for row in rows for name in row if name)
    names = [name for name in all_names if name not in (*KEY_FIELDS, *SPLIT_FIELDS)]
    if caption_column is not None:
        if normalize_field_name(caption_column) not in all_names:
            raise UserError(
                f"{source_name} has no column {caption_column!r}. Set `caption_column` to one of: "
                f"{', '.join(names)}."
            )
        return normalize_field_name(caption_column)

    values = {name: [row[name] for row in rows if name in row] for name in names}
    roles = {name: _get_role(name) for name in names if not _is_numeric(values[name])}

    def select_names(*selected_roles: str | None) -> list[str]:
        return [name for name, role in roles.items() if role in selected_roles]

    candidates = select_names("prediction")
    if not candidates:
        candidates = select_names("generic")
        candidates += [name for name in select_names(None) if any(map(_is_phrase, values[name]))]
        fallback_names = select_names("generic", "metadata", None)
        if len(candidates) == 1 and len(fallback_names) > 1:
            # The prediction column's name may match the "metadata" pattern.
            captions = [row.get(candidates[0]) for row in rows]
            if are_reference_copies(captions, references):
                candidates = fallback_names
    if len(candidates) == 1:
        return candidates[0]
    if not names:
        return "caption"  # the caller reports the first row that lacks it
    cause = "several candidate columns" if candidates else "no recognized column"
    raise UserError(
        f"{source_name} has {cause} for the predictions: {', '.join(candidates or names)}. "
        "Set `caption_column` to the column to score."
    )


def are_reference_copies(captions: Sequence[Any], references: Sequence[Collection[str]]) -> bool:
    """Whether each of `captions` has the tokens of a reference caption of its image."""
    for caption, image_references in zip(captions, references, strict=True):
        text = caption[0] if isinstance(caption, list) and caption else caption
        if not isinstance(text, str):
            return False
        tokens = tokenize(remove_markers(text[:MAX_PREDICTION_CHARACTERS]))
        if tokens not in map(tokenize, image_references):
            return False
    return True


def _get_role(name: str) -> str | None:
    return next((role for role, pattern in COLUMN_ROLES.items() if re.search(pattern, name)), None)


def _is_numeric(values: list[Any]) -> bool:
    nonempty_values = [value for value in values if value not in (None, "")]
    return bool(nonempty_values) and all(
        _NUMBER_PATTERN.fullmatch(str(value).strip()) for value in nonempty_values
    )


def _is_phrase(value: Any) -> bool:
    """Whether `value` is or contains text with two consecutive words."""
    return bool(re.search(r"[^\W\d]\s+[^\W\d]", str(value)))

"""Removes the start, end and padding tokens that captioning systems leave in text."""

import re

_TOKEN_NAMES = (
    "s|start|end|stop|pad|bos|eos|sos|boc|eoc|cls|sep|null|startseq|endseq|eot_id|im_start|im_end"
    "|(?:start|begin|end)_?of_?(?:text|turn|sentence|sequence|utterance)"
)
# <unk> is absent: it replaces a word, so removing it would join n-grams that were not adjacent.
_MARKER = re.compile(
    rf"<[/|]?(?:{_TOKEN_NAMES})\|?>|\[(?:start|end|pad|bos|eos|sos|cls|sep)\]"
    r"|\b(?:start|end)seq\b",
    re.IGNORECASE,
)


def remove_markers(caption: str) -> str:
    """Returns `caption` without tokens such as <start>, </s> and [PAD], or else unchanged."""
    text, marker_count = _MARKER.subn(" ", caption)
    return " ".join(text.split()) if marker_count else caption


def describe_markers(source_name: str, captions: list[str]) -> list[str]:
    """Returns a note on the markers in `captions`, or an empty list if they have none."""
    matches = list(filter(None, map(_MARKER.search, captions)))
    if not matches:
        return []
    return [
        f"Start, end and padding markers such as {matches[0][0]} were removed from "
        f"{len(matches):,} of the captions of {source_name}."
    ]

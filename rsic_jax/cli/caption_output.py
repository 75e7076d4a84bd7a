"""The output formats of `rsic caption`."""

import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rsic_jax.utils.spreadsheet import escape_csv_formula

if TYPE_CHECKING:
    from rsic_jax.inference.caption import Caption

CaptionRecord = dict[str, Any]
RecordWriter = Callable[[CaptionRecord], None]


def create_record(path: Path, caption: "Caption", alternative_count: int) -> CaptionRecord:
    record: CaptionRecord = {"image": str(path), **caption.to_record()}
    if alternative_count:
        record["alternatives"] = [
            {"caption": alternative.text, "confidence": round(alternative.confidence, 3)}
            for alternative in caption.alternatives[:alternative_count]
        ]
    return record


def _create_text_writer(alternative_count: int) -> RecordWriter:
    def write_record(record: CaptionRecord) -> None:
        path = "".join(char if char.isprintable() else "?" for char in record["image"])
        text = record["caption"] or "no caption"
        suffix = ", unfamiliar" if record["unfamiliar"] else ""
        print(f"{path}: {text} (confidence {record['confidence']:.2f}{suffix})")
        for alternative in record.get("alternatives", []):
            print(f"  or: {alternative['caption']} ({alternative['confidence']:.2f})")

    return write_record


def _create_jsonl_writer(alternative_count: int) -> RecordWriter:
    return lambda record: print(json.dumps(record))


def _create_csv_writer(alternative_count: int) -> RecordWriter:
    columns = ["image", "caption", "confidence", "unfamiliar"]
    for rank in range(2, 2 + alternative_count):
        columns += [f"caption_{rank}", f"confidence_{rank}"]
    writer = csv.DictWriter(sys.stdout, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()

    def write_record(record: CaptionRecord) -> None:
        for rank, alternative in enumerate(record.pop("alternatives", []), 2):
            record |= {f"{name}_{rank}": value for name, value in alternative.items()}
        writer.writerow(
            {name: escape_csv_formula(x) if isinstance(x, str) else x for name, x in record.items()}
        )

    return write_record


WRITER_FACTORIES = {
    "text": _create_text_writer,
    "jsonl": _create_jsonl_writer,
    "csv": _create_csv_writer,
}

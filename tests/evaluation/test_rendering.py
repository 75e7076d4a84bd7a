import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest

from rsic_jax.data.annotations import Example
from rsic_jax.evaluation.comparison import compare_systems
from rsic_jax.evaluation.predictions import PredictionSet
from rsic_jax.evaluation.published import BENCHMARKS
from rsic_jax.evaluation.rendering import render_comparison
from rsic_jax.utils.spreadsheet import escape_csv_formula

CAPTIONS = ["a road by many trees", "a big blue lake"]
EXAMPLES = [Example(i, f"{i}.png", Path(), (c,), "test") for i, c in enumerate(CAPTIONS)]


def create_comparison(name="run"):
    return compare_systems([PredictionSet(name, "test", EXAMPLES, CAPTIONS)], include_meteor=False)


@pytest.mark.parametrize(
    ("format_name", "name", "expected"),
    [
        ("table", "a\x1b[2J\nb", "a [2J b"),
        ("markdown", "a|b_c <i>\n[x](y)", r"| a\|b\_c \<i\> \[x\](y) |"),
        ("latex", r"[a]_50% & \input{x}", r"{[}a]\_50\% \& \textbackslash{}input\{x\} &"),
    ],
)
def test_system_names_are_escaped(format_name, name, expected):
    assert expected in render_comparison(create_comparison(name), format_name)


def test_csv_has_numbers_in_named_columns_and_no_formula():
    first_row, *_ = csv.DictReader(
        io.StringIO(render_comparison(create_comparison("=1+1,x"), "csv"))
    )
    assert (first_row["system"], first_row["BLEU-4"], first_row["METEOR"]) == (
        "'=1+1,x",
        "100.00",
        "",
    )


@pytest.mark.parametrize("cell", ["=A1", "+1", "-1", "@x", " =A1", "\tx"])
def test_csv_formulas_are_escaped(cell):
    assert escape_csv_formula(cell) == f"'{cell}"
    assert escape_csv_formula(f"a{cell}") == f"a{cell}"


@pytest.mark.parametrize("format_name", ["table", "json", "markdown", "latex"])
def test_published_rows_include_their_notes(format_name):
    assert "228.56" not in render_comparison(create_comparison(), format_name)
    text = render_comparison(replace(create_comparison(), benchmark=BENCHMARKS[1]), format_name)
    assert "228.56" in text
    assert "misprint" in text
    assert "METEOR is absent" in text

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rsic_jax.text.tokenizer import detokenize, tokenize, tokenize_lines
from tests.metrics.coco import java_tokenize, needs_java, random_captions

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Two Runways cross .", "two runways cross"),
        ("Roads, trees; and a pond...", "roads trees and a pond"),
        ("It isn't the farm's, and cannot be", "it is n't the farm 's and can not be"),
        ("It\u2019s a “T-shaped” pier—empty", "it 's a t-shaped pier empty"),
        ("a dam (dry) [east]", "a dam -lrb- dry -rrb- -lsb- east -rsb-"),
        ("1,000 cars on 3.5km, 35km or 50%", "1,000 cars on 3.5 km 35km or 50 %"),
        ("St. Mary's Rd., U.S. etc.", "st. mary 's rd. u.s. etc."),
        ("one\nline\r\nonly ||| here", "one line only | | | here"),
        ("an <unk> roof", "an <unk> roof"),
        ("Поле у реки.", "поле у реки"),  # noqa: RUF001
        ("नदी के किनारे खेत", "नदी के किनारे खेत"),
        ("ทุ่งนา 农田", "ทุ่งนา 农田"),
        ("cafe\u0301 roof\x00\ud800", "café roof"),
        (" ... ", ""),
    ],
)
def test_tokenize_returns_expected_tokens(text, tokens):
    assert tokenize(text) == tokens.split()


def test_period_after_final_initial_depends_on_next_caption():
    lines = tokenize_lines(["like an L.", "The pier is an L.", "two piers"])
    assert [tokens[-1] for tokens in lines] == ["l", "l.", "piers"]


@needs_java
def test_tokens_match_the_java_tokenizer():
    captions = random_captions(seed=0, count=5000)
    expected = java_tokenize([captions])[0]
    actual = [" ".join(tokens) for tokens in tokenize_lines(captions)]
    rows = zip(captions, actual, expected, strict=True)
    assert [row for row in rows if row[1] != row[2]] == []


@deterministic
@given(st.text())
def test_tokens_contain_no_separators(text):
    for token in tokenize(text):
        assert token.splitlines() == [token]
        assert " " not in token
        assert "|||" not in token


@deterministic
@given(st.lists(st.text(st.characters(categories=["Lo", "Mn", "Mc"]), min_size=1)))
def test_words_of_any_script_are_not_split(words):
    assert tokenize(" ".join(words)) == [unicodedata.normalize("NFC", word) for word in words]


@deterministic
@given(st.text(st.characters(categories=["Lo", "Mn", "P", "Zs"])))
def test_all_letters_are_preserved(text):
    def list_letters(text):
        return [char for char in text if unicodedata.category(char) in ("Lo", "Mn")]

    expected = list_letters(unicodedata.normalize("NFC", text))
    assert list_letters("".join(tokenize(text))) == expected


def test_detokenize_restores_spacing():
    text = "the farm's pond (50% dry) isn't 1 1/2 km wide"
    assert detokenize(tokenize(text)) == text


@deterministic
@given(st.lists(st.sampled_from(tokenize("a road 's is n't (3) [t-shaped] 2.5 % $ & u.s. can"))))
def test_detokenize_round_trips(tokens):
    assert tokenize(detokenize(tokens)) == tokens

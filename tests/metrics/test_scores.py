import random

import numpy as np
import pytest

from rsic_jax.metrics.bootstrap import (
    compute_bootstrap_scores,
    compute_confidence_interval,
    compute_p_values,
)
from rsic_jax.metrics.scores import (
    References,
    SufficientStatistics,
    compute_image_cider,
    compute_weighted_scores,
    corpus_scores,
)
from rsic_jax.text.tokenizer import tokenize_lines
from tests.metrics.coco import compute_coco_scores, java_tokenize, needs_java, random_captions

REFERENCES = [random_captions(seed, 1 + seed % 5, max_phrase_count=12) for seed in range(60)]
REFERENCES[0].append("a pier 1 1/2 km long, like an L.")
REFERENCES[5].append("...")
CAPTIONS = [
    " ".join(word for word in image[-1].split() if random.Random(word).random() < 0.8)
    for image in REFERENCES
]
CAPTIONS[:6] = ["a pier 1 1/2 km long", "", "two\nlines", "a ||| b", "an L.", ""]


@needs_java
def test_scores_match_pycocoevalcap_with_its_tokenizer():
    expected = compute_coco_scores(
        java_tokenize([[c] for c in CAPTIONS]), java_tokenize(REFERENCES)
    )
    assert corpus_scores(CAPTIONS, REFERENCES) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("captions", [["a road", "a lake"], ["", ""], ["a road by a b", "pond"]])
def test_scores_match_pycocoevalcap_when_an_ngram_order_has_no_match(captions):
    references = [["a road by trees", "a road"], ["a lake", "one big lake"]]
    expected = compute_coco_scores(
        {i: [c] for i, c in enumerate(captions)}, dict(enumerate(references))
    )
    assert corpus_scores(captions, references) == pytest.approx(expected, abs=1e-9)


def test_image_scores_average_to_the_corpus_score():
    expected = corpus_scores(CAPTIONS, REFERENCES)["CIDEr-D"]
    assert compute_image_cider(CAPTIONS, REFERENCES).mean() == pytest.approx(expected)


def test_weight_of_two_equals_a_duplicated_image():
    references = [["a road by many trees"], ["a big blue lake"], ["a field of corn"]]
    captions = ["a road by many cars", "a lake", "a field"]
    statistics = References(references).compute_statistics(tokenize_lines(captions))
    weighted = compute_weighted_scores(statistics, np.array([2, 1, 0]))
    repeated = corpus_scores(captions[:1] + captions[:2], references[:1] + references[:2])
    del weighted["CIDEr-D"], repeated["CIDEr-D"]  # its idf stays that of the full split
    assert weighted == pytest.approx(repeated)


def test_bootstrap_interval_of_a_mean_matches_the_normal_approximation():
    values = np.random.default_rng(1).normal(size=(400, 1))
    statistics = SufficientStatistics(("ROUGE-L",), values, lambda totals: totals / 400)
    standard_error = 100 * values.std() / 20
    z_scores = (
        compute_confidence_interval(compute_bootstrap_scores([statistics]))[:, 0]
        - 100 * values.mean()
    ) / standard_error
    assert z_scores == pytest.approx([-1.96, 1.96], abs=0.15)


def test_p_values_are_two_sided_and_never_zero():
    tenth_negative = np.r_[-np.ones(99), np.ones(900)]
    differences = np.stack([np.zeros(999), np.ones(999), tenth_negative, -tenth_negative], axis=1)
    assert compute_p_values(differences) == pytest.approx([1, 0.002, 0.2, 0.2])

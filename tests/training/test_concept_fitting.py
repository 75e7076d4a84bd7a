import numpy as np
import pytest

from rsic_jax.text.concepts import map_tokens_to_concepts
from rsic_jax.text.vocabulary import Vocabulary
from rsic_jax.training.concept_fitting import (
    calibrate_confidence,
    find_present_concepts,
    fit_concept_head,
)

VOCABULARY = Vocabulary(["a", "boat", "boats", "cloud", "field", "heron", "water"])
TOKEN_IDS = VOCABULARY.token_to_id


def encode_text(text):
    return VOCABULARY.encode_tokens(text.split())


def generate_data(image_count, seed):
    """The features determine boats and fields. Clouds are in a random fifth of the images."""
    rng = np.random.default_rng(seed)
    has_boat = rng.random(image_count) < 0.3
    pooled = rng.standard_normal((image_count, 24)) + 3 * has_boat[:, None] * (np.arange(24) < 8)
    texts = [["a boat", "boats water"] if x else ["a field"] for x in has_boat]
    for index in np.flatnonzero(rng.random(image_count) < 0.2):
        texts[index].append("a cloud")
    texts[0].append("a heron")
    return pooled.astype(np.float32), [list(map(encode_text, x)) for x in texts], has_boat


@pytest.mark.parametrize("image_count", [20, 600])
def test_probabilities_separate_held_out_images(image_count):
    pooled, captions, _ = generate_data(image_count, seed=0)
    head = fit_concept_head(pooled, captions, map_tokens_to_concepts(VOCABULARY))
    pooled, _, has_boat = generate_data(300, seed=1)
    probabilities = np.asarray(head.predict_tokens(pooled))
    assert np.mean((probabilities[:, TOKEN_IDS["boats"]] > 0.5) == has_boat) > 0.9
    assert (probabilities[:, TOKEN_IDS["a"]] == 1).all()
    assert probabilities[:, TOKEN_IDS["heron"]] == pytest.approx(1.5 / (image_count + 1), rel=1e-4)
    assert probabilities[:, TOKEN_IDS["cloud"]].mean() == pytest.approx(0.2, abs=0.15)


def test_confidence_is_calibrated_on_held_out_captions():
    pooled, training_captions, _ = generate_data(600, seed=0)
    head = fit_concept_head(pooled, training_captions, map_tokens_to_concepts(VOCABULARY))
    pooled, references, has_boat = generate_data(600, seed=1)
    candidates = [encode_text(text) for text in ("a boat", "a field", "a cloud")]
    head = calibrate_confidence(head, pooled, [candidates] * 600, references, training_captions)
    boat, field, cloud = np.transpose(
        [
            [head.compute_confidence(x, caption) for caption in candidates]
            for x in np.asarray(head.predict_tokens(pooled))
        ]
    )
    assert boat[has_boat].mean() > 0.8 > 0.1 > boat[~has_boat].mean()
    assert field[~has_boat].mean() > 0.8 > 0.1 > field[has_boat].mean()
    assert cloud.mean() == pytest.approx(0.2, abs=0.1)


def test_references_imply_concepts_that_they_omit():
    pooled, captions, _ = generate_data(200, seed=0)
    head = fit_concept_head(pooled, captions, map_tokens_to_concepts(VOCABULARY))
    [is_present] = find_present_concepts(head, [[encode_text("boats")]], captions)
    assert VOCABULARY.decode_tokens(np.flatnonzero(is_present)) == ["boat", "water"]

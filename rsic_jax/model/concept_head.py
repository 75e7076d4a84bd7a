"""A linear multi-label classifier of the concepts in an image, which verifies captions.

A language model completes a familiar sentence even if the image has only half of it. A linear
classifier has no such prior, and on unfamiliar imagery its probabilities fall toward base rates.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from rsic_jax.model.tokens import NO_CONCEPT

MIN_PROBABILITY = 1e-4


class ConceptHead(NamedTuple):
    """Concepts are identified by the token id of their singular, and token arrays are [vocab].

    Attributes:
        concept_ids: Each token's concept, or `NO_CONCEPT`.
        predicted_ids: [predicted], the concepts with enough images to have weights.
        mean: [channels], of the training features after the signed square root.
        std: [channels], of the same.
        kernel: [channels, predicted].
        bias: Each concept's logit for the mean features. For a rare one, that is its base rate.
        confidence_weights: Logistic regression weights for `extract_confidence_features`.
    """

    concept_ids: np.ndarray
    predicted_ids: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    confidence_weights: np.ndarray

    def predict_tokens(self, pooled: Float[Array, "batch channels"]) -> Float[Array, "batch vocab"]:
        """Returns the probability of each token's concept, and 1 for a token without one."""
        features = (jnp.sign(pooled) * jnp.sqrt(jnp.abs(pooled)) - self.mean) / self.std
        logits = jnp.tile(self.bias, (len(pooled), 1))
        logits = logits.at[:, self.predicted_ids].add(features @ self.kernel.astype(features.dtype))
        probabilities = jax.nn.sigmoid(logits[:, self.concept_ids]).clip(min=MIN_PROBABILITY)
        return jnp.where(self.concept_ids == NO_CONCEPT, 1, probabilities)

    def find_concepts(self, token_ids: Sequence[int]) -> np.ndarray:
        """Returns the distinct concepts that a caption names."""
        return np.setdiff1d(self.concept_ids[list(token_ids)], [NO_CONCEPT])

    def extract_confidence_features(
        self, token_probabilities: np.ndarray, token_ids: Sequence[int]
    ) -> np.ndarray:
        """Returns 1, the least probable named concept's logit, and the sum of log-probabilities."""
        probabilities = token_probabilities[self.find_concepts(token_ids)]
        lowest = probabilities.min(initial=1 - MIN_PROBABILITY)
        return np.array([1, np.log(lowest / (1 - lowest)), np.log(probabilities).sum()])

    def compute_confidence(
        self, token_probabilities: np.ndarray, token_ids: Sequence[int]
    ) -> float:
        """Returns the probability that a caption names nothing absent from its image.

        Args:
            token_probabilities: The image's row of `predict_tokens`.
            token_ids: The caption.
        """
        features = self.extract_confidence_features(token_probabilities, token_ids)
        return float(np.exp(-np.logaddexp(0, -features @ self.confidence_weights)))

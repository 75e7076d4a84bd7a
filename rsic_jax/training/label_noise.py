"""Finds training images whose captions describe a different scene.

A network memorizes even one such image, and then gives its caption to similar images. Detection
needs no class labels: the captions share almost no n-grams with those of the nearest neighbors.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rsic_jax.data.pipeline import EncodedCaptions, InputLoader, collate_examples
from rsic_jax.metrics.cider import CiderD
from rsic_jax.model.backbones import Activations
from rsic_jax.model.caption_model import Variables, run_frozen_stages
from rsic_jax.model.config import ModelConfig
from rsic_jax.model.ood_detector import apply_signed_sqrt, compute_moments
from rsic_jax.ops.precision import promote_to_float32
from rsic_jax.utils.prefetch import map_with_prefetch

NEIGHBOR_COUNT = 10
MAX_CAPTIONS_PER_IMAGE = 5
CHUNK_SIZE = 512  # rows of the distance matrix in memory at a time


def compute_pooled_features(
    model_config: ModelConfig, frozen: Variables, load_input: InputLoader, image_count: int
) -> np.ndarray:
    """Returns [images, channels]: the frozen stages' outputs, averaged over all other axes."""

    @jax.jit
    def pool_activations(frozen: Variables, inputs: Activations) -> jax.Array:
        activations = map(
            promote_to_float32, run_frozen_stages(model_config, frozen, inputs).values()
        )
        return jnp.concatenate([x.reshape(-1, x.shape[-1]).mean(0) for x in activations])

    def load_batch(image_index: int) -> dict[str, np.ndarray]:
        return collate_examples([load_input(image_index, 0)])

    frozen, batches = jax.device_put(frozen), map_with_prefetch(load_batch, range(image_count))
    return np.stack([np.array(pool_activations(frozen, batch)) for batch in batches])


def find_nearest_neighbors(pooled: np.ndarray) -> np.ndarray:
    """Returns [images, NEIGHBOR_COUNT] indices, by cosine similarity of standardized features."""
    features = apply_signed_sqrt(pooled)
    mean, std = compute_moments(features)
    features = (features - mean) / std
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-12
    chunks, neighbor_count = [], min(NEIGHBOR_COUNT, len(features) - 1)
    for start in range(0, len(features), CHUNK_SIZE):
        distances = -features[start : start + CHUNK_SIZE] @ features.T
        np.fill_diagonal(distances[:, start:], np.inf)
        order = np.argpartition(distances, neighbor_count - 1, axis=1)
        chunks.append(order[:, :neighbor_count].copy())  # a view would keep all of `order` alive
    return np.concatenate(chunks)


def compute_neighbor_scores(
    pooled: np.ndarray, captions: EncodedCaptions, cider: CiderD
) -> np.ndarray:
    """Returns the upper quartile of each image's CIDEr-D scores against its neighbors' captions.

    With that quantile, an unusual image needs only a few agreeing neighbors, but two or three
    images with the same wrong caption do not validate each other.
    """
    captions_without_eos = [
        [caption[:-1] for caption in image_captions[:MAX_CAPTIONS_PER_IMAGE]]
        for image_captions in captions
    ]
    scores = [
        [cider.score_pairs(candidates, captions_without_eos[index]).mean() for index in neighbors]
        for candidates, neighbors in zip(
            captions_without_eos, find_nearest_neighbors(pooled), strict=True
        )
    ]
    return np.quantile(scores, 0.75, axis=1)


def find_mislabeled_images(
    pooled: np.ndarray, captions: EncodedCaptions, cider: CiderD, min_agreement: float
) -> list[int]:
    """Returns the images whose neighbor score is below `min_agreement` times the median."""
    scores = compute_neighbor_scores(pooled, captions, cider)
    return np.flatnonzero(scores < min_agreement * np.median(scores)).tolist()

"""Fits the concept head to the captions, and calibrates confidence on the validation split.

Ridge regression has leave-one-out predictions in closed form. They select its regularization and
calibrate its outputs, so the same code suits a hundred images and tens of thousands.
"""

from collections.abc import Sequence
from itertools import chain

import jax.numpy as jnp
import numpy as np
from scipy.special import expit, logit

from rsic_jax.data.pipeline import EncodedCaptions
from rsic_jax.model.concept_head import ConceptHead
from rsic_jax.model.ood_detector import apply_signed_sqrt, compute_moments
from rsic_jax.model.tokens import NO_CONCEPT

MIN_CONCEPT_IMAGE_COUNT = 2
MAX_PREDICTED_CONCEPT_COUNT = 768  # the most frequent ones; this bounds the size of a model file
RIDGE_PENALTIES = np.logspace(-1, 2, 7)  # relative to the channel count
NEWTON_STEP_COUNT = 25
LOGISTIC_PENALTY = 0.1
# A concept counts as present if a reference names one that implies it with this probability.
MIN_IMPLICATION_PROBABILITY = 0.3
MIN_IMPLYING_IMAGE_COUNT = 10


def fit_concept_head(
    pooled: np.ndarray, captions: EncodedCaptions, concept_ids: np.ndarray
) -> ConceptHead:
    """Returns a head whose confidence is not calibrated yet.

    Args:
        pooled: [images, channels] backbone features.
        captions: Those images' captions. An image has a concept if any of them names it.
        concept_ids: From `map_tokens_to_concepts`.
    """
    image_count = len(pooled)
    image_counts = np.bincount(
        np.concatenate([_list_concepts(x, concept_ids) for x in captions]),
        minlength=len(concept_ids),
    )
    frequent_ids = np.argsort(-image_counts, kind="stable")[:MAX_PREDICTED_CONCEPT_COUNT]
    predicted_ids = frequent_ids[image_counts[frequent_ids] >= MIN_CONCEPT_IMAGE_COUNT]
    labels = _build_labels(captions, concept_ids, predicted_ids)

    features = apply_signed_sqrt(pooled.astype(np.float32))
    mean, std = compute_moments(features)
    kernel, held_out_scores = _fit_ridge((features - mean) / std, labels - labels.mean(axis=0))
    bias = logit((image_counts + 0.5) / (image_count + 1)).astype(np.float32)
    for index, concept_id in enumerate(predicted_ids):  # Platt scaling
        scale = held_out_scores[:, index].std() + 1e-6
        inputs = np.stack([np.ones(image_count), held_out_scores[:, index] / scale], axis=1)
        intercept, slope = _fit_logistic(inputs, labels[:, index])
        # A concept that the features do not predict has a negative slope, an artifact of omitting
        # each image from the mean. It keeps its base rate.
        kernel[:, index] *= max(0, slope) / scale
        bias[concept_id] = intercept if slope > 0 else bias[concept_id]
    return ConceptHead(
        concept_ids=concept_ids,
        predicted_ids=predicted_ids.astype(np.int32),
        mean=mean,
        std=std,
        kernel=kernel.astype(np.float16),
        bias=bias,
        confidence_weights=np.zeros(3, np.float32),
    )


def calibrate_confidence(
    head: ConceptHead,
    pooled: np.ndarray,
    candidates: EncodedCaptions,
    references: EncodedCaptions,
    training_captions: EncodedCaptions,
) -> ConceptHead:
    """Returns `head` with the confidence weights that predict which candidates are supported.

    Args:
        head: From `fit_concept_head`.
        pooled: [images, channels] features of held-out images.
        candidates: The model's captions for each of those images.
        references: Their reference captions.
        training_captions: For `find_present_concepts`.
    """
    is_present = find_present_concepts(head, references, training_captions)
    probabilities = np.asarray(head.predict_tokens(jnp.asarray(pooled)))
    rows = [(index, caption) for index, captions in enumerate(candidates) for caption in captions]
    features = [head.extract_confidence_features(probabilities[i], caption) for i, caption in rows]
    labels = [is_present[index, head.find_concepts(caption)].all() for index, caption in rows]
    weights = _fit_logistic(np.array(features), np.array(labels, float))
    return head._replace(confidence_weights=weights.astype(np.float32))


def find_present_concepts(
    head: ConceptHead, references: EncodedCaptions, training_captions: EncodedCaptions
) -> np.ndarray:
    """Returns [images, vocab]: whether an image's references name or imply each concept.

    References omit much of what is visible, and use one of several synonyms. "Harbor" implies
    "water" if enough training images with the first concept also have the second.
    """
    training_labels = _build_labels(training_captions, head.concept_ids, head.predicted_ids)
    joint_counts = training_labels.T @ training_labels
    image_counts = joint_counts.diagonal()[:, None]
    implies = joint_counts >= MIN_IMPLICATION_PROBABILITY * image_counts
    implies &= image_counts >= MIN_IMPLYING_IMAGE_COUNT
    labels = _build_labels(references, head.concept_ids, np.arange(len(head.concept_ids)))
    labels[:, head.predicted_ids] += labels[:, head.predicted_ids] @ implies
    return labels > 0


def _list_concepts(captions: Sequence[Sequence[int]], concept_ids: np.ndarray) -> np.ndarray:
    return np.setdiff1d(concept_ids[list(chain.from_iterable(captions))], [NO_CONCEPT])


def _build_labels(
    captions: EncodedCaptions, concept_ids: np.ndarray, column_ids: np.ndarray
) -> np.ndarray:
    """Returns [images, columns]: 1 where an image has the concept `column_ids[column]`."""
    rows = [np.isin(column_ids, _list_concepts(x, concept_ids)) for x in captions]
    return np.array(rows, np.float32)


def _fit_ridge(features: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel with the least leave-one-out error, and its leave-one-out predictions.

    With predictions p = H y, row i's leave-one-out prediction is (p_i - H_ii y_i) / (1 - H_ii).
    Both arguments must be centered.
    """
    image_count, channel_count = features.shape
    eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
    rotated = features @ eigenvectors
    correlations = rotated.T @ targets

    def solve_ridge(penalty: float) -> tuple[np.ndarray, np.ndarray]:
        inverse = 1 / (eigenvalues.clip(min=0) + float(penalty) * channel_count)
        rotated_kernel = inverse[:, None] * correlations
        leverages = np.einsum("ic,ic,c->i", rotated, rotated, inverse)[:, None] + 1 / image_count
        return rotated_kernel, (rotated @ rotated_kernel - leverages * targets) / (1 - leverages)

    solutions = map(solve_ridge, RIDGE_PENALTIES)
    rotated_kernel, predictions = min(solutions, key=lambda x: np.square(x[1] - targets).sum())
    return eigenvectors @ rotated_kernel, predictions


def _fit_logistic(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the weights of an L2-regularized logistic regression, by Newton's method."""
    weights, penalty = np.zeros(inputs.shape[1]), LOGISTIC_PENALTY * np.eye(inputs.shape[1])
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = expit(inputs @ weights)
        gradient = inputs.T @ (probabilities - labels) + penalty @ weights
        hessian = (inputs.T * probabilities * (1 - probabilities)) @ inputs + penalty
        step = np.linalg.solve(hessian, gradient)
        weights -= step / max(1, np.abs(step).max())  # damped, since a full step can diverge
    return weights

"""Out-of-distribution (OOD) detection from pooled backbone features."""

from typing import NamedTuple

import numpy as np

MAX_COMPONENT_COUNT = 128
FALSE_POSITIVE_RATE = 0.01  # on the held-out images
VARIANCE_EPSILON = 1e-4


def apply_signed_sqrt(features: np.ndarray) -> np.ndarray:
    """Power normalization, which stops a few large channels from dominating distances."""
    return np.copysign(np.sqrt(np.abs(features)), features)


def compute_moments(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the per-channel mean and regularized standard deviation of [images, channels]."""
    return features.mean(axis=0), np.sqrt(features.var(axis=0) + VARIANCE_EPSILON)


class OodDetector(NamedTuple):
    """Thresholds the PCA reconstruction error of standardized features.

    Standardizing gives a middle stage, which detects noise, as much weight as the last stage, which
    detects other subjects.

    Attributes:
        mean: [channels], of the training features after `apply_signed_sqrt`.
        std: [channels], of the same.
        basis: [components, channels], their principal directions.
        threshold: The largest reconstruction error that is in distribution.
    """

    mean: np.ndarray
    std: np.ndarray
    basis: np.ndarray
    threshold: np.ndarray

    @classmethod
    def fit(cls, training_features: np.ndarray, held_out_features: np.ndarray) -> "OodDetector":
        """Fits the basis and calibrates the threshold. Both arguments are [images, channels]."""
        features = apply_signed_sqrt(training_features)
        mean, std = compute_moments(features)
        _, _, basis = np.linalg.svd((features - mean) / std, full_matrices=False)
        component_count = min(MAX_COMPONENT_COUNT, min(features.shape) // 4)
        detector = cls(mean, std, basis[:component_count].astype(np.float16), np.array(0.0))
        errors = detector.compute_reconstruction_error(held_out_features)
        threshold = np.quantile(errors, 1 - FALSE_POSITIVE_RATE, method="higher")
        return detector._replace(threshold=np.array(threshold))

    def compute_reconstruction_error(self, pooled: np.ndarray) -> np.ndarray:
        features = (apply_signed_sqrt(pooled) - self.mean) / self.std
        basis = self.basis.astype(np.float32)
        return np.asarray(np.linalg.norm(features - features @ basis.T @ basis, axis=-1))

    def is_out_of_distribution(self, pooled: np.ndarray) -> np.ndarray:
        return np.asarray(self.compute_reconstruction_error(pooled) > self.threshold)

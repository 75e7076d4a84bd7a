"""Confidence intervals and p-values from resampling a split's images (Koehn, 2004)."""

from collections.abc import Sequence

import numpy as np

from rsic_jax.metrics.scores import SufficientStatistics, compute_weighted_scores

RESAMPLE_COUNT = 2000
RESAMPLE_BATCH_SIZE = 100  # bounds memory on large splits


def compute_bootstrap_scores(statistics: Sequence[SufficientStatistics]) -> np.ndarray:
    """Returns [RESAMPLE_COUNT, metrics] scores of one system.

    The seed is fixed, so results are reproducible, and all systems' resamples are paired.
    """
    image_count, rng = len(statistics[0].values), np.random.default_rng(0)
    batches = []
    for _ in range(RESAMPLE_COUNT // RESAMPLE_BATCH_SIZE):
        resamples = rng.integers(image_count, size=(RESAMPLE_BATCH_SIZE, image_count))
        weights = np.array([np.bincount(row, minlength=image_count) for row in resamples], float)
        batches.append(
            np.stack(list(compute_weighted_scores(statistics, weights).values()), axis=1)
        )
    return np.concatenate(batches)


def compute_confidence_interval(samples: np.ndarray) -> np.ndarray:
    """Returns the [2, metrics] bounds of the 95% percentile interval."""
    return np.percentile(samples, [2.5, 97.5], axis=0)


def compute_p_values(differences: np.ndarray) -> np.ndarray:
    """Returns two-sided p-values from [resamples, metrics] paired differences."""
    tail_counts = np.minimum((differences <= 0).sum(axis=0), (differences >= 0).sum(axis=0))
    return np.minimum(1, 2 * (tail_counts + 1) / (len(differences) + 1))

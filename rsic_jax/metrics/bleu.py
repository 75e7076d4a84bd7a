"""Corpus BLEU-1 to BLEU-4 (Papineni et al., 2002), as pycocoevalcap computes it."""

from collections.abc import Sequence

import numpy as np

from rsic_jax.metrics.ngrams import MAX_ORDER, Tokens, count_ngrams


def compute_bleu_statistics(candidate: Tokens, references: Sequence[Tokens]) -> list[int]:
    """Returns one image's statistics, which are summed over images before BLEU is computed.

    Returns:
        The clipped match count of each order, the candidate's n-gram count of each order, and the
        closest reference length.
    """
    reference_counts = [count_ngrams(reference) for reference in references]
    match_counts = [0] * MAX_ORDER
    for ngram, count in count_ngrams(candidate).items():
        max_reference_count = max(counts.get(ngram, 0) for counts in reference_counts)
        match_counts[len(ngram) - 1] += min(count, max_reference_count)
    ngram_counts = [max(0, len(candidate) - order + 1) for order in range(1, MAX_ORDER + 1)]
    reference_lengths = sorted(map(len, references))
    closest_length = min(reference_lengths, key=lambda length: abs(length - len(candidate)))
    return [*match_counts, *ngram_counts, closest_length]


def compute_bleu(totals: np.ndarray) -> np.ndarray:
    """Returns BLEU-1 to BLEU-4 along the last axis, from summed `compute_bleu_statistics`."""
    match_counts, ngram_counts, reference_length = np.split(
        totals, [MAX_ORDER, 2 * MAX_ORDER], axis=-1
    )
    # These epsilons are pycocoevalcap's. They affect the score when an order has no match.
    precisions = (match_counts + 1e-15) / (ngram_counts + 1e-9)
    length_ratio = (ngram_counts[..., :1] + 1e-15) / (reference_length + 1e-9)
    brevity_penalty = np.exp(np.minimum(0, 1 - 1 / length_ratio))
    return brevity_penalty * np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, MAX_ORDER + 1))

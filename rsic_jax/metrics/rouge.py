"""ROUGE-L (Lin, 2004), as pycocoevalcap computes it."""

from collections.abc import Sequence

from rsic_jax.metrics.ngrams import Tokens

BETA_SQUARED = 1.2**2  # the F-measure's weight of recall


def compute_rouge_l(candidate: Tokens, references: Sequence[Tokens]) -> float:
    """Returns the F-measure of the best precision and the best recall over the references."""
    if not candidate:  # it matches only an empty reference
        return 0.0 if all(references) else 1.0
    lcs_lengths = [_compute_lcs_length(candidate, reference) for reference in references]
    if not any(lcs_lengths):
        return 0.0
    precision = max(lcs_lengths) / len(candidate)
    pairs = zip(lcs_lengths, references, strict=True)
    recall = max(length / len(reference) for length, reference in pairs if length)
    return (1 + BETA_SQUARED) * precision * recall / (recall + BETA_SQUARED * precision)


def _compute_lcs_length(first: Tokens, second: Tokens) -> int:
    """Returns the length of the longest common subsequence, by dynamic programming."""
    row = [0] * (len(second) + 1)  # one entry per prefix of `second`
    for first_token in first:
        previous_row, row = row, [0]
        for index, second_token in enumerate(second):
            is_match = first_token == second_token
            length = previous_row[index] + 1 if is_match else previous_row[index + 1]
            row.append(length if length > row[-1] else row[-1])  # faster than calling `max`
    return row[-1]

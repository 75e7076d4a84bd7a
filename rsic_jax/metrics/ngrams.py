"""N-gram counts for BLEU and CIDEr-D."""

from collections import Counter
from collections.abc import Hashable, Sequence

Tokens = Sequence[Hashable]
Ngram = tuple[Hashable, ...]

MAX_ORDER = 4


def count_ngrams(tokens: Tokens) -> Counter[Ngram]:
    """Counts the n-grams of orders 1 to `MAX_ORDER`."""
    sentence = tuple(tokens)
    return Counter(
        sentence[start : start + order]
        for order in range(1, MAX_ORDER + 1)
        for start in range(len(sentence) - order + 1)
    )

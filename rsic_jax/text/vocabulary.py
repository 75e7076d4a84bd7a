"""Maps words to token ids and back."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

from rsic_jax.model.tokens import EOS, UNK
from rsic_jax.text.tokenizer import detokenize

FIRST_WORD_ID = EOS + 1


class Vocabulary:
    """The special tokens have ids but no text, so no word can collide with one."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        self.token_to_id = {word: token_id for token_id, word in enumerate(words, FIRST_WORD_ID)}

    @classmethod
    def from_captions(cls, captions: Iterable[Sequence[str]], min_count: int = 1) -> Self:
        """Returns the sorted words that occur at least `min_count` times in tokenized captions."""
        counts = Counter(word for caption in captions for word in caption)
        return cls(sorted(word for word, count in counts.items() if count >= min_count))

    def __len__(self) -> int:
        return FIRST_WORD_ID + len(self.words)

    def encode_tokens(self, tokens: Iterable[str]) -> tuple[int, ...]:
        """Returns the token ids, followed by `EOS`."""
        return *(self.token_to_id.get(token, UNK) for token in tokens), EOS

    def decode_tokens(self, token_ids: Iterable[int]) -> list[str]:
        """Returns the words, without special tokens."""
        return [self.words[i - FIRST_WORD_ID] for i in token_ids if i >= FIRST_WORD_ID]

    def decode_text(self, token_ids: Iterable[int]) -> str:
        return detokenize(self.decode_tokens(token_ids))

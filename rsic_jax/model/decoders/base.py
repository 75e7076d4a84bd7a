"""The interface that every decoder implements."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from rsic_jax.model.config import ModelConfig
from rsic_jax.model.encoders.encoder import Encoding
from rsic_jax.model.tokens import BOS

# A pytree that is constant during decoding, such as projected regions. It is never reordered.
Memory = Any
# A pytree that each step updates. Its leaves start with [batch, sequences], and have any dtype.
Cache = Any


class DecoderOutput(NamedTuple):
    """The result of teacher forcing.

    Attributes:
        logits: One [batch, sequences, length, vocab] array per output head. The loss is summed over
            the heads, and decoding uses the last one by default.
        attention: One [batch, sequences, length, rows, columns] array per layer that attends to
            the regions.
    """

    logits: Sequence[Array]
    attention: Sequence[Array] = ()


class Decoder(nn.Module):
    """Predicts each token from the image and the preceding tokens.

    Each image has several sequences: its captions in training, and its beams in decoding. Define
    submodules in `setup`, because all three methods use them.
    """

    config: ModelConfig

    def __call__(
        self, encoding: Encoding, input_ids: Int[Array, "batch sequences length"], *, train: bool
    ) -> DecoderOutput:
        """Returns the predictions for the token that follows each of `input_ids`."""
        raise NotImplementedError

    def init_cache(
        self, encoding: Encoding, *, sequence_count: int, max_length: int
    ) -> tuple[Memory, Cache]:
        """Prepares to decode `sequence_count` sequences per image, for `max_length` steps."""
        raise NotImplementedError

    def decode_step(
        self,
        memory: Memory,
        cache: Cache,
        token_ids: Int[Array, "batch sequences"],
        position: Int[Array, ""],
    ) -> tuple[Sequence[Array], Cache]:
        """Computes what `__call__` gives at one position, in inference mode.

        Args:
            memory: From `init_cache`.
            cache: From `init_cache` at position 0, and from the previous step after that.
            token_ids: Each sequence's input token; `BOS` at position 0.
            position: Zero-based index of this step.

        Returns:
            Each output head's [batch, sequences, vocab] logits, and the updated cache.
        """
        raise NotImplementedError


def shift_right(token_ids: Int[Array, "batch sequences length"]) -> Array:
    """Returns the `input_ids` for predicting `token_ids`: `BOS`, then all but the last token."""
    return jnp.pad(token_ids[..., :-1], [(0, 0), (0, 0), (1, 0)], constant_values=BOS)

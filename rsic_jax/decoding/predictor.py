"""The next-token step function that every decoding method calls, built from one or more models."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from rsic_jax.model.caption_model import Variables
from rsic_jax.model.config import ModelConfig
from rsic_jax.model.decoders import DECODERS
from rsic_jax.model.decoders.base import Cache
from rsic_jax.model.encoders.encoder import Encoding
from rsic_jax.model.tokens import EOS, PAD
from rsic_jax.ops.precision import promote_to_float32


class TokenPredictor(NamedTuple):
    """A language model conditioned on a batch of images.

    Attributes:
        step: Maps `(cache, token_ids, position)` to the next token's log-probabilities, of shape
            [batch, sequences, vocab], and the updated cache.
        initial_cache: The cache at position 0. Every leaf starts with [batch, sequences], so that
            beam search can reorder the sequences.
        shape: `(batch, sequences)`.
        max_length: Maximum number of steps, including the one that generates `EOS`.
    """

    step: Callable[[Cache, Array, Array], tuple[Array, Cache]]
    initial_cache: Cache
    shape: tuple[int, int]
    max_length: int


def bind_decoder(model_config: ModelConfig, trainable: Variables) -> Callable:
    """Returns the decoder's `apply` function with its variables bound."""
    decoder = DECODERS[model_config.decoder.name](model_config)
    variables = {name: tree["decoder"] for name, tree in trainable.items() if "decoder" in tree}
    return partial(decoder.apply, variables)


def create_predictor(
    model_config: ModelConfig,
    trainable: Variables,
    encoding: Encoding,
    *,
    sequence_count: int,
    max_length: int,
    view_count: int = 1,
    average_heads: bool = False,
) -> TokenPredictor:
    """Returns one model's predictor.

    Args:
        model_config: Network hyperparameters.
        trainable: Variables of `CaptionModel`.
        encoding: The encoded images, with each image's views in consecutive rows.
        sequence_count: Beams or samples per image.
        max_length: Maximum number of steps.
        view_count: Views per image. Their probabilities are averaged.
        average_heads: Whether to average all output heads, instead of using the last.
    """
    apply_decoder = bind_decoder(model_config, trainable)
    batch_size = len(encoding.regions) // view_count
    memory, initial_cache = apply_decoder(
        encoding, sequence_count=sequence_count, max_length=max_length, method="init_cache"
    )

    # The decoder treats views as images. A search reorders sequences, with all of their views.
    def unflatten_view_axis(x: Array) -> Array:
        """[batch * views, sequences, ...] to [batch, sequences, views, ...]."""
        return x.reshape(batch_size, view_count, *x.shape[1:]).swapaxes(1, 2)

    def flatten_view_axis(x: Array) -> Array:
        return x.swapaxes(1, 2).reshape(batch_size * view_count, sequence_count, *x.shape[3:])

    def run_step(cache: Cache, token_ids: Array, position: Array) -> tuple[Array, Cache]:
        cache = jax.tree.map(flatten_view_axis, cache)
        token_ids = token_ids.repeat(view_count, axis=0)
        outputs = apply_decoder(memory, cache, token_ids, position, method="decode_step")
        head_logits, cache = jax.tree.map(unflatten_view_axis, outputs)
        logits = jnp.concatenate(head_logits if average_heads else head_logits[-1:], axis=2)
        return _average_probabilities(jax.nn.log_softmax(promote_to_float32(logits))), cache

    initial_cache = jax.tree.map(unflatten_view_axis, initial_cache)
    return TokenPredictor(run_step, initial_cache, (batch_size, sequence_count), max_length)


def create_ensemble(members: Sequence[TokenPredictor]) -> TokenPredictor:
    """Returns a predictor that averages the probabilities of members of equal shape."""

    def run_step(caches: Cache, token_ids: Array, position: Array) -> tuple[Array, Cache]:
        pairs = zip(members, caches, strict=True)
        outputs = [member.step(cache, token_ids, position) for member, cache in pairs]
        member_log_probs = jnp.stack([log_probs for log_probs, _ in outputs], axis=2)
        return _average_probabilities(member_log_probs), [cache for _, cache in outputs]

    initial_caches = [member.initial_cache for member in members]
    return members[0]._replace(step=run_step, initial_cache=initial_caches)


def _average_probabilities(
    log_probs: Float[Array, "batch sequences members vocab"],
) -> Float[Array, "batch sequences vocab"]:
    """Returns the logarithm of the members' mean probability."""
    member_count = log_probs.shape[2]
    if member_count == 1:
        return log_probs[:, :, 0]
    return jax.nn.logsumexp(log_probs, axis=2, b=1 / member_count)


def mask_special_tokens(
    log_probs: Float[Array, "batch sequences vocab"],
    is_finished: Bool[Array, "batch sequences"],
    position: Array,
) -> Float[Array, "batch sequences vocab"]:
    """Allows only words and, after the first word, `EOS`. A finished sequence generates `PAD`."""
    token_ids = jnp.arange(log_probs.shape[-1])
    is_allowed = (token_ids > EOS) | ((token_ids == EOS) & (position > 0))
    unfinished_log_probs = jnp.where(is_allowed, log_probs, -jnp.inf)
    finished_log_probs = jnp.where(token_ids == PAD, 0.0, -jnp.inf)
    return jnp.where(is_finished[..., None], finished_log_probs, unfinished_log_probs)

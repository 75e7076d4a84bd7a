"""Ancestral sampling from the model's distribution."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from rsic_jax.decoding.predictor import TokenPredictor, mask_special_tokens
from rsic_jax.model.tokens import BOS, EOS


def sample_sequences(predictor: TokenPredictor, key: Array) -> Int[Array, "batch samples length"]:
    """Returns the token ids of one sample per sequence of `predictor`, padded with `PAD`."""

    def sample_token(carry: tuple, position: Array) -> tuple[tuple, Array]:
        cache, input_ids, is_finished = carry
        log_probs, cache = predictor.step(cache, input_ids, position)
        log_probs = mask_special_tokens(log_probs, is_finished, position)
        token_ids = jax.random.categorical(jax.random.fold_in(key, position), log_probs)
        return (cache, token_ids, is_finished | (token_ids == EOS)), token_ids

    input_ids, is_finished = jnp.full(predictor.shape, BOS, int), jnp.zeros(predictor.shape, bool)
    carry = predictor.initial_cache, input_ids, is_finished
    _, token_ids = lax.scan(sample_token, carry, jnp.arange(predictor.max_length))
    return jnp.moveaxis(token_ids, 0, 2)

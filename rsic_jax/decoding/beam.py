"""Batched beam search with fixed shapes, so that it compiles once. One beam is greedy decoding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from rsic_jax.decoding.predictor import TokenPredictor, mask_special_tokens
from rsic_jax.model.decoders.base import Cache
from rsic_jax.model.tokens import BOS, EOS, PAD


class BeamState(NamedTuple):
    """The carry of the search loop.

    Attributes:
        position: Number of tokens generated so far.
        token_ids: [batch, beams, 1 + max_length], starting with `BOS`.
        cumulative_log_probs: [batch, beams]. Minus infinity marks an unused beam.
        is_finished: [batch, beams]. Whether the beam has generated `EOS`.
        cache: The predictor's cache.
    """

    position: Array
    token_ids: Array
    cumulative_log_probs: Array
    is_finished: Array
    cache: Cache


def gather_beams(tree: Any, beam_indices: Int[Array, "batch beams"]) -> Any:
    """Selects each image's beams from every [batch, beams, ...] leaf of `tree`."""
    gather = jax.vmap(lambda beams, indices: beams[indices])
    return jax.tree.map(lambda x: gather(x, beam_indices), tree)


def run_beam_search(
    predictor: TokenPredictor,
) -> tuple[Int[Array, "batch beams length"], Float[Array, "batch beams"]]:
    """Searches with one beam per sequence of `predictor`.

    Returns:
        Token ids padded with `PAD`, and their log-probabilities. Finished beams precede unfinished
        ones, and each group is in descending order of probability.
    """
    batch_size, beam_count = predictor.shape

    def should_continue(state: BeamState) -> Array:
        is_active = ~state.is_finished & jnp.isfinite(state.cumulative_log_probs)
        return (state.position < predictor.max_length) & is_active.any()

    def extend_beams(state: BeamState) -> BeamState:
        position = state.position
        log_probs, cache = predictor.step(state.cache, state.token_ids[:, :, position], position)
        log_probs = mask_special_tokens(log_probs, state.is_finished, position)
        candidates = (state.cumulative_log_probs[..., None] + log_probs).reshape(batch_size, -1)
        cumulative_log_probs, candidate_indices = lax.top_k(candidates, beam_count)
        beam_indices, next_ids = jnp.divmod(candidate_indices, log_probs.shape[-1])
        token_ids, is_finished, cache = gather_beams(
            (state.token_ids, state.is_finished, cache), beam_indices
        )
        return BeamState(
            position=position + 1,
            token_ids=token_ids.at[:, :, position + 1].set(next_ids),
            cumulative_log_probs=cumulative_log_probs,
            is_finished=(is_finished | (next_ids == EOS)) & jnp.isfinite(cumulative_log_probs),
            cache=cache,
        )

    padding = jnp.full((*predictor.shape, 1 + predictor.max_length), PAD, jnp.int32)
    initial_state = BeamState(
        position=jnp.array(0),
        token_ids=padding.at[:, :, 0].set(BOS),
        # Only one beam starts, or all would be equal. `float` is float32 unless x64 is enabled.
        cumulative_log_probs=jnp.full(predictor.shape, -jnp.inf, float).at[:, 0].set(0),
        is_finished=jnp.zeros(predictor.shape, bool),
        cache=predictor.initial_cache,
    )
    state = lax.while_loop(should_continue, extend_beams, initial_state)
    order = jnp.argsort(~state.is_finished, axis=1, stable=True)
    return gather_beams((state.token_ids[:, :, 1:], state.cumulative_log_probs), order)

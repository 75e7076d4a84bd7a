"""The training loss."""

from dataclasses import dataclass

import jax
import optax
from jaxtyping import Array, Float, Int

from rsic_jax.model.tokens import PAD


@dataclass(frozen=True, kw_only=True)
class Objective:
    """Static options of the loss. Each combination is compiled separately.

    Attributes:
        label_smoothing: Probability mass that is spread uniformly over the vocabulary.
        scheduled_sampling: Whether some input tokens are replaced with sampled ones.
        self_critical: Whether the captions are the model's samples, weighted by their advantage.
    """

    label_smoothing: float = 0.0
    scheduled_sampling: bool = False
    self_critical: bool = False


def sum_cross_entropy(
    logits: Float[Array, "batch captions length vocab"],
    token_ids: Int[Array, "batch captions length"],
    caption_weights: Float[Array, "batch captions"],
    *,
    label_smoothing: float = 0.0,
) -> Float[Array, ""]:
    """Returns -sum weight * ((1 - s) log p(token) + s mean(log p)) over all but padding tokens.

    The caller divides by the token count of the full batch, over all devices and micro-batches.
    """
    if label_smoothing:
        one_hot = jax.nn.one_hot(token_ids, logits.shape[-1], dtype=logits.dtype)
        losses = optax.softmax_cross_entropy(logits, optax.smooth_labels(one_hot, label_smoothing))
    else:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, token_ids)
    return (losses * caption_weights[..., None]).sum(where=token_ids != PAD)

"""Helpers for mixed-precision computation."""

import jax.numpy as jnp
from jaxtyping import Array


def promote_to_float32(x: Array) -> Array:
    """Casts to at least float32, for sums, softmaxes and coordinates. Float64 is unchanged."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def matmul_in_weight_dtype(weights: Array, x: Array) -> Array:
    """Returns `x @ weights` in the dtype of `x`, computed in the dtype of `weights`.

    The cast follows the matmul, so that the gradient's matmuls use the weights' dtype too.
    """
    return (x.astype(weights.dtype) @ weights).astype(x.dtype)

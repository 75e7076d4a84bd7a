"""The sum of a large elementwise expression, computed without storing the expression."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from rsic_jax.ops.precision import promote_to_float32

MAX_CHUNK_COUNT = 16
VECTOR_LANES = 16  # float32 values in 512 bits


def compute_fused_sum(compute_terms: Callable[..., Array], *operands: Array, axis: int) -> Array:
    """Returns `compute_terms(*operands).sum(axis)`, accumulated in at least float32.

    On accelerators XLA fuses that expression into one kernel. On a CPU it stores the terms before
    it reduces them, and fuses only elementwise operations well. The CPU forms therefore split the
    axis into chunks and add the chunks elementwise.

    Args:
        compute_terms: An elementwise function.
        *operands: Arrays of equal rank that broadcast together.
        axis: Non-negative index of the axis to reduce.
    """
    length, last_axis = max(x.shape[axis] for x in operands), operands[0].ndim - 1

    def reduce_directly(*operands: Array) -> Array:
        return promote_to_float32(compute_terms(*operands)).sum(axis)

    def add_chunks(*operands: Array) -> Array:
        # Chunks of the last axis must be multiples of the vector width, or they are 10x slower.
        alignment = VECTOR_LANES if axis == last_axis else 1
        divisors = [n for n in range(1, MAX_CHUNK_COUNT + 1) if length % (n * alignment) == 0]
        chunk_count = max(divisors, default=1)
        chunks = [
            jnp.split(x, chunk_count, axis) if x.shape[axis] > 1 else [x] * chunk_count
            for x in operands
        ]
        terms = [promote_to_float32(compute_terms(*chunk)) for chunk in zip(*chunks, strict=True)]
        return sum(terms[1:], terms[0])

    def reduce_with_matmul(*operands: Array) -> Array:
        partial_sums = add_chunks(*operands)
        if axis == last_axis:
            return partial_sums @ jnp.ones(partial_sums.shape[-1], partial_sums.dtype)
        ones = jnp.ones(partial_sums.shape[: axis + 1], partial_sums.dtype)
        batch_axes = range(axis)
        return lax.dot_general(ones, partial_sums, (([axis], [axis]), (batch_axes, batch_axes)))

    def reduce_with_loop(*operands: Array) -> Array:
        # One term per iteration: with several, the compiler may not vectorize the loop.
        def add_term(index: Array, total: Array) -> Array:
            take_slice = partial(lax.dynamic_index_in_dim, index=index, axis=axis)
            slices = (take_slice(x) if x.shape[axis] > 1 else x for x in operands)
            return total + promote_to_float32(compute_terms(*slices)).squeeze(axis)

        zeros = jnp.zeros_like(jax.eval_shape(reduce_directly, *operands))
        return lax.fori_loop(0, length, add_term, zeros)

    # For an outer axis the partial sums would be large too, so a loop accumulates the terms.
    reduce_on_cpu = reduce_with_loop if axis < last_axis - 1 else reduce_with_matmul
    return lax.platform_dependent(*operands, cpu=reduce_on_cpu, default=reduce_directly)

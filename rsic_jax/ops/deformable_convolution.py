"""Deformable convolution (Dai et al., 2017), from bilinear gathers under `vmap`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from rsic_jax.ops.convolution import apply_pointwise_conv
from rsic_jax.ops.precision import promote_to_float32
from rsic_jax.ops.reductions import compute_fused_sum

# (dy, dx) in row-major order: of a 3x3 kernel's taps, and of the four pixels around a point.
TAP_OFFSETS = np.mgrid[-1:2, -1:2].reshape(2, 9).T.astype(np.int32)
CORNER_OFFSETS = np.mgrid[:2, :2].reshape(2, 4).T.astype(np.int32)
# The interpolation matrix is quadratic in the pixel count: 19 MB per image at this limit.
MAX_MATMUL_PIXEL_COUNT = 32 * 32


def compute_sampling_points(
    offsets: Float[Array, "height width 18"],
) -> Float[Array, "height width 9 2"]:
    """Returns p + p_n + offset_n(p) as (y, x), for every position p and tap n."""
    height, width, _ = offsets.shape
    positions = jnp.stack(jnp.indices((height, width)), axis=-1)
    offsets = promote_to_float32(offsets).reshape(height, width, 9, 2)
    return positions[:, :, None] + TAP_OFFSETS + offsets


def _gather_rows(pixels: Array, indices: Array) -> Array:
    return pixels.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@jax.custom_vjp
def gather_weighted_sum(
    pixels: Float[Array, "pixels channels"],
    indices: Int[Array, "points 4"],
    weights: Float[Array, "points 4"],
) -> Float[Array, "points channels"]:
    """Returns each point's weighted sum of four rows of `pixels`."""
    terms = [_gather_rows(pixels, indices[:, i]) * weights[:, i, None] for i in range(4)]
    return sum(terms[1:], terms[0]).astype(pixels.dtype)


def _gather_forward(pixels: Array, indices: Array, weights: Array) -> tuple:
    return gather_weighted_sum(pixels, indices, weights), (pixels, indices, weights)


def scatter_pixel_gradient(pixels: Array, indices: Array, weights: Array, gradient: Array) -> Array:
    """Returns the gradient of `gather_weighted_sum` with respect to `pixels`."""
    d_pixels = jnp.zeros_like(promote_to_float32(pixels))
    for corner in range(4):
        d_pixels = d_pixels.at[indices[:, corner]].add(
            gradient * weights[:, corner, None],
            mode="promise_in_bounds",
            wrap_negative_indices=False,
        )
    return d_pixels.astype(pixels.dtype)


def compute_pixel_gradient_by_matmul(
    pixels: Array, indices: Array, weights: Array, gradient: Array
) -> Array:
    """Computes `scatter_pixel_gradient` as one matmul, which avoids a GPU's atomic adds."""
    pixel_indices = jnp.arange(len(pixels), dtype=indices.dtype)
    terms = [
        jnp.where(indices[:, i, None] == pixel_indices, weights[:, i, None], 0) for i in range(4)
    ]
    return sum(terms[1:], terms[0]).astype(gradient.dtype).T @ gradient


def _gather_backward(residuals: tuple[Array, Array, Array], gradient: Array) -> tuple:
    """Repeats the gathers. Autodiff would store them: 36 copies of the feature map."""
    pixels, indices, _ = residuals
    use_matmul = len(pixels) <= MAX_MATMUL_PIXEL_COUNT
    d_pixels = lax.platform_dependent(
        *residuals,
        gradient,
        cuda=compute_pixel_gradient_by_matmul if use_matmul else scatter_pixel_gradient,
        default=scatter_pixel_gradient,
    )

    def compute_terms(corner: int, pixels: Array, gradient: Array) -> Array:
        return _gather_rows(pixels, indices[:, corner]) * gradient

    d_weights = [
        compute_fused_sum(partial(compute_terms, corner), pixels, gradient, axis=1)
        for corner in range(4)
    ]
    return d_pixels, None, jnp.stack(d_weights, axis=1)


gather_weighted_sum.defvjp(_gather_forward, _gather_backward)


def sample_bilinear(
    image: Float[Array, "height width channels"], points: Float[Array, "points 2"]
) -> Float[Array, "points channels"]:
    """Interpolates `image` at fractional (y, x) points. Pixels outside the image are zero."""
    height, width, channels = image.shape
    top_left = jnp.floor(points)
    fractions = (points - top_left)[:, None]
    axis_weights = jnp.where(CORNER_OFFSETS, fractions, 1 - fractions)
    corners = top_left[:, None] + CORNER_OFFSETS
    y, x = corners[..., 0], corners[..., 1]
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    indices = jnp.where(is_inside, y * width + x, 0).astype(jnp.int32)
    interpolation_weights = axis_weights[..., 0] * axis_weights[..., 1] * is_inside
    return gather_weighted_sum(image.reshape(-1, channels), indices, interpolation_weights)


def convolve_deformable(
    x: Float[Array, "batch height width inputs"],
    offsets: Float[Array, "batch height width 18"],
    kernel: Float[Array, "3 3 inputs outputs"],
) -> Float[Array, "batch height width outputs"]:
    """Returns y(p) = sum_n w_n . x(p + p_n + offset_n(p))."""
    points = jax.vmap(compute_sampling_points)(offsets).reshape(len(x), -1, 9, 2)
    y = lax.platform_dependent(x, points, kernel, cuda=convolve_all_taps, default=convolve_by_tap)
    return y.reshape(*x.shape[:3], -1)


def convolve_all_taps(x: Array, points: Float[Array, "batch pixels 9 2"], kernel: Array) -> Array:
    """Samples every tap with one gather, and applies the kernel as one matmul."""
    samples = jax.vmap(sample_bilinear)(x, points.reshape(len(x), -1, 2))
    flat_kernel = kernel.reshape(-1, kernel.shape[-1])
    return apply_pointwise_conv(samples.reshape(*points.shape[:2], -1), flat_kernel)


def convolve_by_tap(x: Array, points: Float[Array, "batch pixels 9 2"], kernel: Array) -> Array:
    """Computes `convolve_all_taps` one tap at a time, so that the samples fit in a CPU's cache."""

    def add_tap(total: Array, tap: tuple[Array, Array]) -> tuple[Array, None]:
        tap_points, tap_weights = tap
        samples = jax.vmap(sample_bilinear)(x, tap_points)
        return total + apply_pointwise_conv(samples, tap_weights), None

    taps = jnp.moveaxis(points, 2, 0), kernel.reshape(9, *kernel.shape[2:])
    zeros = promote_to_float32(jnp.zeros((*points.shape[:2], kernel.shape[-1]), x.dtype))
    total, _ = lax.scan(add_tap, zeros, taps)
    return total.astype(x.dtype)

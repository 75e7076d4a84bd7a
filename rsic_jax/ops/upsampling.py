"""Resampling of feature maps, as matmuls with constant interpolation matrices."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

BICUBIC_COEFFICIENT = -0.75  # PyTorch's; `jax.image.resize` uses -0.5


def _build_interpolation_matrices(input_size: int, output_size: int, stride: int) -> np.ndarray:
    """Returns [tap, output, input]: the weight of each input pixel in each tap, along one axis."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    distances = abs(centers.clip(0, input_size - 1)[:, None] - np.arange(input_size))
    padded = np.pad(np.maximum(0, 1 - distances), [(1, 1), (0, 0)])
    return np.stack([padded[tap : tap + output_size : stride] for tap in range(3)])


def convolve_upsampled(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "3 3 inputs outputs"],
    upsampled_shape: tuple[int, int],
    stride: int,
) -> Float[Array, "batch new_height new_width outputs"]:
    """Returns the 3x3 convolution of `x` after bilinear upsampling to `upsampled_shape`.

    Both operations are linear, so the kernel is applied first, at the lower resolution.
    """
    row_weights, column_weights = (
        _build_interpolation_matrices(input_size, output_size, stride).astype(x.dtype)
        for input_size, output_size in zip(x.shape[1:3], upsampled_shape, strict=True)
    )
    taps = jnp.einsum("bhwc,ijco->bihjwo", x, kernel.astype(x.dtype))
    taps = jnp.einsum("jxw,bihjwo->bihxo", column_weights, taps)
    return jnp.einsum("iyh,bihxo->byxo", row_weights, taps)


def resize_bicubic(
    x: Float[Array, "size size channels"], output_size: int
) -> Float[Array, "new_size new_size channels"]:
    """Resizes as `torch.nn.functional.interpolate` does, without antialiasing."""
    input_size, a = len(x), BICUBIC_COEFFICIENT
    if input_size == output_size:
        return x
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    d = abs(taps - centers[:, None])
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.einsum("ot,oti->oi", weights, np.eye(input_size)[taps.clip(0, input_size - 1)])
    matrix = matrix.astype(x.dtype)
    return jnp.einsum("yh,xw,hwc->yxc", matrix, matrix, x, precision="highest")

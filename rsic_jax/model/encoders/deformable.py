"""The deformable network: the paper's equations 1 and 2."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsic_jax.model.layers import ConvNorm, apply_batch_norm, uniform_init
from rsic_jax.ops.convolution import convolve
from rsic_jax.ops.deformable_convolution import convolve_deformable

OFFSET_CHANNELS = 18  # (dy, dx) for each of the nine taps


class DeformableConvNorm(nn.Module):
    """A 3x3 deformable convolution followed by batch norm. It sows its `offsets`.

    The offsets are initialized to zero, so it starts as a standard convolution.
    """

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], *, train: bool
    ) -> Float[Array, "batch height width channels"]:
        channels, zeros = x.shape[-1], nn.initializers.zeros
        kernel = self.param("kernel", uniform_init, (3, 3, channels, channels))
        offset_kernel = self.param("offset_kernel", zeros, (3, 3, channels, OFFSET_CHANNELS))
        offset_bias = self.param("offset_bias", zeros, (OFFSET_CHANNELS,))
        offsets = convolve(x, offset_kernel) + offset_bias
        self.sow("intermediates", "offsets", offsets)
        return apply_batch_norm(convolve_deformable(x, offsets, kernel), train=train)


class DeformableNetwork(nn.Module):
    """A 1x1 convolution, two deformable convolutions and another 1x1 convolution."""

    width: int
    use_offsets: bool = True

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width inputs"], *, train: bool
    ) -> Float[Array, "batch height width features"]:
        x = nn.relu(ConvNorm(self.width, name="reduce")(x, train=train))
        for name in ("first", "second"):
            if self.use_offsets:
                x = DeformableConvNorm(name=name)(x, train=train)
            else:
                x = ConvNorm(self.width, kernel_size=3, name=name)(x, train=train)
            x = nn.relu(x)
        return nn.relu(ConvNorm(self.width, name="project")(x, train=train))

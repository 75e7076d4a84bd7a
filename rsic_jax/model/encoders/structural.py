"""The structural representative network (SRN): the paper's equation 3."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from rsic_jax.model.layers import ConvNorm, uniform_init

DILATIONS = (2, 4, 6)


class StructuralNetwork(nn.Module):
    """Parallel 1x1, dilated 3x3 and image-pooling branches, reduced by a 1x1 convolution."""

    width: int

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch height width inputs"],
        spatial_mean: Float[Array, "batch inputs"],
        *,
        train: bool,
    ) -> Float[Array, "batch height width features"]:
        branches = [ConvNorm(self.width, name="point")(x, train=train)]
        for dilation in DILATIONS:
            conv = ConvNorm(self.width, kernel_size=3, dilation=dilation, name=f"rate{dilation}")
            branches.append(conv(x, train=train))
        # This branch has no batch norm: it has only one value per channel and image.
        dense = nn.Dense(self.width, dtype=x.dtype, kernel_init=uniform_init, name="pooled")
        branches.append(jnp.broadcast_to(dense(spatial_mean)[:, None, None], branches[0].shape))
        concatenated = nn.relu(jnp.concatenate(branches, axis=-1))
        return nn.relu(ConvNorm(self.width, name="project")(concatenated, train=train))

"""The global context: a linear projection of the pooled backbone features. It is not in the paper.

On a few thousand images the encoder's convolutions overfit. A linear layer generalizes better, and
the pooled middle stages carry texture information that the last stage discards.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from rsic_jax.model.layers import uniform_init

MAX_AVERAGING_STEPS = 200
VARIANCE_EPSILON = 1e-4
SQRT_EPSILON = 1e-6  # keeps the gradient finite at 0


class RunningNorm(nn.Module):
    """Batch norm that always uses running statistics, since a batch has too few pooled vectors."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch channels"], *, train: bool
    ) -> Float[Array, "batch channels"]:
        step_count = self.variable("batch_stats", "steps", jnp.zeros, ())
        mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[1:])
        mean_square = self.variable("batch_stats", "square", jnp.ones, x.shape[1:])
        if train:
            step_count.value = jnp.minimum(step_count.value + 1, MAX_AVERAGING_STEPS)
            for statistic, values in (mean, x), (mean_square, x**2):
                batch_mean = lax.stop_gradient(values).mean(0)
                statistic.value += (batch_mean - statistic.value) / step_count.value
        variance = jnp.maximum(mean_square.value - mean.value**2, 0)
        return (x - mean.value) * lax.rsqrt(variance + VARIANCE_EPSILON)


class GlobalContext(nn.Module):
    features: int
    dropout: float

    @nn.compact
    def __call__(
        self, pooled: Float[Array, "batch channels"], *, train: bool
    ) -> Float[Array, "batch features"]:
        # The signed square root stops a few large channels from dominating.
        x = jnp.where(pooled < 0, -1, 1) * jnp.sqrt(jnp.abs(pooled) + SQRT_EPSILON)
        x = RunningNorm(name="norm")(x, train=train)
        x = nn.Dropout(self.dropout)(x, deterministic=not train)
        return nn.Dense(self.features, kernel_init=uniform_init, name="project")(x)

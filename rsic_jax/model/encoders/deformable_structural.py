"""The paper's encoder: a deformable network and an SRN in parallel, followed by fusion."""

import flax.linen as nn
from jaxtyping import Array, Float

from rsic_jax.model.backbones import BackboneFeatures
from rsic_jax.model.config import EncoderConfig
from rsic_jax.model.encoders.deformable import DeformableNetwork
from rsic_jax.model.encoders.fusion import Fusion
from rsic_jax.model.encoders.structural import StructuralNetwork
from rsic_jax.ops.precision import promote_to_float32


class DeformableStructuralEncoder(nn.Module):
    config: EncoderConfig
    hidden_size: int

    @nn.compact
    def __call__(
        self, features: BackboneFeatures, *, train: bool
    ) -> Float[Array, "batch rows columns hidden"]:
        config = self.config
        # Drops entire channels, because neighboring positions are strongly correlated.
        dropout = nn.Dropout(config.feature_dropout, broadcast_dims=(1, 2), deterministic=not train)
        spatial = structural = None
        if config.use_deformable:
            deformable = DeformableNetwork(config.width, config.use_offsets, name="deformable")
            spatial = deformable(dropout(features.fine), train=train)
        if config.use_structural:
            coarse_mean = promote_to_float32(features.coarse).mean((1, 2))
            srn = StructuralNetwork(config.width, name="structural")
            structural = srn(dropout(features.coarse), coarse_mean, train=train)
        _, rows, columns, _ = features.fine.shape
        fusion = Fusion(self.hidden_size, config.fusion_stride, name="fusion")
        return fusion(spatial, structural, (rows, columns), train=train)

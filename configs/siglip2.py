"""The recipe for any data set: frozen SigLIP 2, degraded views, and verified decoding."""

from ml_collections import ConfigDict

from rsic_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.update(image_size=192, views=8, degradation=0.4)
    config.model.update(backbone="siglip2_base", frozen_stages=5, gist=True)
    config.model.update(width=64, hidden=128, fusion_stride=2)
    config.train.update(epochs=16, batch_size=16, images_per_device=16, schedule="one_cycle")
    config.train.update(encoder_rate=5e-4, decoder_rate=6e-3, weight_decay=0.3, clip_norm=5)
    config.train.update(average=0.1, keep_last=True)
    config.decode.update(beam=12, consensus=True, temperature=1.5, verification=1.0)
    return config

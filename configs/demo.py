"""The complete architecture at a small size, on synthetic scenes. It needs no download."""

from ml_collections import ConfigDict

from rsic_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.update(generated=1200, image_size=64, views=8)
    config.model.update(backbone="resnet18", weights="random", backbone_width=16)
    config.model.update(width=32, hidden=64, dropout=0.0)
    config.train.update(epochs=20, batch_size=16, images_per_device=16, schedule="one_cycle")
    # With a higher learning rate, the encoder learns only the scene class and not the colors.
    config.train.update(backbone_rate=4e-4, encoder_rate=1e-3, decoder_rate=4e-3, clip_norm=5)
    return config

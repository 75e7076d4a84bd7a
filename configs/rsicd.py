"""RSICD with the paper's network. Resolutions vary, so `data.resolution` is unset."""

from ml_collections import ConfigDict

from rsic_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.image_size = 224
    config.data.min_word_count = 2  # its captions have many typos
    return config

"""NWPU-Captions with the paper's network. Resolutions vary, so `data.resolution` is unset."""

from ml_collections import ConfigDict

from rsic_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.min_word_count = 2
    return config

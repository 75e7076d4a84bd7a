"""Sydney-Captions with the paper's settings."""

from ml_collections import ConfigDict

from rsic_jax.config import base_config


def get_config() -> ConfigDict:
    config = base_config()
    config.data.resolution = 0.5
    return config

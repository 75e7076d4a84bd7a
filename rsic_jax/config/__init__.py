"""The settings of a run: their defaults, config files and validation."""

from rsic_jax.config.base import base_config
from rsic_jax.config.datasets import add_dataset
from rsic_jax.config.files import load_config

__all__ = ["add_dataset", "base_config", "load_config"]

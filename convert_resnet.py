"""Converts a PyTorch ResNet's weights. The same as `rsic convert`."""

import sys

from rsic_jax.cli.main import run_cli

if __name__ == "__main__":
    sys.exit(run_cli("convert"))

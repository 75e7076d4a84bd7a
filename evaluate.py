"""Scores captions. The same as `rsic evaluate`."""

import sys

from rsic_jax.cli.main import run_cli

if __name__ == "__main__":
    sys.exit(run_cli("evaluate"))

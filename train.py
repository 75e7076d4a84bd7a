"""Trains a captioner. The same as `rsic train`."""

import sys

from rsic_jax.cli.main import run_cli

if __name__ == "__main__":
    sys.exit(run_cli("train"))

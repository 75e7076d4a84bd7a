"""Helpers that tests in several directories share."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np

from rsic_jax.config import base_config
from rsic_jax.config.model_config import create_model_config
from rsic_jax.model.caption_model import init_variables
from rsic_jax.storage.run import Run

ROOT = Path(__file__).parent.parent
TINY_CONFIG_FLAG = f"--config={ROOT / 'tests/tiny_config.py'}"
PROCESS_TIMEOUT_SECONDS = 280


def create_small_model_config(**settings):
    """Returns a `ModelConfig` for 32x32 images. `settings` are keys of `config.model`."""
    config = base_config()
    config.data.image_size = 32
    config.model.update(backbone="resnet18", backbone_width=2, frozen_stages=5)
    config.model.update(width=4, hidden=6, dropout=0.0, dtype="float32")
    config.model.update(settings)
    return create_model_config(config, vocab_size=11)


SMALL_MODEL_CONFIG = create_small_model_config()


def create_random_arrays(shapes, seed=0, dtype=np.float32):
    """Much faster than Flax's initializers, and has no zeros that could mask a bug."""
    rng = np.random.default_rng(seed)

    def create_array(path, x):
        if path[-1].key in ("var", "std", "scale"):
            return rng.uniform(0.5, 1.5, x.shape).astype(dtype)
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else 10
        return (rng.standard_normal(x.shape) / np.sqrt(fan_in)).astype(dtype)

    return jax.tree.map_with_path(create_array, shapes)


def create_random_variables(model_config=SMALL_MODEL_CONFIG, seed=0, dtype=np.float32):
    shapes = jax.eval_shape(partial(init_variables, model_config), jax.random.key(0))
    return create_random_arrays(shapes, seed, dtype)


def start_training(workdir, *flags, **environment):
    command = [sys.executable, ROOT / "train.py", TINY_CONFIG_FLAG, f"--workdir={workdir}", *flags]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def wait_for_exit(process, expected_status=0):
    """Returns the process's standard error."""
    try:
        _, errors = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == expected_status, errors
    return errors


def read_log_records(workdir, kind=None):
    """Omits the timings, which are the only difference between two equal runs."""
    records = [record for record in Run(workdir).read_log() if kind in (None, record["kind"])]
    return [{key: x for key, x in record.items() if key != "seconds"} for record in records]


def assert_same_run(workdir, expected_workdir):
    assert read_log_records(workdir) == read_log_records(expected_workdir)
    run, expected_run = Run(workdir), Run(expected_workdir)
    for store, expected_store in (run.latest, expected_run.latest), (run.best, expected_run.best):
        step = store.list_steps()[0]
        assert step == expected_store.list_steps()[0]
        arrays, expected_arrays = store.read_arrays(step), expected_store.read_arrays(step)
        jax.tree.map(np.testing.assert_array_equal, arrays, expected_arrays)

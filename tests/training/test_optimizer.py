import jax
import numpy as np
import optax
import pytest

from rsic_jax.storage.run import Run
from rsic_jax.training.checkpointing import restore_checkpoint
from rsic_jax.training.optimizer import create_optimizer, deserialize_opt_state, serialize_opt_state
from tests.support import ROOT, create_random_arrays

LEARNING_RATES = {"backbone_rate": 0.1, "encoder_rate": 0.2, "decoder_rate": 0.3}
LAYER_SHAPES = {"kernel": np.zeros((3, 2)), "bias": np.zeros(2)}
SHAPES = {"decoder": LAYER_SHAPES, "encoder": {"backbone": LAYER_SHAPES, "fusion": LAYER_SHAPES}}
PARAMS, GRADS = create_random_arrays(SHAPES, seed=0), create_random_arrays(SHAPES, seed=1)
each_setting = pytest.mark.parametrize(
    ("weight_decay", "clip_norm"), [(0.0, 0.0), (0.5, 0.0), (0.0, 0.1), (0.5, 0.1)]
)


def create_test_optimizer(weight_decay, clip_norm):
    return create_optimizer(LEARNING_RATES | {"weight_decay": weight_decay, "clip_norm": clip_norm})


@each_setting
def test_optimizer_matches_adamw_with_per_group_learning_rates(weight_decay, clip_norm):
    optimizer = create_test_optimizer(weight_decay, clip_norm)
    kernel_mask = jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", PARAMS)
    reference = optax.chain(
        optax.clip_by_global_norm(clip_norm or np.inf),
        optax.adamw(1.0, weight_decay=weight_decay, mask=kernel_mask),
    )
    learning_rates = {"decoder": 0.3, "encoder": {"backbone": 0.1, "fusion": 0.2}}
    opt_state, reference_state = optimizer.init(PARAMS), reference.init(PARAMS)
    # Adam's first update is independent of the gradient's scale, so clipping needs a second step.
    for grads in GRADS, optax.tree.scale(10, create_random_arrays(SHAPES, seed=2)):
        updates, opt_state = optimizer.update(grads, opt_state, PARAMS)
        reference_updates, reference_state = reference.update(grads, reference_state, PARAMS)
        expected = jax.tree.map(optax.tree.scale, learning_rates, reference_updates)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), updates, expected)


@each_setting
def test_opt_state_round_trips_through_stored_keys(weight_decay, clip_norm):
    optimizer = create_test_optimizer(weight_decay, clip_norm)
    _, opt_state = optimizer.update(GRADS, optimizer.init(PARAMS), PARAMS)
    arrays = jax.device_get(serialize_opt_state(opt_state))
    assert jax.tree.structure(arrays) == jax.tree.structure(
        {"count": 0, "mu": PARAMS, "nu": PARAMS}
    )
    jax.tree.map(np.testing.assert_array_equal, deserialize_opt_state(optimizer, arrays), opt_state)


@pytest.mark.parametrize("fixture_name", ["v1", "paused_v1"])
def test_v1_opt_state_converts_to_optax_state(fixture_name):
    run = Run(ROOT / "tests/fixtures" / fixture_name / "run")
    optimizer = create_optimizer(run.read_metadata().config.train)
    state, progress = restore_checkpoint(run, optimizer)
    template = jax.eval_shape(optimizer.init, state.variables["params"])
    leaves, expected_leaves = (
        jax.tree.map(lambda x: (x.shape, x.dtype), tree) for tree in (state.opt_state, template)
    )
    assert leaves == expected_leaves

    stored_arrays = run.latest.read_arrays(progress.step)["optimiser"]
    assert stored_arrays["count"] > 0
    adam_state = optax.tree.get(state.opt_state, "ScaleByAdamState")
    jax.tree.map(np.testing.assert_array_equal, adam_state._asdict(), stored_arrays)

import jax
import numpy as np
import optax
import pytest
from scipy.special import log_softmax

from rsic_jax.config import base_config
from rsic_jax.metrics.cider import CiderD
from rsic_jax.model.tokens import EOS, PAD
from rsic_jax.training.objective import Objective, sum_cross_entropy
from rsic_jax.training.optimizer import create_optimizer
from rsic_jax.training.self_critical import compute_advantages, compute_rewards
from rsic_jax.training.step import Batch, StepHyperparameters, TrainState, create_train_step
from tests.support import create_random_variables, create_small_model_config

OPTIMIZER = create_optimizer(base_config().train)
RNG = np.random.default_rng(0)
PIXELS, TOKEN_IDS = RNG.integers(0, 256, (4, 32, 32, 3), np.uint8), RNG.integers(4, 11, (4, 2, 3))
TOKEN_IDS[0, 1, 1:] = PAD


def create_batch(micro_batch_count=1, token_ids=TOKEN_IDS):
    batch = Batch({"pixels": PIXELS}, token_ids, np.ones(token_ids.shape[:2], np.float32))
    return jax.tree.map(lambda x: x.reshape(micro_batch_count, -1, *x.shape[1:]), batch)


@pytest.fixture(scope="module")
def run_step():
    """Returns a function from a batch to the initial state, the new state and the metrics.

    The self-critical objective uses running batch-norm statistics, so the result is independent of
    the number of micro-batches.
    """
    model_config = create_small_model_config(deformable=False, stages=1)
    frozen, trainable = create_random_variables(model_config)
    train_step = jax.jit(create_train_step(model_config, OPTIMIZER, Objective(self_critical=True)))
    state = TrainState.create(trainable, OPTIMIZER, use_ema=True)

    def run_from_initial_state(batch, learning_rate_scale=1.0):
        hyperparameters = StepHyperparameters(
            jax.random.key(0), learning_rate_scale, ema_step_size=0.25
        )
        return state, *jax.device_get(train_step(state, frozen, batch, hyperparameters))

    return run_from_initial_state


def test_step_is_invariant_to_micro_batches_and_padding(run_step):
    _, expected_state, expected_metrics = run_step(create_batch())
    _, state, metrics = run_step(create_batch(2, np.pad(TOKEN_IDS, [(0, 0), (0, 1), (0, 2)])))
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), metrics, expected_metrics
    )
    first_moments = [optax.tree.get(x.opt_state, "mu") for x in (state, expected_state)]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-7), *first_moments)


def test_ema_interpolates_between_old_and_new_variables(run_step):
    initial_state, state, _ = run_step(create_batch())
    old_kernel, new_kernel, ema_kernel = (
        variables["params"]["decoder"]["lstm_0"]
        for variables in (initial_state.variables, state.variables, state.ema_variables)
    )
    assert abs(new_kernel - old_kernel).max() == pytest.approx(3e-4, rel=0.01)
    np.testing.assert_allclose(ema_kernel, 0.75 * old_kernel + 0.25 * new_kernel, atol=1e-7)


def test_learning_rate_scale_multiplies_the_update(run_step):
    initial_state, state, _ = run_step(create_batch())
    _, scaled_state, _ = run_step(create_batch(), learning_rate_scale=0.5)
    initial_params, params, scaled_params = (
        x.variables["params"] for x in (initial_state, state, scaled_state)
    )
    expected = jax.tree.map(lambda x, y: (x + y) / 2, initial_params, params)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), scaled_params, expected)


def test_nonfinite_step_leaves_state_unchanged(run_step):
    batch = create_batch()
    batch = batch._replace(caption_weights=batch.caption_weights * np.nan)
    initial_state, state, metrics = run_step(batch)
    assert not metrics["finite"]
    jax.tree.map(np.testing.assert_array_equal, initial_state, state)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_step_lowers_for_accelerators_in_bfloat16(platform):
    model_config = create_small_model_config(
        frozen_stages=0, gist=True, feature_dropout=0.5, dtype="bfloat16", dropout=0.5
    )
    frozen, trainable = create_random_variables(model_config)
    objective = Objective(label_smoothing=0.1, scheduled_sampling=True)
    train_step = jax.jit(create_train_step(model_config, OPTIMIZER, objective))
    state = TrainState.create(trainable, OPTIMIZER)
    traced = train_step.trace(
        state, frozen, create_batch(2), StepHyperparameters(jax.random.key(0))
    )
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    convolutions = [line for line in program.splitlines() if "stablehlo.convolution" in line]
    assert convolutions
    assert all(line.endswith("bf16>") for line in convolutions)
    assert {x.dtype for x in jax.tree.leaves(traced.out_info[0].variables)} == {np.dtype("float32")}


def test_label_smoothing_matches_reference():
    logits = RNG.standard_normal((*TOKEN_IDS.shape, 11), np.float32)
    labels = 0.8 * np.eye(11)[TOKEN_IDS] + 0.2 / 11
    expected = -(labels * log_softmax(logits, axis=-1))[TOKEN_IDS != PAD].sum()
    loss = sum_cross_entropy(logits, TOKEN_IDS, np.ones((4, 2)), label_smoothing=0.2)
    np.testing.assert_allclose(loss, expected, rtol=1e-5)


def test_reward_includes_eos():
    references = [[(4, 5, 6, EOS), (4, 5, 7, 8, 9, EOS)], [(10, EOS)]]
    finished_ids, unfinished_ids = [4, 5, 6, EOS, PAD], [4, 5, 6, 7, 8]
    cider = CiderD(references)
    [rewards] = compute_rewards(cider, np.array([[finished_ids, unfinished_ids]]), references[:1])
    assert rewards[0] > cider.score_candidates([(4, 5, 6)], references[0])[0]
    [advantages] = compute_advantages(rewards[None])
    np.testing.assert_allclose(advantages, rewards - rewards[::-1], rtol=1e-5)

import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy.special import expit, softmax

from rsic_jax.decoding.predictor import create_predictor
from rsic_jax.model.decoders.stacked_lstm import StackedLstmDecoder
from rsic_jax.model.encoders.encoder import Encoding
from tests.support import create_random_variables, create_small_model_config

RNG = np.random.default_rng(0)
REGIONS, INPUT_IDS = RNG.standard_normal((2, 2, 3, 6)), RNG.integers(1, 11, (2, 3, 4))
ENCODING = Encoding(REGIONS, global_context=RNG.standard_normal((2, 6)))


@pytest.fixture(autouse=True)
def enable_float64():
    with jax.enable_x64():
        yield


def create_decoder(layer_count, use_global_context=True):
    """Returns the model config, random parameters and the compiled teacher-forcing function."""
    model_config = create_small_model_config(
        stages=layer_count, gist=use_global_context, dtype="float64"
    )
    params = create_random_variables(model_config, dtype=np.float64).trainable["params"]["decoder"]

    def run_decoder(params, encoding):
        decoder = StackedLstmDecoder(model_config)
        return decoder.apply({"params": params}, encoding, INPUT_IDS, train=False)

    return model_config, params, jax.jit(run_decoder)


def run_reference_decoder(params, regions, global_context, input_ids, layer_count):
    """Yields the logits and attention weights of every layer, for each token of one caption."""

    def apply_dense(name, x):
        return x @ params[name]["kernel"] + params[name].get("bias", 0)

    hidden, cell = np.zeros((2, layer_count, regions.shape[1]))
    for token_id in input_ids:
        context, attention = 0, []
        for i in range(layer_count):
            gates = apply_dense(f"word_gates_{i}", params["embed"]["embedding"][token_id])
            if global_context is not None:
                gates = gates + apply_dense(f"gist_gates_{i}", global_context)
            if i == 0:
                gates, inputs = gates + apply_dense("scene_gates", regions.mean(0)), [hidden[-1]]
            else:
                query = (hidden[i - 1] + context) @ params[f"query_{i}"]
                scores = np.tanh(apply_dense(f"keys_{i}", regions) + query) @ params[f"vector_{i}"]
                attention.append(softmax(scores[:, 0]))
                context = attention[-1] @ regions
                inputs = [context, hidden[i - 1]]
            gates = gates + np.concatenate([*inputs, hidden[i]]) @ params[f"lstm_{i}"]
            input_gate, forget_gate, cell_gate, output_gate = np.split(gates, 4)
            cell[i] = expit(forget_gate) * cell[i] + expit(input_gate) * np.tanh(cell_gate)
            hidden[i] = expit(output_gate) * np.tanh(cell[i])
        yield [apply_dense(f"words_{i}", hidden[i]) for i in range(layer_count)], attention


@pytest.mark.parametrize(("layer_count", "use_global_context"), [(1, False), (2, True), (3, False)])
def test_decoder_matches_reference(layer_count, use_global_context):
    _, params, run_decoder = create_decoder(layer_count, use_global_context)
    encoding = ENCODING if use_global_context else Encoding(REGIONS)
    logits, attention = jax.device_get(run_decoder(params, encoding))
    assert (len(logits), len(attention)) == (layer_count, layer_count - 1)
    for image_index, caption_index in np.ndindex(INPUT_IDS.shape[:2]):
        expected_steps = run_reference_decoder(
            params,
            REGIONS[image_index].reshape(6, 6),
            ENCODING.global_context[image_index] if use_global_context else None,
            INPUT_IDS[image_index, caption_index],
            layer_count,
        )
        for position, (expected_logits, expected_attention) in enumerate(expected_steps):
            index = image_index, caption_index, position
            np.testing.assert_allclose([x[index] for x in logits], expected_logits, atol=1e-10)
            step_attention = [x[index].ravel() for x in attention]
            np.testing.assert_allclose(step_attention, expected_attention, atol=1e-10)


def test_gradients_match_finite_differences():
    _, params, run_decoder = create_decoder(layer_count=3)
    check_grads(run_decoder, (params, ENCODING), 1, ["rev"], eps=1e-6, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("average_heads", [False, True])
def test_incremental_decoding_matches_teacher_forcing(average_heads):
    model_config, params, run_decoder = create_decoder(layer_count=3)
    head_probabilities = softmax(run_decoder(params, ENCODING).logits, axis=-1)
    expected = np.log(head_probabilities.mean(0) if average_heads else head_probabilities[-1])
    _, sequence_count, length = INPUT_IDS.shape

    @jax.jit
    def decode_incrementally(params, encoding):
        predictor = create_predictor(
            model_config,
            {"params": {"decoder": params}},
            encoding,
            sequence_count=sequence_count,
            max_length=length,
            average_heads=average_heads,
        )

        def run_step(cache, step_inputs):
            log_probs, cache = predictor.step(cache, *step_inputs)
            return cache, log_probs

        inputs = INPUT_IDS.transpose(2, 0, 1), np.arange(length)
        return jax.lax.scan(run_step, predictor.initial_cache, inputs)[1].transpose(1, 2, 0, 3)

    np.testing.assert_allclose(decode_incrementally(params, ENCODING), expected, atol=1e-10)

import jax
import numpy as np
import pytest

from rsic_jax.model.backbones.base import ALL_STAGES
from rsic_jax.model.backbones.resnet import ResNet
from rsic_jax.model.caption_model import CaptionModel, init_variables, run_frozen_stages
from rsic_jax.model.config import BackboneConfig, EncoderConfig, ModelConfig
from rsic_jax.model.encoders.global_context import RunningNorm
from tests.support import create_random_arrays, create_small_model_config

CPU_MODEL_CONFIG = ModelConfig(
    vocab_size=324,
    hidden_size=256,
    backbone=BackboneConfig(name="resnet50", frozen_stages=5),
    encoder=EncoderConfig(width=128, fusion_stride=2),
)
INPUT_SHAPES = {"pixels": jax.ShapeDtypeStruct((2, 256, 256, 3), np.uint8)}


def count_parameters(params):
    return sum(x.size for x in jax.tree.leaves(params))


def compute_shapes(model_config):
    """Returns the shapes of the trainable parameters and of the `DecoderOutput`."""

    def run_model(key, inputs):
        frozen, trainable = init_variables(model_config, key)
        activations = run_frozen_stages(model_config, frozen, inputs)
        input_ids = np.ones((2, 5, 7), np.int32)
        output = CaptionModel(model_config).apply(trainable, activations, input_ids, train=False)
        return trainable["params"], output

    return jax.eval_shape(run_model, jax.random.key(0), INPUT_SHAPES)


@pytest.mark.parametrize(
    ("variant", "expected_count"),  # torchvision's counts, without the classifier
    [
        ("resnet18", 11_176_512),
        ("resnet34", 21_284_672),
        ("resnet50", 23_508_032),
        ("resnet101", 42_500_160),
        ("resnet152", 58_143_808),
    ],
)
def test_resnet_parameter_count_matches_torchvision(variant, expected_count):
    resnet = ResNet(BackboneConfig(name=variant))
    shapes = jax.eval_shape(resnet.init, jax.random.key(0), INPUT_SHAPES)
    assert count_parameters(shapes["params"]) == expected_count


def test_default_model_attends_to_1024_regions():
    _, output = compute_shapes(ModelConfig(vocab_size=324))
    assert [x.shape for x in output.logits] == [(2, 5, 7, 324)] * 3
    assert [x.shape for x in output.attention] == [(2, 5, 7, 32, 32)] * 2


def test_cpu_model_has_12_million_trainable_parameters():
    params, output = compute_shapes(CPU_MODEL_CONFIG)
    assert round(count_parameters(params), -5) == 12_400_000
    assert output.attention[0].shape[-2:] == (16, 16)


@pytest.mark.parametrize(
    ("settings", "expected_modules"),
    [
        ({"deformable": False}, {"structural", "fusion"}),
        ({"structural": False}, {"deformable", "fusion"}),
        ({"gist": True}, {"deformable", "structural", "fusion", "gist"}),
        ({"frozen_stages": 3}, {"backbone", "deformable", "structural", "fusion"}),
    ],
)
def test_settings_select_encoder_submodules(settings, expected_modules):
    model_config = create_small_model_config(**settings)
    params, _ = compute_shapes(model_config)
    assert set(params["encoder"]) == expected_modules
    assert set(params["encoder"].get("backbone", {"conv4", "conv5"})) == {"conv4", "conv5"}


def test_split_resnet_matches_full_resnet():
    resnet = ResNet(BackboneConfig(name="resnet18", width=2))
    lower, upper = (resnet.clone(stages=stages) for stages in (ALL_STAGES[:4], ALL_STAGES[4:]))
    variables = create_random_arrays(jax.eval_shape(resnet.init, jax.random.key(0), INPUT_SHAPES))
    inputs = {"pixels": np.random.default_rng(0).integers(0, 256, (1, 40, 40, 3), np.uint8)}

    @jax.jit
    def run_split_resnet(variables, inputs):
        return upper.apply(variables, lower.apply(variables, inputs))

    expected = jax.jit(resnet.apply)(variables, inputs)
    jax.tree.map(np.testing.assert_array_equal, run_split_resnet(variables, inputs), expected)


def test_running_norm_uses_statistics_of_all_batches():
    batches = np.random.default_rng(0).normal([5, -2], [3, 0.5], (4, 6, 2)).astype(np.float32)
    norm = RunningNorm()
    variables = norm.init(jax.random.key(0), batches[0], train=False)
    for batch in batches:
        output, variables = norm.apply(variables, batch, train=True, mutable="batch_stats")
    expected = (batches[-1] - batches.mean((0, 1))) / batches.std((0, 1))
    np.testing.assert_allclose(output, expected, atol=1e-3)
    np.testing.assert_array_equal(norm.apply(variables, batches[-1], train=False), output)

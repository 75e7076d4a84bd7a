import numpy as np
import pytest

from rsic_jax.utils.errors import UserError
from rsic_jax.weights.conversion import convert_state_dict
from rsic_jax.weights.pretrained import load_pretrained
from rsic_jax.weights.torch_names import to_torch_name
from tests.support import TINY_CONFIG_FLAG


def test_kernels_are_transposed_and_wrappers_ignored(resnet18):
    variant, tensors = convert_state_dict(
        {f"module.{name}": x for name, x in resnet18.items()}, "file"
    )
    assert variant == "resnet18"
    kernel = tensors["params/conv3/block0/conv1/kernel"]
    assert kernel[0, 2, 5, 100] == resnet18["layer2.0.conv1.weight"][100, 5, 0, 2]
    variance = tensors["batch_stats/conv5/block0/shortcut/norm/var"]
    np.testing.assert_array_equal(variance, resnet18["layer4.0.downsample.1.running_var"])


def test_flax_path_maps_to_transformers_name():
    name = to_torch_name("conv3/block1/conv2/norm/mean", "transformers")
    assert name == "encoder.stages.1.layers.1.layer.1.normalization.running_mean"


def test_error_lists_every_invalid_tensor(resnet18):
    state_dict = resnet18 | {"conv1.weight": np.zeros((64, 4, 7, 7)), "extra.weight": np.zeros(1)}
    del state_dict["layer3.1.bn2.bias"]
    with pytest.raises(UserError) as error:
        convert_state_dict(state_dict, "file")
    for message in ("conv1.weight has shape (64, 4, 7, 7)", "extra.weight", "layer3.1.bn2.bias is"):
        assert message in str(error.value)


def test_hub_weights_and_normalization_are_downloaded_once(hub, rsic, tmp_path):
    assert rsic("convert", "timm/tiny", tmp_path / "out.safetensors")[0] == 0
    hub.requests.clear()
    for source in ("timm/tiny", str(tmp_path / "out.safetensors")):
        assert load_pretrained(source).tensors["batch_stats/input/std"].tolist() == [0.25] * 3
    assert not hub.requests


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.model.weights="], "set config.model.weights to it"),
        (
            ["--config.model.weights=timm/tiny", "--config.model.backbone=resnet34"],
            "contains a resnet18",
        ),
    ],
)
def test_training_rejects_unavailable_or_mismatched_weights(hub, rsic, tmp_path, flags, message):
    workdir = f"--workdir={tmp_path / 'run'}"
    status, _, errors = rsic(
        "train", TINY_CONFIG_FLAG, workdir, "--config.model.backbone_width=64", *flags
    )
    assert status == 1
    assert message in errors

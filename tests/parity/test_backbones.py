"""Converted ResNets against the libraries that they came from."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

from rsic_jax.data.images import read_image
from rsic_jax.data.synthetic import write_synthetic_dataset
from rsic_jax.model.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from rsic_jax.model.backbones.resnet import RESNET_VARIANTS, ResNet
from rsic_jax.model.config import BackboneConfig
from rsic_jax.utils.errors import UserError
from rsic_jax.weights.pretrained import load_pretrained

pytestmark = pytest.mark.parity


@pytest.fixture
def pixels(tmp_path):
    """UCM's images if RSIC_DATA names a directory that contains them, else generated ones."""
    if data := os.environ.get("RSIC_DATA"):
        paths = [Path(data, f"ucm/imgs/{number}.tif") for number in (150, 1050, 1650)]
    else:
        write_synthetic_dataset(tmp_path, 3, 256)
        paths = (tmp_path / "images").iterdir()
    return np.stack([read_image(path, 256).pixels for path in paths])


def assert_same_conv5(source, forward, pixels):
    import torch

    images = torch.tensor((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = forward(images).permute(0, 2, 3, 1).numpy()
    pretrained = load_pretrained(str(source))
    with jax.default_matmul_precision("highest"):
        features = jax.jit(ResNet(BackboneConfig(name=pretrained.variant)).apply)(
            pretrained.get_variables(), {"pixels": pixels}
        )
    error = np.linalg.norm(features["conv5"] - expected) / np.linalg.norm(expected)
    print(f"{pretrained.variant}: {error:.1e}")
    assert error < 1e-4


def test_timm(pixels):
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    assert_same_conv5("timm/resnet50.a1_in1k", model.forward_features, pixels)


def test_transformers(pixels):
    from transformers import ResNetModel

    model = ResNetModel.from_pretrained("microsoft/resnet-50").eval()
    assert_same_conv5("microsoft/resnet-50", lambda x: model(x).last_hidden_state, pixels)


@pytest.mark.parametrize("variant", RESNET_VARIANTS)
def test_torchvision_with_random_weights_from_a_pth_file(variant, pixels, tmp_path):
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(variant).eval()
    for name, x in model.state_dict().items():
        if x.ndim == 1:
            x.uniform_(*((0.5, 1) if name.endswith(("weight", "var")) else (-0.2, 0.2)))
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    without_classifier = torch.nn.Sequential(*list(model.children())[:-2])
    assert_same_conv5(tmp_path / "weights.pth", without_classifier, pixels[:1])


def test_pickled_module_is_rejected(tmp_path):
    import torch

    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pth")
    with pytest.raises(UserError, match="could execute code"):
        load_pretrained(str(tmp_path / "module.pth"))

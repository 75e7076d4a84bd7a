import json
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.numpy import save_file


@pytest.fixture(scope="module")
def resnet18():
    """A state dict with torchvision's names and shapes, independent of the converter's rules."""
    rng, tensors = np.random.default_rng(0), {"fc.weight": np.zeros((1000, 512), np.float32)}

    def add_conv_and_norm(conv, norm, output_channels, input_channels, kernel_size):
        shape = output_channels, input_channels, kernel_size, kernel_size
        tensors[f"{conv}.weight"] = rng.random(shape, np.float32)
        for suffix in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{norm}.{suffix}"] = rng.random(output_channels, np.float32)
        tensors[f"{norm}.num_batches_tracked"] = np.array(1)

    add_conv_and_norm("conv1", "bn1", 64, 3, 7)
    for layer, width in enumerate([64, 128, 256, 512], 1):
        for block, input_channels in enumerate([max(64, width // 2), width]):
            name = f"layer{layer}.{block}"
            add_conv_and_norm(f"{name}.conv1", f"{name}.bn1", width, input_channels, 3)
            add_conv_and_norm(f"{name}.conv2", f"{name}.bn2", width, width, 3)
            if input_channels != width:
                add_conv_and_norm(
                    f"{name}.downsample.0", f"{name}.downsample.1", width, input_channels, 1
                )
    return tensors


class MockHub:
    """Serves `directory` as every repository in `hub_ids`, and records the requests."""

    def __init__(self, directory):
        self.directory, self.hub_ids, self.requests = directory, {"timm/tiny"}, []

    def write_json(self, filename, settings):
        (self.directory / filename).write_text(json.dumps(settings))

    def download(self, hub_id, filename, **options):
        self.requests.append(SimpleNamespace(hub_id=hub_id, filename=filename, options=options))
        if hub_id not in self.hub_ids:
            raise ConnectionError
        if not (self.directory / filename).exists():
            raise RemoteEntryNotFoundError("404", response=MagicMock())
        return str(self.directory / filename)


@pytest.fixture
def hub(resnet18, tmp_path, monkeypatch):
    hub = MockHub(tmp_path / "repository")
    hub.directory.mkdir()
    save_file(resnet18, hub.directory / "model.safetensors")
    statistics = {"mean": [0.5] * 3, "std": [0.25] * 3}
    hub.write_json("config.json", {"architecture": "resnet18", "pretrained_cfg": statistics})
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setenv("RSIC_CACHE", str(tmp_path / "cache"))
    return hub

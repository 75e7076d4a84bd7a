"""Settings saved beside the weights are applied or rejected by name."""

import numpy as np
import pytest

from rsic_jax.utils.errors import UserError
from rsic_jax.weights.pretrained import load_pretrained

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.1, 0.2, 0.3])
STATISTICS = {"image_mean": MEAN.tolist(), "image_std": STD.tolist()}
PIXEL = np.array([10.0, 100.0, 250.0])


def normalize_pixel(source):
    tensors = load_pretrained(source).tensors
    return (PIXEL / 255 - tensors["batch_stats/input/mean"]) / tensors["batch_stats/input/std"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (STATISTICS, (PIXEL / 255 - MEAN) / STD),
        (STATISTICS | {"do_normalize": False}, PIXEL / 255),
        (STATISTICS | {"do_rescale": False}, (PIXEL - MEAN) / STD),
        (STATISTICS | {"do_rescale": False, "do_normalize": False}, PIXEL),
        (STATISTICS | {"rescale_factor": 1 / 127.5}, (PIXEL / 127.5 - MEAN) / STD),
        ({"image_mean": 0, "image_std": 2}, PIXEL / 255 / 2),
        ({"do_resize": True}, PIXEL / 127.5 - 1),
    ],
)
def test_transformers_preprocessing_is_applied(hub, settings, expected):
    hub.write_json("config.json", {"model_type": "resnet"})
    hub.write_json("preprocessor_config.json", settings)
    np.testing.assert_allclose(normalize_pixel("timm/tiny"), expected, rtol=1e-5)


def test_nested_processor_settings_are_applied(hub):
    hub.write_json("config.json", {"model_type": "resnet"})
    hub.write_json("processor_config.json", {"image_processor": {"do_normalize": False}})
    np.testing.assert_allclose(normalize_pixel("timm/tiny"), PIXEL / 255, rtol=1e-5)


def test_flat_timm_config_with_harmless_model_args_is_applied(hub):
    model_args = {"num_classes": 21, "drop_path_rate": 0.1, "output_stride": 32, "aa_layer": None}
    config = {"architecture": "resnet18", "mean": MEAN.tolist(), "std": STD.tolist()}
    hub.write_json("config.json", config | {"model_args": model_args})
    np.testing.assert_allclose(normalize_pixel("timm/tiny"), (PIXEL / 255 - MEAN) / STD, rtol=1e-5)


@pytest.mark.parametrize(
    ("filename", "settings", "message"),
    [
        ("config.json", {"model_args": {"act_layer": "silu"}}, "model_args.act_layer=silu"),
        ("config.json", {"model_args": {"output_stride": 8}}, "model_args.output_stride=8"),
        ("config.json", {"model_args": {"aa_layer": "blur"}}, "model_args.aa_layer=blur"),
        ("config.json", {"model_args": {"future_option": 1}}, "model_args.future_option=1"),
        ("config.json", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("config.json", {"architecture": "resnetblur18"}, "architecture=resnetblur18"),
        ("config.json", {"pretrained_cfg": {"std": [1, 0, 1]}}, "std nonzero"),
        ("config.json", {"pretrained_cfg": {"mean": [1, 2]}}, "invalid settings"),
        ("config.json", [], "not a JSON object"),
        ("preprocessor_config.json", {"do_flip_channel_order": True}, "do_flip_channel_order"),
        ("preprocessor_config.json", {"rescale_offset": True}, "rescale_offset"),
    ],
)
def test_unsupported_setting_is_rejected_by_name(hub, filename, settings, message):
    hub.write_json(filename, settings)
    with pytest.raises(UserError, match=message):
        load_pretrained(str(hub.directory))

"""The JSON files that timm and transformers save beside a backbone's weights.

They hold settings that change the network's output without changing its tensors. Each such setting
is either applied or rejected by name.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rsic_jax.model.backbones.resnet import RESNET_VARIANTS
from rsic_jax.model.backbones.vit import LAYER_NORM_EPSILON, VIT_VARIANTS
from rsic_jax.model.config import BackboneConfig
from rsic_jax.utils.errors import UserError

CONFIG_FILE = "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"  # nests the former's settings under "image_processor"

# The values that the Flax modules implement, by transformers' `model_type`.
_TRANSFORMERS_SUPPORTED_VALUES: dict[str, dict[str, Any]] = {
    "resnet": {
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
        "hidden_act": "relu",
    },
    "siglip": {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": LAYER_NORM_EPSILON},
    "dinov2": {"hidden_act": "gelu", "layer_norm_eps": LAYER_NORM_EPSILON},
}
# Values of timm's `model_args` that give a standard ResNet. An unlisted argument is rejected.
_TIMM_SUPPORTED_VALUES: dict[str, list] = {
    "in_chans": [3],
    "output_stride": [32],
    "cardinality": [1],
    "base_width": [64],
    "stem_width": [64],
    "stem_type": [""],
    "replace_stem_pool": [False],
    "block_reduce_first": [1],
    "down_kernel_size": [1],
    "avg_down": [False],
    "channels": [[64, 128, 256, 512]],
    "act_layer": ["relu"],
    "norm_layer": ["batchnorm", "batchnorm2d"],
    "block_args": [{}],
}
# These affect only the classifier, training, or tensor names, which the converter checks.
_TIMM_IGNORED_ARGUMENTS = {
    *("num_classes", "global_pool", "features_only", "out_indices", "layers"),
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
}
# The first two are applied. The image reader replaces the others with its own resizing.
_SUPPORTED_PREPROCESSING_STEPS = {
    *("do_rescale", "do_normalize"),
    *("do_resize", "do_center_crop", "do_pad", "do_convert_rgb"),
}
_CONVNEXT_MEAN_AND_STD = 0.5  # the defaults of the image processor that transformers gives ResNets


def list_sidecars(weights_path: Path) -> list[Path]:
    """Returns the paths of the config, preprocessor and processor files, which may not exist."""
    if weights_path.name not in ("model.safetensors", "pytorch_model.bin"):
        return []
    return [weights_path.with_name(x) for x in (CONFIG_FILE, PREPROCESSOR_FILE, PROCESSOR_FILE)]


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`, or an empty one if the file does not exist."""
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Download it again.") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} is not a JSON object. Download it again.")
    return settings


def read_normalization(weights_path: Path, source: str) -> dict[str, Any]:
    """Returns the `mean` and `std` for pixels in [0, 1], where the sidecars determine them.

    Args:
        weights_path: Weights file, beside which the sidecars are.
        source: Name of the weights in error messages.

    Raises:
        UserError: If a setting describes a network or preprocessing that is not implemented.
    """
    if not (paths := list_sidecars(weights_path)):
        return {}
    config, preprocessor, processor = map(read_settings, paths)
    preprocessor = processor.get("image_processor") or preprocessor
    try:
        if unsupported := list(_find_unsupported_settings(config, preprocessor)):
            raise UserError(
                f"{source} has unsupported settings: {', '.join(unsupported)}. "
                f"Use the weights of a standard {', '.join([*RESNET_VARIANTS, *VIT_VARIANTS])}."
            )
        timm_config = config.get("pretrained_cfg", config)  # older versions of timm do not nest it
        declared = {
            name: timm_config[name] for name in ("mean", "std") if timm_config.get(name) is not None
        }
        if preprocessor and not declared:
            declared = _fold_rescaling(preprocessor)
        statistics = {name: np.broadcast_to(np.array(x, float), 3) for name, x in declared.items()}
        if not (np.isfinite([*statistics.values()]).all() and np.all(statistics.get("std", 1))):
            raise ValueError("mean and std must be finite, and std nonzero")
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise UserError(
            f"{source} has invalid settings in {CONFIG_FILE} or {PREPROCESSOR_FILE} ({error}). "
            "Correct them, or download the files again."
        ) from error
    return statistics


def read_version_1_normalization(weights_path: Path) -> dict[str, Any]:
    """Returns the statistics that converter version 1 used, which stored model files depend on."""
    config, preprocessor, _ = map(read_settings, list_sidecars(weights_path))
    timm_config = config.get("pretrained_cfg", {})
    declared = {
        name: timm_config.get(name, preprocessor.get(f"image_{name}")) for name in ("mean", "std")
    }
    return {name: values for name, values in declared.items() if values}


def _find_unsupported_settings(
    config: dict[str, Any], preprocessor: dict[str, Any]
) -> Iterator[str]:
    if config.get("architecture", "resnet50") not in RESNET_VARIANTS:
        yield f"architecture={config['architecture']}"
    config = config | config.get("vision_config", {})
    model_type = config.get("model_type", "resnet").removesuffix("_vision_model")
    supported_settings = dict(_TRANSFORMERS_SUPPORTED_VALUES.get(model_type, {}))
    if not supported_settings:
        yield f"model_type={model_type}"
    if "num_attention_heads" in config and "hidden_size" in config:
        supported_settings["num_attention_heads"] = config["hidden_size"] // BackboneConfig.width
    for name, supported_value in supported_settings.items():
        if config.get(name, supported_value) != supported_value:
            yield f"{name}={config[name]}"
    for name, value in (config.get("model_args") or {}).items():
        supported_values = [None, *_TIMM_SUPPORTED_VALUES.get(name, [])]
        if name not in _TIMM_IGNORED_ARGUMENTS and value not in supported_values:
            yield f"model_args.{name}={value}"
    for name, value in preprocessor.items():
        is_step = name.startswith("do_") or name in ("rescale_offset", "include_top")
        if is_step and value and name not in _SUPPORTED_PREPROCESSING_STEPS:
            yield f"{name}={value}"


def _fold_rescaling(preprocessor: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `(pixels * factor - mean) / std` as `(pixels / 255 - new_mean) / new_std`."""
    factor = 1
    if preprocessor.get("do_rescale", True):
        factor = preprocessor.get("rescale_factor", 1 / 255)
    statistics = {"mean": 0.0, "std": 1.0}
    if preprocessor.get("do_normalize", True):
        statistics = {x: preprocessor.get(f"image_{x}", _CONVNEXT_MEAN_AND_STD) for x in statistics}
    return {name: np.array(x, float) * (1 / (255 * factor)) for name, x in statistics.items()}

"""Converts a PyTorch state dict to a backbone's variables, and checks every tensor."""

from collections.abc import Mapping, Sequence
from functools import cache

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from rsic_jax.model.backbones import BACKBONES
from rsic_jax.model.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from rsic_jax.model.backbones.resnet import RESNET_VARIANTS
from rsic_jax.model.backbones.vit import VIT_VARIANTS
from rsic_jax.model.config import BackboneConfig
from rsic_jax.utils.errors import UserError, format_list
from rsic_jax.utils.tensor_files import Tensors
from rsic_jax.weights.torch_names import (
    RULES_BY_LIBRARY,
    UNUSED_TENSOR_NAME,
    WRAPPER_PREFIX,
    to_torch_name,
)
from rsic_jax.weights.vit_conversion import convert_vit_tensors, is_vit_state_dict

# Axis permutations of a convolution kernel, between OIHW and HWIO.
_TORCH_TO_FLAX_AXES, _FLAX_TO_TORCH_AXES = (2, 3, 1, 0), (3, 2, 0, 1)
_SIGLIP_STATISTICS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


@cache
def _compute_shapes(variant: str) -> dict[str, tuple[int, ...]]:
    config = BackboneConfig(name=variant)
    pixels = jax.ShapeDtypeStruct((1, config.image_size, config.image_size, 3), np.uint8)
    variables = jax.eval_shape(
        BACKBONES[variant].module_class(config).init, jax.random.key(0), {"pixels": pixels}
    )
    shapes = {path: x.shape for path, x in flatten_dict(variables, sep="/").items()}
    return {path: shape for path, shape in shapes.items() if "/input/" not in path}


def _map_torch_names_to_paths(variant: str, library: str) -> dict[str, str]:
    paths = _compute_shapes(variant)
    return {to_torch_name(path.split("/", 1)[1], library): path for path in paths}


def convert_state_dict(
    state_dict: Mapping[str, np.ndarray],
    source: str,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> tuple[str, Tensors]:
    """Identifies a backbone from its tensors, and converts it.

    Args:
        state_dict: Tensors as torchvision, timm or transformers names them.
        source: Name of the weights in error messages.
        mean: Input normalization, for pixels from 0 to 1. By default, that of the variant.
        std: Likewise.

    Returns:
        The variant, such as "resnet50", and its variables by path, such as "params/conv1/kernel".

    Raises:
        UserError: If a tensor is missing, unexpected, of the wrong shape or not finite.
    """
    convert = _convert_vit if is_vit_state_dict(state_dict) else _convert_resnet
    variant, tensors, errors = convert(state_dict)
    if errors:
        raise UserError(
            f"{source} is not a supported backbone. Differences from the closest, {variant}:"
            + format_list(errors, max_items=len(errors))
        )
    is_siglip = variant in VIT_VARIANTS and VIT_VARIANTS[variant].family == "siglip"
    default_mean, default_std = _SIGLIP_STATISTICS if is_siglip else (IMAGENET_MEAN, IMAGENET_STD)
    statistics = {
        "batch_stats/input/mean": np.array(default_mean if mean is None else mean),
        "batch_stats/input/std": np.array(default_std if std is None else std),
    }
    tensors = statistics | tensors
    return variant, {path: np.ascontiguousarray(x, np.float32) for path, x in tensors.items()}


def _find_tensor_errors(
    tensors: Mapping[str, np.ndarray], expected_shapes: Mapping[str, tuple[int, ...]]
) -> list[str]:
    errors = [f"{name} is missing" for name in expected_shapes if name not in tensors]
    errors += [f"{name} is unexpected" for name in tensors if name not in expected_shapes]
    for name in sorted(expected_shapes.keys() & tensors.keys()):
        if tensors[name].shape != expected_shapes[name]:
            errors.append(
                f"{name} has shape {tensors[name].shape}, expected {expected_shapes[name]}"
            )
        elif not np.isfinite(tensors[name]).all():
            errors.append(f"{name} has values that are not finite")
    return errors


def _convert_vit(state_dict: Mapping[str, np.ndarray]) -> tuple[str, Tensors, list[str]]:
    variant, tensors = convert_vit_tensors(state_dict)
    return variant, tensors, _find_tensor_errors(tensors, _compute_shapes(variant))


def _convert_resnet(state_dict: Mapping[str, np.ndarray]) -> tuple[str, Tensors, list[str]]:
    """Returns the closest variant, the converted tensors, and the differences from that variant."""
    torch_tensors = {WRAPPER_PREFIX.sub("", name): x for name, x in state_dict.items()}
    torch_tensors = {
        name: x for name, x in torch_tensors.items() if not UNUSED_TENSOR_NAME.search(name)
    }
    # The closest match gives the most useful error message for an incomplete file.
    variant, library = min(
        ((variant, library) for variant in RESNET_VARIANTS for library in RULES_BY_LIBRARY),
        key=lambda pair: len(_map_torch_names_to_paths(*pair).keys() ^ torch_tensors.keys()),
    )
    paths = _map_torch_names_to_paths(variant, library)
    if paths.keys().isdisjoint(torch_tensors):
        return variant, {}, ["no tensor has a name that torchvision, timm or transformers uses"]
    flax_shapes = {name: _compute_shapes(variant)[path] for name, path in paths.items()}
    expected_shapes = {
        name: tuple(shape[axis] for axis in _FLAX_TO_TORCH_AXES) if len(shape) == 4 else shape
        for name, shape in flax_shapes.items()
    }
    tensors = {
        paths[name]: x.transpose(_TORCH_TO_FLAX_AXES) if x.ndim == 4 else x
        for name, x in sorted(torch_tensors.items())
        if name in paths
    }
    return variant, tensors, _find_tensor_errors(torch_tensors, expected_shapes)

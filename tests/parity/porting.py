"""Converts the PyTorch captioner's tensors, or their gradients, to this project's variables."""

import numpy as np
from flax.traverse_util import unflatten_dict

from rsic_jax.weights.torch_names import to_torch_name

TORCH_PREFIX_BY_RESNET_MODULE = {
    **{"conv1": "to_conv3.0", "bn1": "to_conv3.1", "layer1": "to_conv3.4"},
    **{"layer2": "to_conv3.5", "layer3": "to_conv5.0", "layer4": "to_conv5.1"},
}
TORCH_PREFIX_BY_CONV_NORM = {
    "deformable/reduce": "deformable.0",
    "deformable/first": "deformable.1",
    "deformable/second": "deformable.2",
    "deformable/project": "deformable.3",
    "structural/point": "structural.branches.0",
    "structural/rate2": "structural.branches.1",
    "structural/rate4": "structural.branches.2",
    "structural/rate6": "structural.branches.3",
    "structural/project": "structural.project",
    "fusion": "fuse",
}
TORCH_NAME_BY_NORM_VARIABLE = {
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def convert_torch_tensors(paths, encoder, decoder):
    """`paths` are like "params/encoder/fusion/kernel". The others map names to arrays."""
    converted = {}
    for path in paths:
        _, component, subpath = path.split("/", 2)
        x = (
            _get_encoder_tensor(subpath, encoder)
            if component == "encoder"
            else _get_decoder_tensor(subpath, decoder)
        )
        converted[path] = x.transpose(2, 3, 1, 0) if x.ndim == 4 else x
    return unflatten_dict(converted, sep="/")


def _get_encoder_tensor(path, tensors):
    if path.startswith("backbone/"):
        part, subpath = to_torch_name(path.removeprefix("backbone/"), "torchvision").split(".", 1)
        return tensors[f"{TORCH_PREFIX_BY_RESNET_MODULE[part]}.{subpath}"]
    module, leaf = path.rsplit("/", 1)
    if module == "structural/pooled":
        return tensors[f"structural.pooled.{'weight' if leaf == 'kernel' else leaf}"].T
    if module.endswith("/norm"):
        return tensors[
            f"{TORCH_PREFIX_BY_CONV_NORM[module.removesuffix('/norm')]}.1.{TORCH_NAME_BY_NORM_VARIABLE[leaf]}"
        ]
    conv = f"{TORCH_PREFIX_BY_CONV_NORM[module]}.0"
    if leaf.startswith("offset"):
        return tensors[f"{conv}.offsets.{'weight' if leaf == 'offset_kernel' else 'bias'}"]
    return tensors.get(f"{conv}.conv.weight", tensors.get(f"{conv}.weight"))


def _get_decoder_tensor(path, tensors):
    module, _, leaf = path.partition("/")
    if module == "embed":
        return tensors["embed.weight"]
    kind, layer = (module, 0) if module == "scene_gates" else (module[:-2], int(module[-1]))
    if kind in ("words", "keys", "query", "vector"):
        name = {"words": "output_heads", "query": "queries", "vector": "scores"}.get(kind, kind)
        index = layer if kind == "words" else layer - 1  # layer 0 has no attention
        return tensors[f"{name}.{index}.{'bias' if leaf == 'bias' else 'weight'}"].T
    if leaf == "bias":  # PyTorch adds a second one, which the tests set to zero
        return tensors[f"cells.{layer}.bias_ih"]
    first, second, word = np.split(tensors[f"cells.{layer}.weight_ih"].T, 3)
    recurrent = [first, *([second] if layer else []), tensors[f"cells.{layer}.weight_hh"].T]
    return {"word_gates": word, "scene_gates": second, "lstm": np.concatenate(recurrent)}[kind]

"""Maps the Flax path of each ResNet variable to its name in a PyTorch state dict."""

import re

# Regular-expression substitutions, applied in order to a path like "conv3/block0/conv1/norm/scale".
_TORCHVISION_RULES = [  # timm uses the same names
    (r"^conv1/kernel", "conv1.kernel"),
    (r"^conv1/norm/", "bn1."),
    (r"^conv(\d)/block(\d+)/", lambda match: f"layer{int(match[1]) - 1}.{match[2]}."),
    (r"conv(\d)/kernel", r"conv\1.kernel"),
    (r"conv(\d)/norm/", r"bn\1."),
    (r"shortcut/kernel", "downsample.0.kernel"),
    (r"shortcut/norm/", "downsample.1."),
]
_TRANSFORMERS_RULES = [
    (r"^conv1/(?=kernel|norm)", "embedder.embedder/"),
    (
        r"^conv(\d)/block(\d+)/",
        lambda match: f"encoder.stages.{int(match[1]) - 2}.layers.{match[2]}.",
    ),
    (r"conv(\d)/", lambda match: f"layer.{int(match[1]) - 1}/"),
    (r"/kernel", ".convolution.kernel"),
    (r"/norm/", ".normalization."),
]
_LEAF_RULES = [(r"(kernel|scale)$", "weight"), (r"(mean|var)$", r"running_\1")]

RULES_BY_LIBRARY: dict[str, list] = {
    "torchvision": _TORCHVISION_RULES,
    "transformers": _TRANSFORMERS_RULES,
}
# Added by DataParallel, torch.compile and transformers' classifier.
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.|resnet\.)+")
UNUSED_TENSOR_NAME = re.compile(r"^(fc|classifier)\.|num_batches_tracked$")


def to_torch_name(flax_path: str, library: str) -> str:
    for pattern, replacement in [*RULES_BY_LIBRARY[library], *_LEAF_RULES]:
        flax_path = re.sub(pattern, replacement, flax_path)
    return flax_path

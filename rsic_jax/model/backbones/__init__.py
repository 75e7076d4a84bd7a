"""Image backbones, and the registry that `config.model.backbone` selects from."""

from rsic_jax.model.backbones.base import Activations, Backbone, BackboneFeatures, BackboneSpec
from rsic_jax.model.backbones.resnet import RESNET_VARIANTS, ResNet
from rsic_jax.model.backbones.vit import VisionTransformer

__all__ = [
    "BACKBONES",
    "Activations",
    "Backbone",
    "BackboneFeatures",
    "BackboneSpec",
    "register_backbone",
]

_WEIGHTS_BY_VIT = {
    "siglip2_base": "google/siglip2-base-patch16-256",
    "dinov2_small": "facebook/dinov2-small",
    "dinov2_base": "facebook/dinov2-base",
}
BACKBONES: dict[str, BackboneSpec] = {
    name: BackboneSpec(name=name, module_class=ResNet, default_weights=f"timm/{name}.a1_in1k")
    for name in RESNET_VARIANTS
} | {
    name: BackboneSpec(name=name, module_class=VisionTransformer, default_weights=hub_id)
    for name, hub_id in _WEIGHTS_BY_VIT.items()
}
_BUILTIN_NAMES = frozenset(BACKBONES)


def register_backbone(spec: BackboneSpec) -> None:
    """Adds a backbone, or replaces one of the same name from an earlier call.

    Raises:
        ValueError: If `spec.name` is a built-in backbone, which stored models depend on.
    """
    if spec.name in _BUILTIN_NAMES:
        raise ValueError(f"name={spec.name!r} is a built-in backbone. Choose another name.")
    BACKBONES[spec.name] = spec

"""AdamW with one learning rate per parameter group. Without weight decay it is the paper's Adam."""

from collections.abc import Mapping
from typing import Any

import jax
import optax


def create_optimizer(settings: Mapping[str, Any]) -> optax.GradientTransformation:
    """Returns the steps of `optax.adamw`, with only the last one partitioned by parameter group.

    Adam's moments are therefore single trees with the parameters' structure, as checkpoints store
    them. The train step multiplies the updates by the schedule's scale.

    Args:
        settings: `config.train`, for its learning rates, `weight_decay` and `clip_norm`.
    """
    clip_norm, weight_decay = settings["clip_norm"], settings["weight_decay"]
    learning_rates = {
        "backbone": optax.scale_by_learning_rate(settings["backbone_rate"]),
        "encoder": optax.scale_by_learning_rate(settings["encoder_rate"]),
        "decoder": optax.scale_by_learning_rate(settings["decoder_rate"]),
    }
    return optax.chain(
        optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(),
        optax.scale_by_adam(),
        optax.add_decayed_weights(weight_decay, _mask_kernels)
        if weight_decay
        else optax.identity(),
        optax.partition(learning_rates, _label_parameter_groups),
    )


def _mask_kernels(params: Any) -> Any:
    """Selects kernels and embeddings. Biases and normalization scales do not decay."""
    return jax.tree.map(lambda x: x.ndim > 1, params)


def _label_parameter_groups(params: Any) -> Any:
    def get_label(path: tuple, _: Any) -> str:
        return "backbone" if (path[0].key, path[1].key) == ("encoder", "backbone") else path[0].key

    return jax.tree.map_with_path(get_label, params)


def serialize_opt_state(opt_state: Any) -> dict[str, Any]:
    """Returns the optimizer's arrays under their keys in a checkpoint, which are not Optax's."""
    adam_state = optax.tree.get(opt_state, "ScaleByAdamState")
    return {"count": adam_state.count, "mu": adam_state.mu, "nu": adam_state.nu}


def deserialize_opt_state(optimizer: optax.GradientTransformation, arrays: dict[str, Any]) -> Any:
    """Converts `serialize_opt_state`'s result, in any format version, to `optimizer`'s state."""
    template = jax.eval_shape(optimizer.init, arrays["mu"])
    return optax.tree.set(template, count=arrays["count"], mu=arrays["mu"], nu=arrays["nu"])

"""Times one workload with this project's train step or beam search, for `benchmarks.speed`."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from benchmarks.workload import (
    BEAM_COUNT,
    CAPTION_COUNT,
    CAPTION_LENGTH,
    IMAGE_SIZE,
    SUPPRESSED_EOS_BIAS,
    VOCAB_SIZE,
    Workload,
    parse_workload,
    print_measurement,
)
from rsic_jax.config import base_config
from rsic_jax.config.model_config import create_model_config
from rsic_jax.decoding.generation import generate_beams
from rsic_jax.model.caption_model import ModelVariables, init_variables, run_frozen_stages
from rsic_jax.model.config import ModelConfig
from rsic_jax.model.tokens import EOS
from rsic_jax.runtime import prepare_process, release_freed_memory
from rsic_jax.training.objective import Objective
from rsic_jax.training.optimizer import create_optimizer
from rsic_jax.training.step import Batch, StepHyperparameters, TrainState, create_train_step


def get_model_config(workload: Workload) -> ModelConfig:
    config = base_config()
    if workload.model_size == "cpu":
        config.model.update(backbone="resnet50", frozen_stages=5)
        config.model.update(width=128, hidden=256, fusion_stride=2)
    config.model.offsets = workload.use_offsets
    config.model.dtype = "bfloat16" if workload.use_gpu else "float32"
    return create_model_config(config, VOCAB_SIZE)


def create_random_arrays(shapes: Any) -> Any:
    """Uses NumPy, because compiling Flax's initializers takes longer than most workloads."""
    rng = np.random.default_rng(0)

    def create_array(path: tuple, x: jax.ShapeDtypeStruct) -> np.ndarray:
        if getattr(path[-1], "key", None) in ("var", "std", "scale"):
            return np.ones(x.shape, x.dtype)
        fan_in = np.prod(x.shape[:-1]) if x.ndim > 1 else 100
        return ((rng.random(x.shape, np.float32) - 0.5) * 2 / np.sqrt(fan_in)).astype(x.dtype)

    return jax.tree.map_with_path(create_array, shapes)


def build_function(workload: Workload) -> Callable[[], object]:
    model_config, rng = get_model_config(workload), np.random.default_rng(0)
    shapes = jax.eval_shape(partial(init_variables, model_config), jax.random.key(0))
    pixels = rng.integers(0, 256, (workload.batch_size, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    build = build_captioning if workload.task == "caption" else build_training
    return build(model_config, create_random_arrays(shapes), pixels)


def build_captioning(
    model_config: ModelConfig, variables: ModelVariables, pixels: np.ndarray
) -> Callable[[], object]:
    variables.trainable["params"]["decoder"]["words_2"]["bias"][EOS] = SUPPRESSED_EOS_BIAS
    inputs = jax.device_put(([variables], {"pixels": pixels[:, None]}))
    caption_images = jax.jit(
        partial(generate_beams, [model_config], beam_count=BEAM_COUNT, max_length=CAPTION_LENGTH)
    )
    return lambda: np.asarray(caption_images(*inputs).token_ids)


def build_training(
    model_config: ModelConfig, variables: ModelVariables, pixels: np.ndarray
) -> Callable[[], object]:
    activations = {"pixels": pixels}
    if model_config.backbone.is_cacheable:
        activations = jax.jit(partial(run_frozen_stages, model_config))(
            variables.frozen, activations
        )
    shape = len(pixels), CAPTION_COUNT, CAPTION_LENGTH
    token_ids = np.random.default_rng(0).integers(EOS + 1, VOCAB_SIZE, shape, np.int32)
    micro_batch = Batch(activations, token_ids, np.ones(shape[:2], np.float32))
    optimizer = create_optimizer(base_config().train)
    state = jax.device_put(TrainState.create(variables.trainable, optimizer))
    batch = jax.tree.map(lambda x: x[None], micro_batch)
    inputs = jax.device_put((variables.frozen, batch, StepHyperparameters(np.zeros(2, np.uint32))))
    step = jax.jit(create_train_step(model_config, optimizer, Objective()), donate_argnums=0)

    @cache
    def compile_step() -> Callable:
        """Runs in the first call, whose time is reported separately."""
        executable = step.lower(state, *inputs).compile()
        release_freed_memory()
        return executable

    def run_step() -> float:
        nonlocal state
        state, metrics = compile_step()(state, *inputs)
        assert metrics["finite"]
        return metrics["loss"].item()

    return run_step


def main() -> None:
    prepare_process()
    workload = parse_workload()
    jax.config.update("jax_platforms", "cuda" if workload.use_gpu else "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    print_measurement(
        workload,
        build_function(workload),
        lambda: jax.devices()[0].memory_stats()["peak_bytes_in_use"],
    )


if __name__ == "__main__":
    main()

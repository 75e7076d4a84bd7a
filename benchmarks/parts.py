"""Profiles each part of the network against the device's matmul rate, for `benchmarks.speed`.

Only matmuls and convolutions count as operations. Training counts as three forward passes.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from benchmarks.jax_worker import create_random_arrays, get_model_config
from benchmarks.workload import (
    CAPTION_COUNT,
    CAPTION_LENGTH,
    IMAGE_SIZE,
    Workload,
    measure_median_seconds,
    parse_workload,
)
from rsic_jax.model.backbones.base import ALL_STAGES
from rsic_jax.model.backbones.resnet import ResNet
from rsic_jax.model.decoders.stacked_lstm import StackedLstmDecoder
from rsic_jax.model.encoders.deformable import DeformableNetwork
from rsic_jax.model.encoders.encoder import Encoding
from rsic_jax.model.encoders.fusion import Fusion
from rsic_jax.model.encoders.structural import StructuralNetwork
from rsic_jax.runtime import prepare_process


def list_parts(workload: Workload) -> Iterator[tuple[str, nn.Module, tuple, tuple]]:
    """Yields each part's name, module, differentiable inputs and constant inputs."""
    config, side = get_model_config(workload), IMAGE_SIZE // 8
    width, stride = config.encoder.width, config.encoder.fusion_stride

    def create_map_shape(side: int, channels: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((workload.batch_size, side, side, channels), config.dtype)

    images = {"input": create_map_shape(IMAGE_SIZE, 3)}
    pooled = jax.ShapeDtypeStruct((workload.batch_size, 2048), config.dtype)
    branches = create_map_shape(side, width), create_map_shape(side // 4, width)
    regions = create_map_shape(side // stride, config.hidden_size)
    input_ids = jnp.ones((workload.batch_size, CAPTION_COUNT, CAPTION_LENGTH), jnp.int32)
    yield "Backbone", ResNet(config.backbone, ALL_STAGES[1:]), (images,), ()
    yield "Deformable network", DeformableNetwork(width), (create_map_shape(side, 512),), ()
    yield "SRN", StructuralNetwork(width), (create_map_shape(side // 4, 2048), pooled), ()
    yield "Fusion", Fusion(config.hidden_size, stride), branches, ((side, side),)
    yield "Decoder", StackedLstmDecoder(config), (Encoding(regions),), (input_ids,)


def count_matmul_flops(jaxpr: Jaxpr) -> int:
    flops = 0
    for equation in jaxpr.eqns:
        params, name = equation.params, equation.primitive.name
        if name == "dot_general":
            axes = params["dimension_numbers"][0][0]
            contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            flops += 2 * equation.outvars[0].aval.size * contracted_size
        elif name == "conv_general_dilated":
            contracted_size = math.prod(equation.invars[1].aval.shape[:3])
            flops += 2 * equation.outvars[0].aval.size * contracted_size
        else:
            nested_flops = max(map(count_matmul_flops, jaxprs_in_params(params)), default=0)
            flops += params.get("length", 1) * nested_flops
    return flops


def time_function(function: Callable, *inputs: Any) -> float:
    compiled, inputs = jax.jit(function), jax.device_put(inputs)
    return measure_median_seconds(
        lambda: jax.block_until_ready(compiled(*inputs)), duration_seconds=1
    )


def measure_matmul_rate(workload: Workload) -> float:
    side, dtype = 8192 if workload.use_gpu else 2048, get_model_config(workload).dtype
    [matrix] = create_random_arrays([jax.ShapeDtypeStruct((side, side), dtype)])
    return 2 * side**3 / time_function(jnp.matmul, matrix, matrix)


def time_part(
    module: nn.Module, inputs: tuple, constants: tuple, *, train: bool
) -> tuple[float, int]:
    """Returns the seconds and the floating-point operations of one call."""
    key = jax.random.key(0)
    shapes = jax.eval_shape(lambda *x: module.init(key, *x, *constants, train=False), *inputs)
    variables, inputs = create_random_arrays((shapes, inputs))

    def run_forward(variables: Any, inputs: tuple) -> Any:
        apply = partial(module.apply, mutable="batch_stats", rngs={"dropout": key})
        return apply(variables, *inputs, *constants, train=train)[0]

    def run_forward_and_backward(variables: Any, inputs: tuple) -> Any:
        outputs, pullback = jax.vjp(run_forward, variables, inputs)
        return pullback(outputs)

    flops = count_matmul_flops(jax.make_jaxpr(run_forward)(variables, inputs).jaxpr)
    if train:
        return time_function(run_forward_and_backward, variables, inputs), 3 * flops
    return time_function(run_forward, variables, inputs), flops


def main() -> None:
    prepare_process()
    workload = parse_workload()
    jax.config.update("jax_platforms", "cuda" if workload.use_gpu else "cpu")
    rate, batch_size = measure_matmul_rate(workload), workload.batch_size
    title = f"{workload.task}-{workload.model_size}"
    print(f"\n{title}: a large matmul runs at {rate / 1e9:,.0f} GFLOP/s\n")
    print("| Part | ms per image | GFLOP per image | Fraction of that rate |\n|---|--:|--:|--:|")
    for name, module, inputs, constants in list_parts(workload):
        seconds, flops = time_part(module, inputs, constants, train=workload.task == "train")
        per_image = f"{1e3 * seconds / batch_size:.3g} | {flops / batch_size / 1e9:.1f}"
        print(f"| {name} | {per_image} | {flops / seconds / rate:.0%} |", flush=True)


if __name__ == "__main__":
    main()

"""A scan whose weight gradients are computed after the loop, for all steps in one matmul.

Differentiating `lax.scan` adds a low-rank outer product to every weight's gradient at every step,
which is limited by memory bandwidth. Here the loop only records each operator's input and the
gradient of its output. One large matmul per operator then gives the same sum.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, PyTree

# Functions from [batch, rows, inputs] to [batch, rows, outputs] whose rows are independent.
Operators = Mapping[str, Callable[[Array], Array]]
# Maps (operators, carry, x) to (carry, y), and calls each operator exactly once.
ScanStep = Callable[[Operators, Any, Any], tuple[Any, Any]]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def scan_operators(
    step: ScanStep, operators: dict[str, Partial], carry: PyTree, xs: PyTree
) -> PyTree:
    """Scans `step` over `xs`, and returns its stacked outputs.

    Args:
        step: The loop body.
        operators: The first argument of `step`. A `Partial` is a pytree whose leaves are its bound
            arrays, so these weights are differentiable.
        carry: The initial carry.
        xs: Inputs with a leading time axis.
    """
    return lax.scan(partial(step, operators), carry, xs)[1]


def _run_perturbed_step(
    step: ScanStep, operators: Operators, carry: Any, x: Any, perturbations: dict[str, Array]
) -> tuple:
    """Runs a step with zeros added to each operator's output, as `nn.Module.perturb` does.

    The gradient with respect to those zeros is the gradient with respect to that output.

    Returns:
        The step's carry and output, and each operator's input and output.
    """
    operator_inputs, operator_outputs = {}, {}

    def call_operator(name: str, operand: Array) -> Array:
        operator_inputs[name] = operand
        operator_outputs[name] = operators[name](operand) + perturbations.get(name, 0)
        return operator_outputs[name]

    carry, y = step({name: partial(call_operator, name) for name in operators}, carry, x)
    return carry, y, operator_inputs, operator_outputs


def _scan_forward(step: ScanStep, operators: dict[str, Partial], carry: Any, xs: Any) -> tuple:
    def run_step(carry: Any, inputs: tuple) -> tuple:
        carry, y, operator_inputs, _ = _run_perturbed_step(step, operators, carry, *inputs)
        return carry, (y, operator_inputs)

    def run_scan(carry: Any, xs: Any, perturbations: dict[str, Array]) -> tuple:
        return lax.scan(run_step, carry, (xs, perturbations))[1]

    first_x, length = jax.tree.map(lambda x: x[0], xs), len(jax.tree.leaves(xs)[0])
    *_, outputs = jax.eval_shape(partial(_run_perturbed_step, step), operators, carry, first_x, {})
    perturbations = {name: jnp.zeros((length, *y.shape), y.dtype) for name, y in outputs.items()}
    vjp_result: tuple = jax.vjp(run_scan, carry, xs, perturbations, has_aux=True)
    ys, pullback, operator_inputs = vjp_result
    return ys, (operators, operator_inputs, pullback)


def _scan_backward(step: ScanStep, residuals: tuple, d_ys: Any) -> tuple:
    operators, operator_inputs, pullback = residuals
    d_carry, d_xs, d_operator_outputs = pullback(d_ys)

    def merge_time_into_rows(x: Array) -> Array:
        """[time, batch, rows, features] to [batch, time * rows, features]."""
        return x.swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[-1])

    def apply_operators(operators: Operators) -> dict[str, Array]:
        return {
            name: operators[name](merge_time_into_rows(x)) for name, x in operator_inputs.items()
        }

    _, operator_pullback = jax.vjp(apply_operators, operators)
    [d_operators] = operator_pullback(jax.tree.map(merge_time_into_rows, d_operator_outputs))
    return d_operators, d_carry, d_xs


scan_operators.defvjp(_scan_forward, _scan_backward)

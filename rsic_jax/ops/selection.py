"""A conditional update of a pytree, in the form that suits each platform."""

from collections.abc import Callable
from typing import TypeVar

import optax
from jax import lax
from jaxtyping import Array

Tree = TypeVar("Tree")


def update_if(condition: Array, update: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """Returns `update(tree)` if the scalar `condition` is true, and otherwise `tree`."""
    return lax.platform_dependent(
        # On a GPU, a conditional waits until its predicate has been copied to the host.
        cuda=lambda: optax.tree.where(condition, update(tree), tree),
        default=lambda: lax.cond(condition, update, lambda tree: tree, tree),
    )

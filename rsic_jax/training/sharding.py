"""Array shardings. `jax.jit` reads them from its arguments, and partitions the program to match."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from ml_collections import ConfigDict

from rsic_jax.utils.errors import UserError

DATA_AXIS = "data"
CPU_IMAGES_PER_DEVICE = 8  # larger micro-batches are no faster on a CPU
INFERENCE_BATCH_FACTOR = 4  # on an accelerator; inference stores no activations for gradients


class ShardingPlan:
    """Splits a batch into micro-batches, and shards each micro-batch over all devices.

    Args:
        batch_size: Images per step, over all devices.
        max_images_per_device: Upper limit on a device's part of a micro-batch.
        shard_parameters: Whether the training state is sharded too, instead of replicated.

    Attributes:
        replicated: Sharding with a full copy on every device.
        batch_sharding: For arrays of shape [images, ...].
        micro_batch_sharding: For arrays of shape [micro-batches, images, ...].

    Raises:
        UserError: If `batch_size` is not a multiple of the device count.
    """

    def __init__(
        self, batch_size: int, *, max_images_per_device: int, shard_parameters: bool = False
    ) -> None:
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        images_per_step, remainder = divmod(batch_size, len(devices))
        if remainder:
            valid_sizes = [n * len(devices) for n in (images_per_step, images_per_step + 1) if n]
            raise UserError(
                f"config.train.batch_size={batch_size} is not divisible by the device count, "
                f"{len(devices)}. Use {' or '.join(map(str, valid_sizes))}."
            )
        sizes = range(1, max_images_per_device + 1)
        per_device_batch_size = max(size for size in sizes if images_per_step % size == 0)
        self.micro_batch_count = images_per_step // per_device_batch_size
        self.micro_batch_size = per_device_batch_size * len(devices)
        factor = 1 if jax.default_backend() == "cpu" else INFERENCE_BATCH_FACTOR
        self.per_device_batch_size = per_device_batch_size
        self.inference_batch_size = factor * self.micro_batch_size
        self._mesh, self._shard_parameters = Mesh(np.array(devices), DATA_AXIS), shard_parameters
        self.replicated = NamedSharding(self._mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self._mesh, PartitionSpec(DATA_AXIS))
        self.micro_batch_sharding = NamedSharding(self._mesh, PartitionSpec(None, DATA_AXIS))

    @classmethod
    def from_config(cls, train_config: ConfigDict) -> Self:
        """With `images_per_device=0`, an accelerator gets one micro-batch, which may not fit."""
        is_cpu = jax.default_backend() == "cpu"
        default_limit = CPU_IMAGES_PER_DEVICE if is_cpu else train_config.batch_size
        return cls(
            train_config.batch_size,
            max_images_per_device=train_config.images_per_device or default_limit,
            shard_parameters=train_config.shard_parameters,
        )

    def split_micro_batches(self, x: np.ndarray) -> np.ndarray:
        """[images, ...] to [micro-batches, images, ...]."""
        return x.reshape(self.micro_batch_count, -1, *x.shape[1:])

    def get_state_shardings(self, state: Any) -> Any:
        """Returns a sharding for each array of a pytree of parameters or optimizer state."""
        return jax.tree.map(lambda x: self._get_parameter_sharding(x.shape), state)

    def shard_state(self, state: Any) -> Any:
        """Transfers such a pytree, of which every host has a full copy, to the devices."""
        return shard_global_arrays(state, self.get_state_shardings(state))

    def gather_to_host(self, tree: Any) -> Any:
        """Returns a full copy in NumPy, which later steps cannot overwrite. All hosts call it."""
        if self._shard_parameters and jax.process_count() > 1:
            replicate = jax.jit(jnp.asarray, out_shardings=self.replicated)
            return jax.tree.map(lambda x: np.array(replicate(x)), tree)
        arrays = jax.device_get(tree)
        is_view = jax.default_backend() == "cpu"  # of a buffer that the next step is given
        return jax.tree.map(np.array, arrays) if is_view else arrays

    def _get_parameter_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Shards the longest axis that the device count divides. Vectors are replicated."""
        axes = [axis for axis, length in enumerate(shape) if length % self._mesh.size == 0]
        if not (self._shard_parameters and axes and math.prod(shape) > max(shape)):
            return self.replicated
        leading_axes = [None] * max(axes, key=lambda axis: shape[axis])
        return NamedSharding(self._mesh, PartitionSpec(*leading_axes, DATA_AXIS))


def get_local_indices(indices: np.ndarray) -> np.ndarray:
    """Returns the part of the last axis of `indices` that belongs to this host's devices."""
    return np.split(indices, jax.process_count(), axis=-1)[jax.process_index()]


def shard_global_arrays(tree: Any, shardings: Any) -> Any:
    """Transfers arrays that every host has in full. `shardings` is a prefix of `tree`."""

    def transfer_subtree(sharding: NamedSharding, subtree: Any) -> Any:
        arrays = jax.tree.map(np.asarray, subtree)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), arrays
        )

    return jax.tree.map(transfer_subtree, shardings, tree)


def assemble_local_shards(tree: Any, sharding: NamedSharding) -> Any:
    """Builds global arrays, of which each host has only the part for its own devices."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)

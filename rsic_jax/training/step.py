"""One optimizer step, as a pure function of the state and a batch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array

from rsic_jax.model.backbones import Activations
from rsic_jax.model.caption_model import CaptionModel, Variables, run_frozen_stages
from rsic_jax.model.config import ModelConfig
from rsic_jax.model.decoders.base import shift_right
from rsic_jax.model.tokens import PAD
from rsic_jax.ops.selection import update_if
from rsic_jax.training.objective import Objective, sum_cross_entropy


class TrainState(NamedTuple):
    """The arrays that training updates.

    Attributes:
        variables: The trainable variables.
        opt_state: The optimizer's state.
        ema_variables: Exponential moving average of `variables`, or None if there is none.
    """

    variables: Variables
    opt_state: Any
    ema_variables: Variables | None

    @classmethod
    def create(
        cls, variables: Variables, optimizer: optax.GradientTransformation, *, use_ema: bool = False
    ) -> Self:
        """Returns the initial state in NumPy, so that no device holds it before it is sharded."""
        shapes = jax.eval_shape(optimizer.init, variables["params"])
        opt_state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        return cls(variables, opt_state, jax.tree.map(np.copy, variables) if use_ema else None)

    @property
    def eval_variables(self) -> Variables:
        return self.ema_variables or self.variables


class Batch(NamedTuple):
    """A step's data. Every array starts with the axes [micro-batches, images].

    Attributes:
        inputs: `{"pixels": ...}`, or the frozen stages' cached output.
        token_ids: [..., captions, length]. Each caption ends with `EOS` and is padded with `PAD`.
        caption_weights: [..., captions]. Multiplies each caption's loss.
    """

    inputs: Activations
    token_ids: Array
    caption_weights: Array


class StepHyperparameters(NamedTuple):
    """Per-step inputs that the host computes from the step number and the schedule.

    Attributes:
        rng_key: PRNG key for dropout and scheduled sampling.
        learning_rate_scale: Multiplier for every parameter group's learning rate.
        sampling_probability: Probability of replacing an input token with a sampled token.
        ema_step_size: Weight of the new variables in the moving average, `1 - decay`.
    """

    rng_key: Any
    learning_rate_scale: Any = 1.0
    sampling_probability: Any = 0.0
    ema_step_size: Any = 1.0


TrainStep = Callable[
    [TrainState, Variables, Batch, StepHyperparameters], tuple[TrainState, dict[str, Array]]
]


def compute_loss(
    variables: Variables,
    model_config: ModelConfig,
    objective: Objective,
    micro_batch: Batch,
    hyperparameters: StepHyperparameters,
) -> tuple[Array, Any]:
    """Returns the loss summed over tokens and output heads, and the updated batch statistics."""
    # Self-critical captions were sampled in inference mode, so they are scored in that mode too.
    train = not objective.self_critical
    dropout_key, mask_key, sampling_key = jax.random.split(hyperparameters.rng_key, 3)

    def compute_logits(model: CaptionModel) -> Sequence[Array]:
        encoding = model.encode(micro_batch.inputs, train=train)
        input_ids = shift_right(micro_batch.token_ids)
        if objective.scheduled_sampling:
            # A first pass samples all positions in parallel, so both passes use teacher forcing.
            logits = model.decoder(encoding, input_ids, train=False).logits[-1]
            sampled_ids = jax.random.categorical(sampling_key, lax.stop_gradient(logits))
            probability = hyperparameters.sampling_probability
            use_sample = jax.random.bernoulli(mask_key, probability, input_ids.shape)
            input_ids = jnp.where(use_sample, shift_right(sampled_ids), input_ids)
        head_logits = model.decoder(encoding, input_ids, train=train).logits
        return head_logits[-1:] if objective.self_critical else head_logits

    head_logits, updated_collections = CaptionModel(model_config).apply(
        variables, method=compute_logits, mutable="batch_stats", rngs={"dropout": dropout_key}
    )
    _, token_ids, weights = micro_batch
    head_losses = [
        sum_cross_entropy(logits, token_ids, weights, label_smoothing=objective.label_smoothing)
        for logits in head_logits
    ]
    return jnp.stack(head_losses).sum(), updated_collections["batch_stats"]


def create_train_step(
    model_config: ModelConfig, optimizer: optax.GradientTransformation, objective: Objective
) -> TrainStep:
    """Returns a function of the state, the frozen variables, a batch and the hyperparameters.

    The function returns the new state, and the metrics `loss`, `gradient_norm` and `finite`. If
    `finite` is false, the state is unchanged.
    """

    def run_train_step(
        state: TrainState, frozen: Variables, batch: Batch, hyperparameters: StepHyperparameters
    ) -> tuple[TrainState, dict[str, Array]]:
        params = state.variables["params"]
        micro_batch_count, token_count = len(batch.token_ids), (batch.token_ids != PAD).sum()

        def compute_mean_loss(params: Any, batch_stats: Any, index: Array) -> tuple[Array, Any]:
            micro_batch = jax.tree.map(lambda x: x[index], batch)
            activations = run_frozen_stages(model_config, frozen, micro_batch.inputs)
            rng_key = jax.random.fold_in(hyperparameters.rng_key, index)
            loss, batch_stats = compute_loss(
                {"params": params, "batch_stats": batch_stats},
                model_config,
                objective,
                micro_batch._replace(inputs=activations),
                hyperparameters._replace(rng_key=rng_key),
            )
            return loss / token_count, batch_stats

        def accumulate_gradients(index: Array, carry: tuple) -> tuple:
            totals, batch_stats = carry
            compute_gradients = jax.value_and_grad(compute_mean_loss, has_aux=True)
            (loss, batch_stats), grads = compute_gradients(params, batch_stats, index)
            return jax.tree.map(jnp.add, totals, (loss, grads)), batch_stats

        carry = (0.0, optax.tree.zeros_like(params)), state.variables["batch_stats"]
        (loss, grads), batch_stats = lax.fori_loop(
            0, micro_batch_count, accumulate_gradients, carry, unroll=micro_batch_count == 1
        )

        def apply_gradients(state: TrainState) -> TrainState:
            params = state.variables["params"]
            updates, opt_state = optimizer.update(grads, state.opt_state, params)
            updates = optax.tree.scale(hyperparameters.learning_rate_scale, updates)
            variables = {"params": optax.apply_updates(params, updates), "batch_stats": batch_stats}
            if state.ema_variables is None:
                return TrainState(variables, opt_state, None)
            step_size = hyperparameters.ema_step_size
            ema_variables = optax.incremental_update(variables, state.ema_variables, step_size)
            return TrainState(variables, opt_state, ema_variables)

        gradient_norm = optax.tree.norm(grads)
        is_finite = jnp.isfinite(loss + gradient_norm + optax.tree.sum(batch_stats))
        state = update_if(is_finite, apply_gradients, state)
        return state, {"loss": loss, "gradient_norm": gradient_norm, "finite": is_finite}

    return run_train_step

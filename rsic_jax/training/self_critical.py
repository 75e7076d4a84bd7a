"""Self-critical sequence training (Rennie et al., 2017): REINFORCE with CIDEr-D as the reward."""

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from rsic_jax.data.pipeline import EncodedCaptions
from rsic_jax.decoding.generation import encode_images
from rsic_jax.decoding.predictor import create_predictor
from rsic_jax.decoding.sampling import sample_sequences
from rsic_jax.metrics.cider import CiderD
from rsic_jax.model.backbones import Activations
from rsic_jax.model.caption_model import ModelVariables
from rsic_jax.model.config import ModelConfig
from rsic_jax.model.tokens import PAD


def sample_captions(
    model_config: ModelConfig,
    variables: ModelVariables,
    inputs: Activations,
    key: Array,
    *,
    sample_count: int,
    max_length: int,
) -> Int[Array, "micro_batches images samples length"]:
    """Samples captions for `inputs`, whose leading axes are [micro-batches, images]."""

    def sample_micro_batch(arguments: tuple[Activations, Array]) -> Array:
        micro_batch, micro_batch_key = arguments
        encoding, _ = encode_images(model_config, variables, micro_batch)
        predictor = create_predictor(
            model_config,
            variables.trainable,
            encoding,
            sequence_count=sample_count,
            max_length=max_length,
        )
        return sample_sequences(predictor, micro_batch_key)

    keys = jax.random.split(key, len(jax.tree.leaves(inputs)[0]))
    return lax.map(sample_micro_batch, (inputs, keys))


def compute_rewards(
    cider: CiderD, token_ids: np.ndarray, references: EncodedCaptions
) -> np.ndarray:
    """Returns [images, samples] scores. `EOS` counts as a word, which penalizes stopping early."""
    rewards = []
    for samples, image_references in zip(token_ids, references, strict=True):
        candidates = [tuple(sample[sample != PAD].tolist()) for sample in samples]
        rewards.append(cider.score_candidates(candidates, image_references))
    return np.array(rewards)


def compute_advantages(rewards: np.ndarray) -> np.ndarray:
    """Subtracts from each reward the mean of the image's other samples (Luo, 2020)."""
    baselines = (rewards.sum(axis=1, keepdims=True) - rewards) / (rewards.shape[1] - 1)
    return (rewards - baselines).astype(np.float32)

"""A backbone and a decoder with the properties of Transformers that the built-in ones lack."""

import flax.linen as nn
import jax.numpy as jnp

from rsic_jax.model.backbones import Backbone, BackboneFeatures, BackboneSpec
from rsic_jax.model.decoders import Decoder, DecoderOutput


class PatchEmbedding(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(self.width, (8, 8), strides=8)(x)
        return x + self.param("positions", nn.initializers.normal(), x.shape[1:])


class PatchBackbone(Backbone):
    """Has signed features, one resolution, and parameters that depend on the image size."""

    def run_stage(self, stage, activations, *, name, train):
        if stage == 1:
            return {"tokens": PatchEmbedding(self.config.width, name=name)(activations["input"])}
        tokens = jnp.tanh(nn.Dense(self.config.width, name=name)(activations["tokens"]))
        return {**activations, "tokens": tokens, **({"middle": tokens} if stage == 3 else {})}

    def extract_features(self, activations):
        tokens = activations["tokens"]
        return BackboneFeatures(activations["middle"], tokens, tokens.mean((1, 2)) - 0.1)


class SelfAttentionDecoder(Decoder):
    """Uses the position, and has a cache with leaves of several ranks and dtypes."""

    def setup(self):
        self.embedding = nn.Embed(self.config.vocab_size, self.config.hidden_size)
        self.head = nn.Dense(self.config.vocab_size)

    def attend(self, queries, keys, mask):
        scores = jnp.where(mask, queries @ keys.swapaxes(-1, -2), -jnp.inf)
        return self.head(nn.softmax(scores) @ keys)

    def __call__(self, encoding, input_ids, *, train):
        length = input_ids.shape[-1]
        positions = jnp.sin(jnp.arange(length))[:, None]
        x = self.embedding(input_ids) + positions + encoding.regions.mean((1, 2))[:, None, None]
        return DecoderOutput([self.attend(x, x, jnp.tri(length, dtype=bool))])

    def init_cache(self, encoding, *, sequence_count, max_length):
        memory = encoding.regions.mean((1, 2))[:, None]
        shape = len(memory), sequence_count, max_length
        keys = jnp.zeros((*shape, self.config.hidden_size))
        return memory, {"is_filled": jnp.zeros(shape, bool), "keys": keys}

    def decode_step(self, memory, cache, token_ids, position):
        x = self.embedding(token_ids) + jnp.sin(position) + memory
        keys = cache["keys"].at[:, :, position].set(x)
        is_filled = cache["is_filled"].at[:, :, position].set(True)
        logits = self.attend(x[:, :, None], keys, is_filled[:, :, None])[:, :, 0]
        return [logits], {"is_filled": is_filled, "keys": keys}


CUSTOM_BACKBONES = {
    "patches": BackboneSpec(name="patches", module_class=PatchBackbone, default_weights="random")
}
CUSTOM_DECODERS = {"self_attention": SelfAttentionDecoder}

"""Compares the complete network with benchmarks/torch_captioner.py, with the same weights.

`-s` shows the measured errors.
"""

from functools import partial

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

from rsic_jax.decoding.beam import run_beam_search
from rsic_jax.decoding.predictor import create_predictor
from rsic_jax.model.backbones.base import IMAGENET_MEAN, IMAGENET_STD
from rsic_jax.model.caption_model import CaptionModel, create_frozen_backbone, init_variables
from rsic_jax.model.config import BackboneConfig, DecoderConfig, EncoderConfig, ModelConfig
from rsic_jax.model.decoders.base import shift_right
from rsic_jax.model.encoders.encoder import Encoding
from rsic_jax.model.tokens import BOS, EOS, PAD
from rsic_jax.training.objective import sum_cross_entropy
from tests.parity.porting import convert_torch_tensors

pytestmark = [pytest.mark.parity, pytest.mark.parametrize("model_size", ["cpu", "paper"])]

RNG = np.random.default_rng(0)
PIXELS, TOKEN_IDS = (
    RNG.integers(0, 256, (2, 256, 256, 3), np.uint8),
    RNG.integers(4, 324, (2, 2, 5)),
)
TOKEN_IDS[..., -1], TOKEN_IDS[0, 1, 2:] = EOS, [EOS, PAD, PAD]
BEAM_COUNT, MAX_LENGTH = 3, 8


class ModelPair:
    """Both implementations, with offsets of a few pixels, some of which leave the map."""

    def __init__(self, model_size, dtype):
        import torch

        from benchmarks import torch_captioner

        torch.manual_seed(0)
        torch_config, torch_dtype = (
            torch_captioner.CONFIG_BY_MODEL_SIZE[model_size],
            getattr(torch, dtype),
        )
        self.encoder = torch_captioner.Encoder(torch_config).to(torch_dtype)
        self.decoder = torch_captioner.Decoder(torch_config).to(torch_dtype).eval()
        normalized = (PIXELS / 255 - IMAGENET_MEAN) / IMAGENET_STD
        self.images = torch.tensor(normalized, dtype=torch_dtype).permute(0, 3, 1, 2)
        self.captions = torch.tensor(np.insert(TOKEN_IDS, 0, BOS, axis=2))
        with torch.no_grad():
            for name, x in self.encoder.named_parameters():
                if "offsets" in name:
                    x.normal_(0, 2 if x.ndim == 1 else 0.03)
                elif x.ndim == 1:
                    x.add_(0.1 * torch.randn_like(x))
            for cell in self.decoder.cells:
                cell.bias_hh.zero_()
            self.decoder.output_heads[2].weight.mul_(10)
            self.decoder.output_heads[2].bias[EOS] = 1.5  # so that beams end at different lengths
            for module in self.encoder.modules():  # stored statistics that fit the activations
                module.momentum = 1.0
            conv3 = self.encoder.to_conv3(self.images.flip(3))
            self.encoder(conv3, self.encoder.to_conv5(conv3))

        self.model_config = ModelConfig(
            vocab_size=torch_config.vocab_size,
            hidden_size=torch_config.hidden,
            dtype=dtype,
            backbone=BackboneConfig(
                name=torch_config.backbone, frozen_stages=5 if torch_config.freeze_backbone else 0
            ),
            encoder=EncoderConfig(
                width=torch_config.width, fusion_stride=torch_config.fusion_stride
            ),
            decoder=DecoderConfig(dropout=0.0),
        )
        frozen, variables = jax.eval_shape(
            partial(init_variables, self.model_config), jax.random.key(0)
        )
        self.paths = list(flatten_dict(variables, sep="/"))
        tensors = [
            {name: x.numpy().copy() for name, x in component.state_dict().items()}
            for component in (self.encoder, self.decoder)
        ]
        self.variables = convert_torch_tensors(self.paths, *tensors)
        stages = [
            (collection, *rest) for collection, *rest in flatten_dict(frozen) if rest[0] != "input"
        ]
        converted = convert_torch_tensors(
            ["/".join([p[0], "encoder/backbone", *p[1:]]) for p in stages], *tensors
        )
        frozen = {collection: part["encoder"]["backbone"] for collection, part in converted.items()}
        statistics = {"mean": np.array(IMAGENET_MEAN, dtype), "std": np.array(IMAGENET_STD, dtype)}
        frozen.setdefault("batch_stats", {})["input"] = statistics
        self.features = jax.jit(create_frozen_backbone(self.model_config).apply)(
            frozen, {"pixels": PIXELS}
        )

    def run_torch_forward(self, *, train):
        regions = self.encoder.train(train)(*self.encoder.run_backbone(self.images))
        return self.decoder.compute_loss(regions, self.captions), regions

    def run_jax_forward(self, params, batch_stats, features, *, train):
        def run_network(network):
            encoding = network.encode(features, train=train)
            return encoding.regions, network.decoder(
                encoding, shift_right(TOKEN_IDS), train=train
            ).logits

        variables = {"params": params, "batch_stats": batch_stats}
        (regions, logits), _ = CaptionModel(self.model_config).apply(
            variables, method=run_network, mutable="batch_stats"
        )
        loss = sum(sum_cross_entropy(x, TOKEN_IDS, np.ones((2, 2))) for x in logits)
        return loss / (TOKEN_IDS != PAD).sum(), regions

    @property
    def arguments(self):
        return self.variables["params"], self.variables["batch_stats"], self.features


def compute_relative_error(actual, expected):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else expected
    return np.linalg.norm(np.ravel(actual) - expected.ravel()) / np.linalg.norm(expected.ravel())


def assert_within(tolerance, **errors):
    print({name: f"{error:.1e}" for name, error in errors.items()})
    assert all(error <= tolerance for error in errors.values()), errors


@pytest.mark.parametrize("train", [False, True], ids=["stored statistics", "batch statistics"])
def test_float64_regions_loss_gradients_and_beams(model_size, train):
    with jax.enable_x64():
        pair = ModelPair(model_size, "float64")
        expected_loss, expected_regions = pair.run_torch_forward(train=train)
        expected_loss.backward()
        expected_ids, expected_scores = pair.decoder.run_beam_search(
            expected_regions, BEAM_COUNT, MAX_LENGTH
        )
        expected_gradients = convert_torch_tensors(
            [path for path in pair.paths if path.startswith("params")],
            *(
                {
                    name: x.grad.numpy()
                    for name, x in component.named_parameters()
                    if x.requires_grad
                }
                for component in (pair.encoder, pair.decoder)
            ),
        )["params"]

        @jax.jit
        def search_beams(variables, regions):
            predictor = create_predictor(
                pair.model_config,
                variables,
                Encoding(regions),
                sequence_count=BEAM_COUNT,
                max_length=MAX_LENGTH,
            )
            return run_beam_search(predictor)

        differentiate = jax.jit(
            jax.value_and_grad(partial(pair.run_jax_forward, train=train), has_aux=True)
        )
        (loss, regions), gradients = differentiate(*pair.arguments)
        token_ids, scores = jax.device_get(search_beams(pair.variables, regions))
        gradient_errors = jax.tree.leaves(
            jax.tree.map(compute_relative_error, gradients, expected_gradients)
        )

    np.testing.assert_array_equal(token_ids[..., : expected_ids.shape[2]], expected_ids)
    assert_within(
        1e-6,
        regions=compute_relative_error(regions, expected_regions),
        loss=compute_relative_error(loss, expected_loss),
        worst_gradient=np.max(gradient_errors),
        beam_scores=compute_relative_error(scores, expected_scores),
    )


def test_float32_forward_with_stored_statistics(model_size):
    with jax.default_matmul_precision("highest"):  # accelerators round matmul operands by default
        pair = ModelPair(model_size, "float32")
        loss, regions = jax.jit(partial(pair.run_jax_forward, train=False))(*pair.arguments)
    expected_loss, expected_regions = pair.run_torch_forward(train=False)
    assert_within(
        1e-3,
        regions=compute_relative_error(regions, expected_regions),
        loss=compute_relative_error(loss, expected_loss),
    )

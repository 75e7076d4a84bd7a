"""One run on two data sets with different bands, as users call it."""

import json
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from rsic_jax import Captioner, UserError
from rsic_jax.cli.main import main
from rsic_jax.data.pipeline import create_batch_sampler
from rsic_jax.data.synthetic import write_synthetic_dataset
from rsic_jax.inference.scale import Extent, get_training_extent_m, validate_extent
from tests.support import read_log_records

CONFIG_SOURCE = """
from rsic_jax.config import add_dataset, load_config

def get_config():
    config = load_config("siglip2")
    config.data.update(image_size=48, views=2)
    config.model.update(weights="random", backbone_width=1, width=4, hidden=8, stages=2)
    config.train.update(epochs=2, batch_size=8)
    add_dataset(config, "fine", weight=2.0, resolution=0.2)
    add_dataset(config, "coarse", bands="3,2,1", resolution=1.0, max_resolution=10.0)
    return config
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A training image of `fine` is a test image of `coarse`, rotated, resized and recompressed."""
    root = tmp_path_factory.mktemp("mixture")
    for seed, name in enumerate(["fine", "coarse"]):
        write_synthetic_dataset(root / name, 20, 64, seed)
    image = Image.open(root / "fine/images/0003.png").rotate(90).resize((80, 80))
    Image.fromarray(np.array(image)[..., ::-1]).save(root / "coarse/images/0019.png", "JPEG")
    (root / "config.py").write_text(CONFIG_SOURCE)
    return root


@pytest.fixture(scope="module")
def train_arguments(root):
    return [
        "train",
        f"--config={root}/config.py",
        f"--config.data.path={root}",
        f"--workdir={root}/run",
    ]


@pytest.fixture(scope="module")
def workdir(root, train_arguments):
    assert main(train_arguments) == 0
    return root / "run"


def test_each_dataset_is_weighted_and_validated(workdir):
    record = read_log_records(workdir, "validation")[0]
    assert record["step"] == (2 * 16 + 16) / 8
    assert record["CIDEr-D"] == pytest.approx(
        (record["fine/CIDEr-D"] + record["coarse/CIDEr-D"]) / 2
    )


def test_image_in_another_test_split_is_excluded(workdir, train_arguments, rsic):
    status, _, errors = rsic(*train_arguments)
    assert status == 0
    assert [line for line in errors.splitlines() if line.endswith(".png")] == ["  fine/0003.png"]


def test_changed_weight_is_not_resumed(workdir, train_arguments, rsic):
    status, _, errors = rsic(*train_arguments, "--config.data.datasets.fine.weight=1")
    assert (status, "config.data.datasets.fine.weight was 2.0 and is 1.0" in errors) == (1, True)


def test_evaluation_selects_a_dataset(workdir, rsic):
    arguments = "evaluate", f"--workdir={workdir}", "--no-meteor", "--format=json"
    status, _, errors = rsic(*arguments)
    assert (status, "coarse, fine. Select one with --dataset=NAME" in errors) == (1, True)
    status, output, _ = rsic(*arguments, "--dataset=coarse")
    assert (status, json.loads(output)["images"]) == (0, 2)


def test_exported_model_keeps_concepts_and_resolutions(root, workdir, rsic):
    model_path, image_path = root / "model.safetensors", root / "fine/images/0018.png"
    assert rsic("export", f"--workdir={workdir}", model_path)[0] == 0
    assert str(root).encode() not in model_path.read_bytes()
    outputs = [
        rsic("caption", "--format=jsonl", f"--model={x}", image_path)[1]
        for x in (workdir, model_path)
    ]
    record = json.loads(outputs[0])
    assert outputs[0] == outputs[1]
    assert record["concepts"] and all(0 <= x <= 1 for x in record["concepts"].values())

    captioner = Captioner.load(model_path)
    extents_m = [get_training_extent_m(captioner.metadata, gsd) for gsd in (0.05, 4, 30)]
    assert extents_m == pytest.approx([0.2 * 64, 4 * 64, 10 * 64])
    captioner.check_extent("tile", Extent(64, 64, (10, 10)))
    with pytest.raises(UserError, match="maximum for this model is 10 m/pixel"):
        captioner.check_extent("tile", Extent(64, 64, (20, 20)))
    with pytest.raises(UserError, match="maximum side for this model is 800 m"):
        captioner.check_extent("scene", Extent(4000, 4000, (0.3, 0.3)))
    assert "loses detail" in validate_extent("scene", Extent(400, 400, (1, 1)), captioner.metadata)


def test_sampler_follows_the_weights():
    sampler = create_batch_sampler(
        [[(4, 3)]] * 30,
        batch_size=50,
        captions_per_image=1,
        view_count=1,
        seed=0,
        weighted_ranges=[(range(10), 3.0), (range(10, 30), 1.0)],
    )
    counts = Counter(example.image_index for step in range(4) for example in sampler[step])
    assert [counts[index] for index in range(30)] == pytest.approx([12] * 10 + [4] * 20, abs=1)

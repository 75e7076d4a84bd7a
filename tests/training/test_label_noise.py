import numpy as np

from rsic_jax.metrics.cider import CiderD
from rsic_jax.model.tokens import EOS
from rsic_jax.training import label_noise, setup
from rsic_jax.training.label_noise import find_mislabeled_images
from tests.support import TINY_CONFIG_FLAG, read_log_records


def test_mislabeled_images_are_found_including_duplicates(monkeypatch):
    monkeypatch.setattr(label_noise, "CHUNK_SIZE", 16)
    rng, labels = np.random.default_rng(0), np.arange(60) % 3
    pooled = rng.random((3, 32))[labels] + 0.1 * rng.random((60, 32))
    pooled[34] = pooled[31]

    def find_mislabeled_indices(labels):
        captions = [[(*range(10 * label + 4, 10 * label + 9), EOS)] for label in labels]
        return find_mislabeled_images(pooled, captions, CiderD(captions), min_agreement=0.02)

    assert find_mislabeled_indices(labels) == []
    labels[[5, 31, 34]] = 0
    assert find_mislabeled_indices(labels) == [5, 31, 34]


def test_excluded_images_are_logged_and_have_zero_gradient(rsic, tmp_path, monkeypatch):
    monkeypatch.setattr(
        setup, "find_mislabeled_images", lambda pooled, *_: list(range(len(pooled)))
    )
    flags = "--config.data.min_agreement=0.02", "--config.train.pause_at_step=2"
    _, _, errors = rsic("train", TINY_CONFIG_FLAG, f"--workdir={tmp_path / 'run'}", *flags)
    assert "0001.png" in errors
    assert [record["gradient_norm"] for record in read_log_records(tmp_path / "run")] == [0, 0]

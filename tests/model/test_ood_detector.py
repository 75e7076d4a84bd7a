import numpy as np

from rsic_jax.model.ood_detector import OodDetector


def test_features_outside_the_training_subspace_are_out_of_distribution():
    rng = np.random.default_rng(0)
    features = (rng.random((400, 5)) @ rng.random((5, 64)) + 0.05 * rng.random((400, 64))) ** 2
    detector = OodDetector.fit(features[:200], features[200:300])
    assert detector.is_out_of_distribution(features[300:]).mean() < 0.06
    assert detector.is_out_of_distribution(rng.random((50, 64))).all()

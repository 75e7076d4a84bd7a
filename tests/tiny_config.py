"""A minimal config that enables every training feature: 4 epochs of 5 steps."""

from rsic_jax.config import base_config


def get_config():
    config = base_config()
    config.data.update(generated=70, image_size=32, views=2, resolution=0.5)
    config.model.update(backbone="resnet18", weights="random", backbone_width=2, frozen_stages=5)
    config.model.update(width=4, hidden=8, stages=2, gist=True, feature_dropout=0.1)
    config.train.update(epochs=4, batch_size=12, images_per_device=12, decay_patience=1)
    config.train.update(encoder_rate=0.02, decoder_rate=0.05, weight_decay=0.01, clip_norm=5.0)
    config.train.update(label_smoothing=0.1, scheduled_sampling=0.2, average=0.2)
    config.train.update(self_critical=0.25, self_critical_samples=3)
    config.decode.update(beam=4, consensus=True, temperature=1.5, views=2, all_stages=True)
    return config

"""Captioning with a trained model."""

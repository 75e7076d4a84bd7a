"""Pretrained backbones: downloading, conversion from PyTorch, and caching."""

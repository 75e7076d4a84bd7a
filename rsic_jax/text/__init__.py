"""Tokenization and vocabularies."""

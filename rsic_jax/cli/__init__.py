"""Parses flags and calls the library. Slow imports are inside functions, so `--help` is fast."""

"""Run directories, checkpoints and model files. None of them contains executable code."""

"""Loads config files by path or name, and applies ml_collections overrides."""

import runpy
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from absl import flags
from ml_collections import ConfigDict, config_flags

from rsic_jax.config.base import flatten_config
from rsic_jax.utils.errors import UserError

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# The configs are inside the package in a wheel, and beside it in a checkout.
_CONFIG_DIRECTORIES = _PACKAGE_DIRECTORY / "configs", _PACKAGE_DIRECTORY.parent / "configs"


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> ConfigDict:
    """Executes a config file, which may also register backbones and decoders.

    Args:
        source: Path of a file that defines `get_config()`, or a built-in name such as "ucm_cpu".
        overrides: Command-line arguments such as "--config.seed=1".

    Raises:
        UserError: If the file is missing or fails, or an override is invalid.
    """
    path = _find_config_file(str(source))
    try:
        config = runpy.run_path(str(path))["get_config"]()
        if not isinstance(config, ConfigDict):
            raise TypeError(f"get_config() returned {config!r}")
    except Exception as error:  # the user's code can raise anything
        raise UserError(
            f"Cannot load the config {path}: {error}\n"
            "It must define get_config(), which sets only keys that base_config() has."
        ) from error
    _apply_overrides(config, overrides)
    return config


def _find_config_file(source: str) -> Path:
    if (path := Path(source).expanduser()).is_file():
        return path
    paths = (path for directory in _CONFIG_DIRECTORIES for path in directory.glob("*.py"))
    paths_by_name = {path.stem: path for path in paths}
    if source not in paths_by_name:
        names = ", ".join(sorted(paths_by_name))
        raise UserError(f"{source} is neither a config file nor one of {names}.")
    return paths_by_name[source]


def _apply_overrides(config: ConfigDict, overrides: Sequence[str]) -> None:
    valid_flags = [f"--config.{key}" for key in flatten_config(config)]
    for flag in (argument.partition("=")[0] for argument in overrides):
        if flag.startswith("--") and flag not in valid_flags:
            suggestions = get_close_matches(flag, valid_flags, n=1)
            hint = f"Did you mean {suggestions[0]}?" if suggestions else "See docs/settings.md."
            raise UserError(f"There is no setting {flag}. {hint}")
    argv, flag_values = ["rsic", *overrides], flags.FlagValues()
    config_flags.DEFINE_config_dict("config", config, flag_values=flag_values, sys_argv=argv)
    try:
        _, *positional_arguments = flag_values(argv)
    except flags.Error as error:
        raise UserError(f"Invalid {error}") from error
    if positional_arguments:
        raise UserError(
            f"Unexpected argument {positional_arguments[0]}. Write --config.NAME=VALUE."
        )

"""The data sets of a run: `config.data.path` alone, or the mixture in `config.data.datasets`."""

from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from rsic_jax.imagery.read_options import ReadOptions
from rsic_jax.utils.errors import UserError

_INHERITED_KEYS = ("bands", "range", "nodata", "resolution", "max_resolution")
DATASET_DEFAULTS = {
    "path": "",  # relative to `config.data.path`; empty means the data set's name
    "weight": 1.0,  # how many times an epoch samples each image, on average
    **{"bands": "", "range": "", "nodata": "", "resolution": 0.0, "max_resolution": 0.0},
}


class DatasetSpec(NamedTuple):
    """One data set's settings, with those that it inherits from `config.data`.

    Attributes:
        name: Its key in `config.data.datasets`, or "" if that is empty.
        path: None for synthetic data.
        gsd_range: The finest and the coarsest resolution in meters per pixel, or None if unknown.
    """

    name: str
    path: Path | None
    weight: float
    bands: str
    value_range: str
    nodata: str
    gsd_range: tuple[float, float] | None

    def get_read_options(
        self, bands: str = "", value_range: str = "", nodata: str = ""
    ) -> ReadOptions:
        """Returns the data set's options, with those that are given here in their place."""
        return ReadOptions.parse(
            bands or self.bands, value_range or self.value_range, nodata or self.nodata
        )


def add_dataset(config: ConfigDict, name: str, **settings: Any) -> None:
    """Adds a data set to the run's mixture. `settings` are keys of `DATASET_DEFAULTS`."""
    dataset_config = ConfigDict(DATASET_DEFAULTS).lock()
    dataset_config.update(settings)
    with config.data.datasets.unlocked():
        config.data.datasets[name] = dataset_config


def list_datasets(data_config: ConfigDict) -> list[DatasetSpec]:
    """Returns the data sets in the order of their names."""
    specs = []
    for name, settings in data_config.datasets.items() or [("", DATASET_DEFAULTS)]:
        values = {key: settings[key] or data_config[key] for key in _INHERITED_KEYS}
        path = Path(data_config.path) / Path(settings["path"] or name).expanduser()
        finest_gsd = values["resolution"]
        gsd_range = finest_gsd, max(finest_gsd, values["max_resolution"])
        spec = DatasetSpec(
            name=name,
            path=path if name or data_config.path else None,
            weight=settings["weight"],
            bands=values["bands"],
            value_range=values["range"],
            nodata=values["nodata"],
            gsd_range=gsd_range if finest_gsd else None,
        )
        specs.append(spec)
    return specs


def find_dataset(data_config: ConfigDict, name: str) -> DatasetSpec:
    """Returns the data set called `name`, which is "" unless the config has a mixture.

    Raises:
        UserError: If there is none.
    """
    spec_by_name = {spec.name: spec for spec in list_datasets(data_config)}
    if name in spec_by_name:
        return spec_by_name[name]
    if not data_config.datasets:
        raise UserError(f"`dataset={name}` is invalid: the model has one data set. Omit it.")
    raise UserError(
        f"The model has the data sets {', '.join(spec_by_name)}. Select one with `dataset=NAME`."
    )

import pytest

from rsic_jax.config import base_config, load_config
from rsic_jax.config.base import flatten_config
from rsic_jax.config.validation import validate_config
from tests.support import ROOT, TINY_CONFIG_FLAG


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").glob("*.py")), ids=lambda path: path.stem
)
def test_every_config_is_valid_and_found_by_name(path):
    config = load_config(path.stem, ["--config.data.path=somewhere"])
    validate_config(config)
    assert config == load_config(path, ["--config.data.path", "somewhere"])


def test_defaults_match_paper():
    model, train = base_config().model, base_config().train
    assert (model.backbone, model.hidden, model.stages) == ("resnet101", 512, 3)
    assert (train.encoder_rate, train.decoder_rate, train.batch_size) == (1e-4, 3e-4, 32)
    assert (train.decay_patience, train.stop_patience) == (6, 15)


def test_overrides_are_parsed_as_setting_type():
    flags = [
        "--config.data.bands=3,2,1",
        "--config.model.offsets=False",
        "--config.data.cache_gb=1",
    ]
    keys = "data.bands", "model.offsets", "data.cache_gb"
    settings = flatten_config(load_config("ucm", flags))
    assert [settings[key] for key in keys] == ["3,2,1", False, 1.0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.train.epoch=3", "Did you mean --config.train.epochs?"),
        ("--config.train.epochs=many", "config.train.epochs"),
        ("--config.train.epochs=0", "config.train.epochs=0 is invalid: expected a value above 0"),
        ("--config.train.epochs=1", "makes all 1 epochs self-critical"),
        ("--config.train.decoder_rate=nan", "config.train.decoder_rate=nan is invalid"),
        (
            "--config.model.stages=4",
            "config.model.stages=4 is invalid: expected a value from 1 to 3",
        ),
        ("--config.model.backbone=vit", "among resnet18"),
        ("--config.data.bands=1,2", "--config.data.bands=1,2 is invalid"),
        ("--config.data.generated=0", "config.data.path is empty"),
        ("--config=nothing", "ucm_cpu"),
        ("positional", "Unexpected argument positional"),
    ],
)
def test_invalid_value_is_rejected_before_workdir_is_created(rsic, tmp_path, flag, message):
    status, _, errors = rsic("train", TINY_CONFIG_FLAG, f"--workdir={tmp_path / 'run'}", flag)
    assert status == 1
    assert message in errors
    assert not (tmp_path / "run").exists()


def test_misspelled_key_in_file_is_rejected(rsic, tmp_path):
    text = (ROOT / "configs/ucm.py").read_text().replace("data.resolution", "data.resolutoin")
    (tmp_path / "custom.py").write_text(text)
    status, _, errors = rsic("train", f"--config={tmp_path / 'custom.py'}")
    assert status == 1
    assert "resolutoin" in errors


@pytest.mark.parametrize("source", ["def get_config(): pass", "import no_such_module"])
def test_invalid_config_file_is_named_in_error(rsic, tmp_path, source):
    (tmp_path / "custom.py").write_text(source)
    status, _, errors = rsic("train", f"--config={tmp_path / 'custom.py'}")
    assert status == 1
    assert f"Cannot load the config {tmp_path / 'custom.py'}" in errors

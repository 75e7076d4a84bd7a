"""The corpus and initial weights of a new run, and the logs of a completed one."""

from dataclasses import replace

import numpy as np
import pytest

from rsic_jax.storage.run import Run
from rsic_jax.text.vocabulary import Vocabulary
from rsic_jax.training.corpus import read_corpus
from rsic_jax.training.initial_weights import create_initial_variables
from rsic_jax.utils.errors import UserError
from tests.support import TINY_CONFIG_FLAG, read_log_records


def test_run_reduces_loss_and_logs_both_phases(tiny_run):
    records = read_log_records(tiny_run, "train")
    assert records[14]["loss"] < records[0]["loss"] - 0.5
    assert ["reward" in record for record in records] == [False] * 15 + [True] * 5
    best = max(read_log_records(tiny_run, "validation"), key=lambda record: record["CIDEr-D"])
    assert Run(tiny_run).best.list_steps() == [best["step"]]
    [events_path] = (tiny_run / "tensorboard").iterdir()
    assert events_path.read_bytes().count(b"train/loss") == 20


def test_validation_score_matches_evaluate_command(tiny_run, rsic):
    flags = "--split=val", "--beam=3", "--format=csv", "--no-meteor"
    _, table, _ = rsic("evaluate", f"--workdir={tiny_run}", *flags)
    best_score = max(record["CIDEr-D"] for record in read_log_records(tiny_run, "validation"))
    assert f",{best_score:.2f}," in table.splitlines()[1]


def test_vocabulary_uses_only_training_split(run_copy):
    path, run = run_copy / "scenes/dataset.json", Run(run_copy)
    prefix, separator, suffix = path.read_text().rpartition('"raw": "')
    path.write_text(f"{prefix}{separator}zebra {suffix}")
    corpus = read_corpus(run.read_metadata().config, run)
    assert "zebra" in corpus.sources[0].annotations.get_split("test")[-1].captions[-1]
    assert "zebra" not in corpus.vocabulary.words


def test_init_from_copies_shared_words_and_unfrozen_stages(tiny_run):
    model, vocabulary = Run(tiny_run).read_model(), Vocabulary(["new", "two", "a"])
    model_config = model.metadata.model_config
    backbone_config = replace(model_config.backbone, frozen_stages=4)
    model_config = replace(model_config, vocab_size=len(vocabulary), backbone=backbone_config)
    frozen, trainable = create_initial_variables(model, model_config, vocabulary, seed=0)

    target, source = (x["params"]["decoder"] for x in (trainable, model.variables.trainable))
    target_id, source_id = (x.token_to_id["two"] for x in (vocabulary, model.metadata.vocabulary))
    np.testing.assert_array_equal(
        target["embed"]["embedding"][target_id], source["embed"]["embedding"][source_id]
    )
    np.testing.assert_array_equal(
        target["words_1"]["kernel"][:, target_id], source["words_1"]["kernel"][:, source_id]
    )
    np.testing.assert_array_equal(target["lstm_1"], source["lstm_1"])
    backbones = trainable["params"]["encoder"]["backbone"], model.variables.frozen["params"]
    np.testing.assert_array_equal(*(x["conv5"]["block0"]["conv1"]["kernel"] for x in backbones))
    assert "conv5" not in frozen["params"]


def test_init_from_rejects_mismatched_shapes(tiny_run):
    model = Run(tiny_run).read_model()
    model_config = model.metadata.model_config
    model_config = replace(model_config, encoder=replace(model_config.encoder, width=5))
    with pytest.raises(UserError, match="encoder/deformable"):
        create_initial_variables(model, model_config, model.metadata.vocabulary, seed=0)


def test_init_from_rejects_different_backbone(tiny_run, rsic, tmp_path):
    flags = f"--config.train.init_from={tiny_run}", "--config.model.backbone=resnet34"
    status, _, errors = rsic("train", TINY_CONFIG_FLAG, f"--workdir={tmp_path / 'run'}", *flags)
    assert status == 1
    assert "Set config.model.backbone=resnet18" in errors


def test_init_from_training_images_are_never_held_out(run_copy, tmp_path):
    source_run, run = Run(run_copy), Run(tmp_path / "next")
    config, source_manifest = source_run.read_metadata().config, source_run.read_manifest()
    table_path = source_run.synthetic_data_directory / "captions.csv"
    config.train.init_from, config.data.path = str(run_copy), str(table_path)

    rows = [f"{name},a field" for name in source_manifest]
    table_path.write_text("\n".join(["file,caption", *rows]))
    manifest = read_corpus(config, run).manifest
    assert all(manifest[name]["split"] == entry["split"] for name, entry in source_manifest.items())

    table_path.write_text("\n".join(["file,caption,split", *(f"{row},test" for row in rows)]))
    with pytest.raises(UserError, match="trained on images that are now for validation or test"):
        read_corpus(config, run)

"""Reads the annotations that a config names and builds the vocabulary, without decoding images."""

import logging
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from rsic_jax.config.datasets import DatasetSpec, list_datasets
from rsic_jax.data.annotations import Annotations, read_annotations
from rsic_jax.data.check import MAX_CAPTION_CHARACTERS, check_splits
from rsic_jax.data.exclusions import exclude_defects
from rsic_jax.data.manifest import (
    DatasetManifest,
    apply_saved_splits,
    build_manifest,
    find_leaked_images,
    merge_manifests,
    restore_recorded_examples,
    select_dataset_entries,
)
from rsic_jax.data.pipeline import EncodedCaptions
from rsic_jax.data.synthetic import write_synthetic_dataset
from rsic_jax.storage.run import Run
from rsic_jax.text.tokenizer import tokenize
from rsic_jax.text.vocabulary import Vocabulary
from rsic_jax.training.hosts import is_primary_host, synchronize_hosts
from rsic_jax.utils.errors import UserError, format_list

log = logging.getLogger(__name__)


class DataSource(NamedTuple):
    """One data set of a run."""

    spec: DatasetSpec
    annotations: Annotations
    manifest: DatasetManifest


class Corpus(NamedTuple):
    """A run's data without its pixels.

    Attributes:
        sources: Its data sets.
        manifest: Theirs together. In a mixture, each filename starts with "NAME/".
        vocabulary: That of the training splits.
        training_captions: Token ids of the training splits, in the order of `sources`.
    """

    sources: list[DataSource]
    manifest: DatasetManifest
    vocabulary: Vocabulary
    training_captions: EncodedCaptions


def read_corpus(config: ConfigDict, run: Run) -> Corpus:
    """Reads the config's data sets, or generates synthetic data in the run if it has none.

    Raises:
        UserError: If the annotations are unreadable, or a new run's splits would leak.
    """
    saved_manifest = _read_saved_manifest(run, config.train.init_from)
    sources = [
        _read_source(spec, config, run, saved_manifest) for spec in list_datasets(config.data)
    ]
    manifest = merge_manifests({source.spec.name: source.manifest for source in sources})
    if not run.has_checkpoints:
        _check_held_out_images(config.train.init_from, saved_manifest, manifest)
    tokenized_captions = [
        # `check_dataset`, which runs next, rejects longer captions.
        [tokenize(text) for text in example.captions if len(text) <= MAX_CAPTION_CHARACTERS]
        for source in sources
        for example in source.annotations.get_split("train")
    ]
    vocabulary = Vocabulary.from_captions(
        chain.from_iterable(tokenized_captions), config.data.min_word_count
    )
    encoded_captions = [
        list(map(vocabulary.encode_tokens, image_captions)) for image_captions in tokenized_captions
    ]
    return Corpus(sources, manifest, vocabulary, encoded_captions)


def check_trainable(corpus: Corpus, min_word_count: int) -> None:
    """Raises `UserError` if the splits are too small or the vocabulary is empty."""
    for _, annotations, _ in corpus.sources:
        train_count, val_count = (len(annotations.get_split(x)) for x in ("train", "val"))
        if train_count < 2 or val_count < 2:
            raise UserError(
                f"{annotations.source} has {train_count} training and {val_count} validation "
                "images. Training needs at least 2 of each, since CIDEr-D of a single image is "
                "always 0. Add images; data without splits needs 15 in total, and images of a run "
                "in config.train.init_from keep their splits."
            )
    if not corpus.vocabulary.words:
        raise UserError(
            f"No word in the training captions is as frequent as config.data.min_word_count="
            f"{min_word_count}. Lower it."
        )


def check_shared_images(corpus: Corpus, names: list[str], init_from: str) -> None:
    """Raises `UserError` if `init_from` is a run of one data set that was trained on `names`.

    They are training images that another data set holds out. A mixture excludes such images itself.
    """
    initial_run = Run(Path(init_from))
    if init_from and initial_run.exists and not initial_run.read_metadata().config.data.datasets:
        shared_entries = {name: corpus.manifest[name] for name in names}
        _raise_on_leak(init_from, find_leaked_images(initial_run.read_manifest(), shared_entries))


def _read_source(
    spec: DatasetSpec, config: ConfigDict, run: Run, saved_manifest: DatasetManifest
) -> DataSource:
    path = spec.path or _generate_data(config.data, run)
    annotations = read_annotations(path, config.data.split_seed, strict=False)
    if is_resuming := run.has_checkpoints:
        recorded_entries = select_dataset_entries(saved_manifest, spec.name)
        annotations = restore_recorded_examples(exclude_defects(annotations), recorded_entries)
    else:
        annotations = exclude_defects(apply_saved_splits(annotations, saved_manifest))
    _report_splits(annotations, is_resuming=is_resuming)
    return DataSource(spec, annotations, build_manifest(annotations))


def _generate_data(data_config: ConfigDict, run: Run) -> Path:
    directory = run.synthetic_data_directory
    with synchronize_hosts():
        is_generated = run.has_checkpoints and (directory / "dataset.json").exists()
        if is_primary_host() and not is_generated:
            write_synthetic_dataset(
                directory, data_config.generated, data_config.image_size, data_config.split_seed
            )
    return directory


def _read_saved_manifest(run: Run, init_from: str) -> DatasetManifest:
    """Returns the manifest of `run` if it has started, or else that of the run `init_from`."""
    if run.has_checkpoints:
        return run.read_manifest()
    initial_run = Run(Path(init_from))
    return initial_run.read_manifest() if init_from and initial_run.exists else {}


def _report_splits(annotations: Annotations, *, is_resuming: bool) -> None:
    """Logs the data set's notes. Overlap across splits is an error only for a new run."""
    report = check_splits(annotations)
    if not is_resuming:
        report.raise_on_problems(annotations.source)
    elif report.problems:
        log.warning("The run keeps its splits, though their images overlap, which inflates scores.")
    if notes := [*annotations.notes, *report.notes]:
        log.info("Notes on the data:%s", format_list(notes))


def _check_held_out_images(
    init_from: str, saved_manifest: DatasetManifest, manifest: DatasetManifest
) -> None:
    held_out = {
        name: entry for name, entry in manifest.items() if entry["split"] in ("val", "test")
    }
    _raise_on_leak(init_from, find_leaked_images(saved_manifest, held_out))


def _raise_on_leak(init_from: str, leaked_names: list[str]) -> None:
    if leaked_names:
        raise UserError(
            f"{init_from} was trained on images that are now for validation or test:"
            f"{format_list(leaked_names, 5)}\n"
            "Move them to the training split, or start from another run."
        )

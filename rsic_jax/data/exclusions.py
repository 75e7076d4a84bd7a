"""Excludes the defects of a published data set from training, since users cannot edit it."""

import os
from dataclasses import replace

from rsic_jax.data.annotations import Annotations, Example
from rsic_jax.text.tokenizer import tokenize

# More missing images than both of these limits mean an incomplete download, which is an error.
MAX_MISSING_COUNT = 3
MAX_MISSING_FRACTION = 0.01


def is_empty_caption(caption: str) -> bool:
    return not any(map(str.isalnum, caption)) and not tokenize(caption)


def find_missing_images(annotations: Annotations) -> set[Example]:
    """Returns the examples of a published data set that lack their image, if they are few."""
    if not annotations.name:
        return set()
    examples = annotations.examples
    missing = {example for example in examples if not os.path.lexists(example.path)}
    limit = max(MAX_MISSING_COUNT, MAX_MISSING_FRACTION * len(examples))
    return missing if len(missing) <= limit and len(missing) < len(examples) / 2 else set()


def exclude_defects(annotations: Annotations) -> Annotations:
    """Returns a published data set without missing images and empty training captions.

    Val and test references keep their empty captions, which published scores include. Each
    exclusion is added to `notes`. Other data sets are returned unchanged.
    """
    if not annotations.name:
        return annotations
    missing = find_missing_images(annotations)
    examples, notes = [], list(annotations.notes)
    for example in annotations.examples:
        label = f"{example.filename} ({example.split})"
        captions = tuple(text for text in example.captions if not is_empty_caption(text))
        if example in missing or not captions:
            defect = "is missing" if example in missing else "has no caption"
            notes.append(f"{label} {defect}, and is excluded from training and validation.")
            continue
        is_training = example.split == "train"
        if empty_count := len(example.captions) - len(captions):
            outcome = "excluded from training" if is_training else "kept as published for scoring"
            notes.append(f"{label}: {empty_count} of its captions is empty, and is {outcome}.")
        examples.append(replace(example, captions=captions) if is_training else example)
    return replace(annotations, examples=tuple(examples), notes=tuple(notes))

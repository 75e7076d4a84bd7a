"""The names of the three splits, and their seeded assignment for data that has none."""

import hashlib
from collections.abc import Iterable

from rsic_jax.utils.errors import UserError

SPLITS = ("train", "val", "test")
UNUSED = "unused"  # assigned to an image that overlaps another split, to keep the splits disjoint

_SPLIT_BY_ALIAS = {
    **dict.fromkeys(["train", "training", "restval"], "train"),  # restval: Karpathy's extra COCO
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def find_split(text: str) -> str | None:
    """Maps an alias such as "Validation" or "restval" to one of `SPLITS`, or else to None."""
    return _SPLIT_BY_ALIAS.get(text.strip().lower())


def parse_split(text: str) -> str:
    """Like `find_split`, but raises `UserError` for unknown text."""
    split = find_split(text)
    if split is None:
        raise UserError(f"{text!r} is not a split. Use train, val or test.")
    return split


def assign_splits(filenames: Iterable[str], seed: int) -> dict[str, str]:
    """Assigns 80% of the images to train and 10% each to val and test."""
    shuffled_names = shuffle_names(filenames, seed)
    held_out_count = count_held_out(len(shuffled_names))
    train_count = len(shuffled_names) - 2 * held_out_count
    splits = ["test"] * held_out_count + ["val"] * held_out_count + ["train"] * train_count
    return dict(zip(shuffled_names, splits, strict=True))


def shuffle_names(filenames: Iterable[str], seed: int) -> list[str]:
    """Sorts by a hash, which is independent of the input order and of any library's generator."""
    return sorted(filenames, key=lambda name: hashlib.sha256(f"{seed}:{name}".encode()).digest())


def count_held_out(image_count: int) -> int:
    """Returns the target size of the val split, which is also that of the test split."""
    return max(1, round(image_count / 10)) if image_count >= len(SPLITS) else 0

import numpy as np
from scipy import ndimage

from rsic_jax.data.annotations import read_annotations
from rsic_jax.data.images import read_image
from rsic_jax.data.synthetic import COLORS, COUNT_WORDS, write_synthetic_dataset


def test_captions_match_object_count_and_color(tmp_path):
    write_synthetic_dataset(tmp_path, count=60, size=64)
    annotations = read_annotations(tmp_path)
    split_sizes = [len(annotations.get_split(name)) for name in ("train", "val", "test")]
    assert split_sizes == [48, 6, 6]
    for example in annotations.examples:
        count_word, color = example.captions[2].lower().split()[:2]
        assert len(example.captions) == 5
        assert all(f"{count_word} {color}" in caption.lower() for caption in example.captions)

        pixels = read_image(example.path, 64).pixels.astype(float)
        shades = np.multiply.outer([0.8, 0.9, 1], COLORS[color])
        object_mask = (np.linalg.norm(pixels[:, :, None] - shades, axis=-1) < 30).any(axis=-1)
        component_labels, _ = ndimage.label(ndimage.binary_closing(object_mask))
        component_areas = np.bincount(component_labels.ravel())[1:]
        assert (component_areas > 40).sum() == COUNT_WORDS.index(count_word) + 1


def test_seed_determines_the_dataset(tmp_path):
    def generate_files(name, seed):
        write_synthetic_dataset(tmp_path / name, count=5, size=32, seed=seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.*"))]

    assert generate_files("a", 0) == generate_files("b", 0) != generate_files("c", 1)

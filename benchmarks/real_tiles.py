"""Scores a model on the 150 real tiles of real_tiles.jsonl, which no training set contains.

Each line has a source file, a square window, and model-labelled concepts. A caption is correct if
it names one of the `required` concepts, and hallucinates if it names one that is not `allowed`.
"""

import argparse
import json
import re
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rasterio.merge import merge

from rsic_jax.imagery.raster import Window
from rsic_jax.imagery.read_options import ReadOptions
from rsic_jax.imagery.reader import RasterReader
from rsic_jax.imagery.sources import open_raster
from rsic_jax.runtime import prepare_process
from rsic_jax.text.concepts import is_concept

if TYPE_CHECKING:
    from rsic_jax import Captioner

TILE_SIZE = 256
REPLACEMENT_WORD_COUNT = 100  # the most frequent concepts, which are the hardest to reject
# Patterns apply in order and consume their match, so "baseball field" is not also farmland.
CONCEPT_PATTERNS = {
    "pool": r"swimming pools?",
    "baseball": r"baseball( (field|diamond))?s?",
    "tennis": r"tennis( court)?s?",
    "golf": r"golf( course)?s?",
    "sports": r"(football|soccer|basketball|sports?|track)( (field|court))?s?"
    r"|stadiums?|playgrounds?",
    "airport": r"airports?|(air)?planes?|aircrafts?|runways?",
    "harbor": r"harbou?rs?|ports?|boats?|ships?|docks?|wharf",
    "tank": r"tanks?",
    "bridge": r"bridges?|overpass(es)?|viaducts?",
    "railway": r"railways?|trains?",
    "beach": r"beach(es)?",
    "mountain": r"mountains?|hills?",
    "island": r"islands?",
    "industrial": r"industrial|factor(y|ies)",
    "landmark": r"church(es)?|schools?|palaces?|resorts?|commercial|mobile homes?",
    "parking": r"parking( lots?)?",
    "car": r"cars?|vehicles?",
    "building": r"buildings?|houses?|villas?|residential|roofs?|towns?|villages?",
    "road": r"roads?|streets?|freeways?|highways?|intersections?|crossroads?|paths?",
    "water": r"waters?|lakes?|ponds?|pools?|rivers?|seas?|oceans?|waves?|wetlands?|canals?",
    "farmland": r"farm(land)?s?|crop(land)?s?|fields?|agricultural|terraces?",
    "trees": r"trees?|forests?|woods|jungles?",
    "grass": r"grass(es|lands?)?|meadows?|lawns?",
    "bare": r"bare ?(land)?|deserts?|chaparral|shrubs?|bush(es)?|sands?|wastelands?",
}


def extract_concepts(caption: str) -> set[str]:
    concepts, text = set(), caption.lower()
    for concept, pattern in CONCEPT_PATTERNS.items():
        text, match_count = re.subn(rf"\b({pattern})\b", " ", text)
        if match_count:
            concepts.add(concept)
    return concepts


def read_tile(directory: Path, tile: dict) -> np.ndarray:
    paths = sorted(directory.glob(tile["source"]))
    source = paths[0] if len(paths) == 1 else np.moveaxis(merge(paths)[0], 0, -1)
    options, (column, row, size) = ReadOptions.parse(tile.get("bands", "")), tile["window"]
    with open_raster(source, options) as raster:
        reader = RasterReader(raster, options)
        return reader.read_window(Window(column, row, size, size), output_size=TILE_SIZE).pixels


def is_hallucinated(text: str, tile: dict) -> bool:
    return bool(extract_concepts(text) - {*tile["required"], *tile["allowed"]})


def compute_auc(positives: np.ndarray, negatives: np.ndarray) -> float:
    return float(np.sign(np.subtract.outer(positives, negatives)).mean() + 1) / 2


def score_corrupted_captions(captioner: "Captioner", examples: list[tuple]) -> np.ndarray:
    """Returns each caption's confidence after one of its concepts is replaced with an absent one.

    Args:
        captioner: A model with a concept head.
        examples: For each tile, its pixels, its `Caption` and its labels.
    """
    head, vocabulary = captioner._first_model.concept_head, captioner.metadata.vocabulary
    rng, confidences = np.random.default_rng(0), []
    frequent_words = vocabulary.decode_tokens(head.predicted_ids[:REPLACEMENT_WORD_COUNT])
    items = ((example, captioner.read_image(example[0])) for example in examples)
    for batch, output in captioner._dispatch_batches(items):
        for ((_, caption, tile), _), probabilities in zip(
            batch, np.asarray(output.token_probabilities), strict=False
        ):
            words = list(caption.words)
            index = rng.choice([i for i, word in enumerate(words) if is_concept(word)])
            words[index] = rng.choice([x for x in frequent_words if is_hallucinated(x, tile)])
            confidences.append(
                head.compute_confidence(probabilities, vocabulary.encode_tokens(words))
            )
    return np.array(confidences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains scenes/ and rsicap/")
    parser.add_argument("--model", action="append", default=[], help="(default: the bundled model)")
    args = parser.parse_args()
    prepare_process()
    from rsic_jax import Captioner

    tiles = list(map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()))
    captioner = Captioner.load(*args.model)
    images = [read_tile(args.data, tile) for tile in tiles]
    captions = list(captioner.stream(images))
    pairs = list(zip(captions, tiles, strict=True))
    is_false = np.array([is_hallucinated(caption.text, tile) for caption, tile in pairs])
    is_relevant = [bool(extract_concepts(x.text) & {*tile["required"]}) for x, tile in pairs]
    is_correct = ~is_false & is_relevant
    confidences = np.array([caption.confidence for caption in captions])
    is_unfamiliar = np.array([caption.unfamiliar for caption in captions])
    print(f"Correct: {is_correct.mean():.1%}; hallucinated: {is_false.mean():.1%}")
    print(f"Confidence AUC: {compute_auc(confidences[is_correct], confidences[~is_correct]):.2f}")
    print(f"Mean confidence: {confidences.mean():.2f}")
    print(f"Unfamiliar among the correct: {is_unfamiliar[is_correct].mean():.1%}")
    print(f"Mean length: {np.mean([len(caption.words) for caption in captions]):.1f} words")
    print(f"Distinct captions: {len({caption.text for caption in captions})}")
    if any(caption.concepts for caption in captions):
        examples = list(compress(zip(images, captions, tiles, strict=True), is_correct))
        auc = compute_auc(confidences[is_correct], score_corrupted_captions(captioner, examples))
        print(f"Confidence AUC against corrupted captions: {auc:.2f}")


if __name__ == "__main__":
    main()

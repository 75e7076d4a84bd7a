"""Times scoring against pycocoevalcap, on generated captions of NWPU-Captions' size. Needs Java.

python benchmarks/scoring.py
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from rsic_jax.metrics.scores import corpus_scores

TEST_IMAGE_COUNT, TRAINING_IMAGE_COUNT, CAPTIONS_PER_IMAGE = 3150, 25_200, 5

QUANTIFIERS = ["two", "three", "4", "some", "many", "a few", "several"]
ADJECTIVES = [
    "green",
    "white",
    "small",
    "large",
    "L-shaped",
    "dense",
    "old",
    "narrow",
    "red-roofed",
]
NOUNS = ["roads", "trees", "boats", "planes", "houses", "fields", "tanks", "cars", "courts"]
PREDICATES = ["are next to", "stand beside", "surround", "lie between", "aren't far from"]
ENDINGS = [" .", ".", ", in rows.", " at the river's edge.", " (on the left)."]


def generate_caption(rng: random.Random, nouns: list[str]) -> str:
    first, second = (f"{rng.choice(QUANTIFIERS)} {rng.choice(ADJECTIVES)} {noun}" for noun in nouns)
    return f"{first.capitalize()} {rng.choice(PREDICATES)} {second}{rng.choice(ENDINGS)}"


def compute_pycocoevalcap_scores(captions: list[str], references: list[list[str]]) -> list[float]:
    def tokenize(images: list[list[str]]) -> dict[int, list[str]]:
        wrapped = {i: [{"caption": text} for text in image] for i, image in enumerate(images)}
        return PTBTokenizer().tokenize(wrapped)

    pair = tokenize(references), tokenize([[caption] for caption in captions])
    bleu = Bleu(4).compute_score(*pair, verbose=0)[0]
    other_scores = [metric.compute_score(*pair)[0] for metric in (Rouge(), Cider())]
    return [100 * score for score in (*bleu, *other_scores)]


def time_command(captions: list[str], references: list[list[str]]) -> float:
    """Seconds for `rsic evaluate`, with a training split to search for copied captions."""
    splits = ["test"] * TEST_IMAGE_COUNT + ["train"] * TRAINING_IMAGE_COUNT
    images = [
        {"imgid": i, "filename": f"{i}.jpg", "split": splits[i], "sentences": image}
        for i, image in enumerate(references)
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "dataset.json").write_text(json.dumps({"images": images}))
        Path(directory, "results.json").write_text(json.dumps(dict(enumerate(captions))))
        rsic = Path(sys.executable).with_name("rsic")
        flags = ["--predictions=results.json", "--references=dataset.json", "--no-meteor"]
        start_time = time.perf_counter()
        subprocess.run([rsic, "evaluate", *flags], cwd=directory, check=True, capture_output=True)
        return time.perf_counter() - start_time


def main() -> None:
    rng = random.Random(0)
    scenes = [rng.sample(NOUNS, 2) for _ in range(TEST_IMAGE_COUNT + TRAINING_IMAGE_COUNT)]
    references = [[generate_caption(rng, s) for _ in range(CAPTIONS_PER_IMAGE)] for s in scenes]
    captions = [generate_caption(rng, scene) for scene in scenes[:TEST_IMAGE_COUNT]]

    start_time = time.perf_counter()
    expected_scores = compute_pycocoevalcap_scores(captions, references[:TEST_IMAGE_COUNT])
    middle_time = time.perf_counter()
    scores = corpus_scores(captions, references[:TEST_IMAGE_COUNT]).values()
    end_time = time.perf_counter()
    max_difference = max(abs(a - b) for a, b in zip(scores, expected_scores, strict=True))

    print(f"BLEU, ROUGE-L and CIDEr-D of {TEST_IMAGE_COUNT:,} images")
    print(f"pycocoevalcap                  {middle_time - start_time:5.1f} s")
    print(
        f"corpus_scores                  {end_time - middle_time:5.1f} s, "
        f"largest difference {max_difference:.0e}"
    )
    print(f"rsic evaluate, with intervals  {time_command(captions, references):5.1f} s")


if __name__ == "__main__":
    main()

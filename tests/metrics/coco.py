"""pycocoevalcap as the reference implementation, and seeded random captions as its input."""

import random
import shutil

import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

needs_java = pytest.mark.skipif(not shutil.which("java"), reason="needs Java")

WORDS = """
    a A an The There Many It Some Two the road roads green north empty tilled dark in is can not
    L T S x y no No. art cannot don't isn't it's It's they're cars' road's it\u2019s don\u2019t
    o'clock L-shaped T-junction well-kept 4-lane I-95 A1 U.S. e.g. i.e. etc. St. Mt. approx. sq.
    ft. km m 2 3 10 25 100 2020 3.5 0.5 1,000 1/2 1st 90s '90s 10x10 5m 2.5km 10-20 1:500 and/or
    km/h café m² R&D 45° 50% $5 #3 |||
"""
DELIMITER_PAIRS = ["()", "[]", "{}", '""', "''", "“”", "\u2018\u2019"]
SEPARATORS = ["-", "/", ",", "—", "--", "."]
SUFFIXES = [",", ".", ";", ":", "!", "?", "...", " .", " ,", " -", " &"]


def random_captions(seed, count, max_phrase_count=6):
    rng, words = random.Random(seed), WORDS.split()

    def generate_phrase():
        text, variant = rng.choice(words), rng.random()
        if variant < 0.1:
            text = text.join(rng.choice(DELIMITER_PAIRS))
        elif variant < 0.2:
            text += rng.choice(SEPARATORS) + rng.choice(words)
        elif variant < 0.25:
            text = text.upper()
        suffix = rng.choice(SUFFIXES)
        return text + suffix if rng.random() < 0.25 else text

    return [
        " ".join(generate_phrase() for _ in range(rng.randint(1, max_phrase_count)))
        for _ in range(count)
    ]


def java_tokenize(captions_by_image):
    records = {
        index: [{"caption": caption} for caption in captions]
        for index, captions in enumerate(captions_by_image)
    }
    return PTBTokenizer().tokenize(records)


def compute_coco_scores(candidates, references):
    """Both arguments map an image to a list of tokenized sentences."""
    bleu, _ = Bleu(4).compute_score(references, candidates, verbose=0)
    return {
        **{f"BLEU-{n}": 100 * score for n, score in enumerate(bleu, start=1)},
        "ROUGE-L": 100 * Rouge().compute_score(references, candidates)[0],
        "CIDEr-D": 100 * Cider().compute_score(references, candidates)[0],
    }

"""METEOR 1.5 (Denkowski and Lavie, 2014), computed by the Java program inside pycocoevalcap.

pycocoevalcap's wrapper has no timeout, and returns no statistics to resample.
"""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pycocoevalcap.meteor import meteor as coco_meteor

from rsic_jax.metrics.scores import SufficientStatistics

STARTUP_TIMEOUT_SECONDS = 120.0  # loading the paraphrase table takes about 7 s
TIMEOUT_SECONDS_PER_CAPTION = 0.05

# The program's English parameters.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
MATCHER_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # exact, stem, synonym, paraphrase

# Columns of the program's statistics. Each pair of columns is (candidate, reference).
LENGTHS, FUNCTION_WORDS = slice(0, 2), slice(2, 4)
MATCHES = slice(4, 20)  # [matcher, content or function word, pair]
CHUNKS, MATCHED_WORDS = 20, slice(21, 23)
STATISTIC_COUNT = 23

Words = Sequence[str]


class MeteorUnavailableError(Exception):
    """METEOR could not be computed. The message gives the cause."""


def compute_meteor_statistics(
    systems: Sequence[Sequence[Words]], references: Sequence[Sequence[Words]]
) -> list[SufficientStatistics]:
    """Returns the statistics of each system's tokenized captions, from one Java process."""
    # Tokens contain neither line breaks nor "|||", since `tokenize` splits at both.
    requests = [
        " ||| ".join(["SCORE", *map(" ".join, image_references), " ".join(candidate)])
        for candidates in systems
        for candidate, image_references in zip(candidates, references, strict=True)
    ]
    statistics = _run_meteor(requests)
    # A caption that matches a reference exactly has no fragmentation penalty.
    is_exact_match = (statistics[:, MATCHED_WORDS] == statistics[:, LENGTHS]).all(axis=1)
    statistics[is_exact_match & (statistics[:, CHUNKS] == 1), CHUNKS] = 0
    return [
        SufficientStatistics(("METEOR",), system_statistics, _compute_meteor)
        for system_statistics in np.split(statistics, len(systems))
    ]


def _compute_meteor(totals: np.ndarray) -> np.ndarray:
    """(1 - gamma (chunks / matches)^beta) P R / (alpha P + (1 - alpha) R)"""
    function_words = totals[..., FUNCTION_WORDS]
    lengths = DELTA * (totals[..., LENGTHS] - function_words) + (1 - DELTA) * function_words
    matches = totals[..., MATCHES].reshape(*totals.shape[:-1], len(MATCHER_WEIGHTS), 2, 2)
    weighted_matches = np.einsum("...mkp,m,k->...p", matches, MATCHER_WEIGHTS, [DELTA, 1 - DELTA])
    with np.errstate(invalid="ignore"):  # no match at all gives 0 / 0, which scores 0
        precision, recall = np.moveaxis(weighted_matches / lengths, -1, 0)
        f_mean = precision * recall / (ALPHA * precision + (1 - ALPHA) * recall)
        fragmentation = totals[..., CHUNKS] / totals[..., MATCHED_WORDS].mean(axis=-1)
    return np.nan_to_num(f_mean * (1 - GAMMA * fragmentation**BETA))[..., None]


def _run_meteor(requests: list[str]) -> np.ndarray:
    java = shutil.which("java")
    if java is None:
        raise MeteorUnavailableError("it needs Java, and no `java` is on the PATH")
    jar_path = Path(coco_meteor.__file__).with_name(coco_meteor.METEOR_JAR)
    # The user's locale would otherwise determine how text is decoded and numbers are written.
    locale_flags = ["-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US"]
    command = [
        java,
        "-Xmx2G",
        *locale_flags,
        "-jar",
        str(jar_path),
        "-",
        "-",
        "-stdio",
        "-l",
        "en",
        "-norm",
    ]
    timeout = STARTUP_TIMEOUT_SECONDS + TIMEOUT_SECONDS_PER_CAPTION * len(requests)
    try:
        process = subprocess.run(
            command,
            input="\n".join(requests) + "\n",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        raise MeteorUnavailableError(f"Java timed out after {timeout:.0f} s") from error
    except OSError as error:
        raise MeteorUnavailableError(f"{java} did not start ({error.strerror})") from error

    # Java may print warnings among the responses.
    responses = [line.split() for line in process.stdout.splitlines() if line[:1].isdigit()]
    if process.returncode or list(map(len, responses)) != [STATISTIC_COUNT] * len(requests):
        output = " ".join((process.stderr or process.stdout).split())[:200]
        raise MeteorUnavailableError(
            f"Java failed ({output or f'exit status {process.returncode}'})"
        )
    return np.array(responses, dtype=float)

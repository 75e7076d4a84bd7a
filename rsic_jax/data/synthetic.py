"""Synthetic aerial scenes with correct captions, for the demo and the tests.

A caption gives the scene type, a count and a color, but never a direction, so dihedral transforms
preserve it. Coordinates are complex numbers in the unit square.
"""

import cmath
import itertools
import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rsic_jax.utils.files import write_text

Color = tuple[int, int, int]

COLORS: dict[str, Color] = {
    "white": (240, 240, 234),
    "red": (204, 58, 46),
    "blue": (58, 124, 226),
    "yellow": (240, 200, 58),
}
COUNT_WORDS = ("one", "two", "three")
SHADOW_OFFSET = 0.012 + 0.016j
SUPERSAMPLING = 2


class Painter:
    """Draws shapes in a local frame, translated to `origin` and rotated by `angle` radians."""

    def __init__(self, image: Image.Image, origin: complex = 0, angle: float = 0) -> None:
        self._draw = ImageDraw.Draw(image, "RGBA")
        self._size = image.width
        self._origin = origin
        self._rotation = cmath.rect(1, angle)

    def draw_polygon(
        self, points: Sequence[complex], color: Color, *, shadow: bool = False
    ) -> None:
        vertices = [self._origin + self._rotation * point for point in points]
        if shadow:
            self._fill_polygon([point + SHADOW_OFFSET for point in vertices], (0, 0, 0, 90))
        self._fill_polygon(vertices, color)

    def draw_rectangle(
        self, corner: complex, opposite: complex, color: Color, *, shadow: bool = False
    ) -> None:
        other_corners = complex(opposite.real, corner.imag), complex(corner.real, opposite.imag)
        vertices = [corner, other_corners[0], opposite, other_corners[1]]
        self.draw_polygon(vertices, color, shadow=shadow)

    def draw_circle(
        self, center: complex, radius: float, color: Color, *, shadow: bool = False
    ) -> None:
        vertices = [center + cmath.rect(radius, step * math.tau / 32) for step in range(32)]
        self.draw_polygon(vertices, color, shadow=shadow)

    def _fill_polygon(self, points: list[complex], color: tuple[int, ...]) -> None:
        self._draw.polygon([(p.real * self._size, p.imag * self._size) for p in points], color)


def _scale_brightness(color: Color, factor: float) -> Color:
    red, green, blue = (min(255, round(channel * factor)) for channel in color)
    return red, green, blue


def _mirror_outline(half: list[complex]) -> list[complex]:
    return half + [point.conjugate() for point in reversed(half)]


def _draw_tank(painter: Painter, color: Color) -> None:
    painter.draw_circle(0, 0.125, _scale_brightness(color, 0.75), shadow=True)
    painter.draw_circle(0, 0.113, color)
    painter.draw_rectangle(-0.004j, 0.12 + 0.004j, _scale_brightness(color, 0.75))
    painter.draw_circle(0, 0.018, _scale_brightness(color, 0.7))


def _draw_boat(painter: Painter, color: Color) -> None:
    hull = [0.17, 0.12 + 0.04j, 0.04 + 0.064j, -0.08 + 0.064j, -0.15 + 0.052j]
    painter.draw_polygon(_mirror_outline(hull), color, shadow=True)
    painter.draw_rectangle(-0.09 - 0.034j, 0.03 + 0.034j, _scale_brightness(color, 0.82))
    painter.draw_rectangle(0.03 - 0.03j, 0.05 + 0.03j, (40, 52, 66))


def _draw_plane(painter: Painter, color: Color) -> None:
    nose = [0.17, 0.155 + 0.018j, 0.12 + 0.028j]
    wing = [0.06 + 0.028j, -0.03 + 0.165j, -0.065 + 0.165j, -0.03 + 0.028j]
    tail = [-0.11 + 0.022j, -0.145 + 0.072j, -0.17 + 0.072j, -0.158 + 0.008j]
    painter.draw_polygon(_mirror_outline(nose + wing + tail), color, shadow=True)
    painter.draw_rectangle(-0.16 - 0.004j, -0.08 + 0.004j, _scale_brightness(color, 0.7))
    painter.draw_rectangle(0.128 - 0.014j, 0.14 + 0.014j, (40, 52, 66))


def _draw_house(painter: Painter, color: Color) -> None:
    corner = 0.12 + 0.09j
    painter.draw_rectangle(-corner, corner, _scale_brightness(color, 0.9), shadow=True)
    painter.draw_polygon([-corner, corner.conjugate(), 0.05, -0.05], color)
    painter.draw_polygon([corner, -corner.conjugate(), -0.05, 0.05], _scale_brightness(color, 0.76))


def _draw_court(painter: Painter, color: Color) -> None:
    painter.draw_rectangle(-0.15 - 0.085j, 0.15 + 0.085j, color)
    line_color = (120, 124, 120) if color == COLORS["white"] else (245, 245, 245)
    for y in -0.062j, 0.062j:
        painter.draw_rectangle(-0.125 + y - 0.002j, 0.125 + y + 0.002j, line_color)
    for x in -0.125, -0.065, 0, 0.065, 0.125:
        painter.draw_rectangle(x - 0.002 - 0.062j, x + 0.002 + 0.062j, line_color)
    painter.draw_rectangle(-0.065 - 0.002j, 0.065 + 0.002j, line_color)


# Backgrounds are drawn along one edge or as thin lines, so they do not hide the objects.
def _draw_pipes(painter: Painter, _: random.Random) -> None:
    for y in 0.42j, 0.455j:
        painter.draw_rectangle(-0.5 + y, 0.5 + y + 0.012j, (112, 104, 96), shadow=True)


def _draw_quay(painter: Painter, _: random.Random) -> None:
    painter.draw_rectangle(-0.5 + 0.42j, 0.5 + 0.5j, (150, 140, 122))
    for x in np.linspace(-0.4, 0.4, 5):
        painter.draw_rectangle(x - 0.012 + 0.38j, x + 0.012 + 0.42j, (122, 104, 82), shadow=True)


def _draw_road(painter: Painter, _: random.Random) -> None:
    painter.draw_rectangle(-0.5 + 0.385j, 0.5 + 0.49j, (74, 76, 80))
    for x in np.linspace(-0.48, 0.42, 8):
        painter.draw_rectangle(x + 0.435j, x + 0.06 + 0.44j, (200, 200, 194))


def _draw_pavement_joints(painter: Painter, _: random.Random) -> None:
    for offset in np.linspace(-0.375, 0.375, 4):
        painter.draw_rectangle(offset - 0.5j, offset + 0.002 + 0.5j, (104, 106, 110))
        painter.draw_rectangle(offset * 1j - 0.5, offset * 1j + 0.002j + 0.5, (104, 106, 110))


def _draw_trees(painter: Painter, rng: random.Random) -> None:
    for x in np.linspace(-0.46, 0.46, 11):
        center, radius = complex(x, rng.uniform(0.43, 0.48)), rng.uniform(0.04, 0.06)
        painter.draw_circle(center, radius, (28, 62, 36), shadow=True)
        painter.draw_circle(center - 0.008 - 0.008j, radius * 0.6, (42, 82, 44))


@dataclass(frozen=True)
class SceneType:
    noun: str
    location_phrase: str
    setting_phrase: str
    ground_color: Color
    draw_background: Callable[[Painter, random.Random], None]
    draw_object: Callable[[Painter, Color], None]


SCENE_TYPES = (
    SceneType(
        "storage tank", "on bare ground", "bare ground", (156, 132, 102), _draw_pipes, _draw_tank
    ),
    SceneType("boat", "in a harbour", "a harbour", (22, 62, 78), _draw_quay, _draw_boat),
    SceneType(
        "plane", "on an apron", "an apron", (122, 124, 128), _draw_pavement_joints, _draw_plane
    ),
    SceneType("house", "beside a road", "a road", (124, 146, 84), _draw_road, _draw_house),
    SceneType("tennis court", "in a park", "a park", (58, 104, 60), _draw_trees, _draw_court),
)


def write_synthetic_dataset(directory: Path, count: int, size: int, seed: int = 0) -> None:
    """Writes `count` images to directory/images, and their captions to directory/dataset.json."""
    rng = random.Random(seed)
    combinations = list(itertools.product(SCENE_TYPES, range(1, len(COUNT_WORDS) + 1), COLORS))
    held_out_count = max(1, round(count / 10))
    (directory / "images").mkdir(parents=True, exist_ok=True)
    entries = []
    for index in range(count):
        if index % len(combinations) == 0:  # sample without replacement, to balance them
            rng.shuffle(combinations)
        scene_type, object_count, color = combinations[index % len(combinations)]
        filename = f"{index:04d}.png"
        image = _draw_scene(scene_type, object_count, COLORS[color], size, rng)
        image.save(directory / "images" / filename, compress_level=1)
        remaining_count = count - index
        split = (
            "test"
            if remaining_count <= held_out_count
            else "val"
            if remaining_count <= 2 * held_out_count
            else "train"
        )
        sentences = [
            {"raw": caption} for caption in _create_captions(scene_type, object_count, color)
        ]
        entries.append(
            {"imgid": index, "filename": filename, "split": split, "sentences": sentences}
        )
    write_text(directory / "dataset.json", json.dumps({"images": entries}))


def _create_captions(scene_type: SceneType, object_count: int, color: str) -> list[str]:
    noun = f"{scene_type.noun}s" if object_count > 1 else scene_type.noun
    objects = f"{COUNT_WORDS[object_count - 1]} {color} {noun}"
    verb = "are" if object_count > 1 else "is"
    captions = [
        f"there {verb} {objects} {scene_type.location_phrase}",
        f"{objects} {verb} {scene_type.location_phrase}",
        f"{objects} {scene_type.location_phrase}",
        f"{objects} can be seen {scene_type.location_phrase}",
        f"{scene_type.setting_phrase} with {objects}",
    ]
    return [f"{caption.capitalize()}." for caption in captions]


def _draw_scene(
    scene_type: SceneType, object_count: int, color: Color, size: int, rng: random.Random
) -> Image.Image:
    canvas = Image.new(
        "RGB",
        (size * SUPERSAMPLING,) * 2,
        _scale_brightness(scene_type.ground_color, rng.uniform(0.92, 1.08)),
    )
    center, angle = 0.5 + 0.5j, rng.randrange(4) * math.tau / 4
    scene_type.draw_background(Painter(canvas, center, angle), rng)
    grid_positions = [complex(x, y) for x in (-0.23, 0.23) for y in (-0.28, 0.16)]
    for grid_position in rng.sample(grid_positions, object_count):
        position = grid_position + complex(rng.uniform(-0.04, 0.04), rng.uniform(-0.03, 0.03))
        painter = Painter(
            canvas, center + position * cmath.rect(1, angle), rng.uniform(0, math.tau)
        )
        scene_type.draw_object(painter, color)
    return _add_noise(canvas.reduce(SUPERSAMPLING), np.random.default_rng(rng.getrandbits(64)))


def _add_noise(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Multiplies the image by smooth noise at three scales, the finest of one pixel."""
    gain = np.ones(image.size, np.float32)
    for resolution, amplitude in (5, 0.035), (20, 0.018), (image.width, 0.018):
        noise = Image.fromarray(rng.standard_normal((resolution, resolution), np.float32))
        gain += amplitude * np.asarray(noise.resize(image.size, Image.Resampling.BICUBIC))
    return Image.fromarray((np.asarray(image) * gain[..., None]).clip(0, 255).astype(np.uint8))

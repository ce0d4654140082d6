"""Renders synthetic pedestrians, each with an exact segmentation mask of its parts.

A seed must always give the same pixels, so the order of the random draws is fixed.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

HEIGHT, WIDTH = 128, 64
# The part labels of a mask.
BACKGROUND, UPPER, LOWER, SKIN, HAIR, BAG, SHOES = range(7)

GARMENT_RGB = {
    "black": (32, 32, 36),
    "white": (228, 228, 224),
    "gray": (125, 125, 128),
    "red": (190, 38, 42),
    "pink": (236, 150, 180),
    "purple": (118, 58, 160),
    "yellow": (226, 202, 54),
    "blue": (44, 84, 182),
    "green": (52, 142, 72),
    "brown": (118, 78, 44),
}
# The colours that occur in Market-1501's attribute labels.
UPPER_COLORS = tuple(name for name in GARMENT_RGB if name not in ("pink", "brown"))
LOWER_COLORS = tuple(name for name in GARMENT_RGB if name != "red")

_PART_COUNT = 7
_WALL, _GROUND, _TEXTURE = range(_PART_COUNT, _PART_COUNT + 3)  # palette entries after the parts
_TEXTURES = ("plain", "hoops", "stripes", "checks", "diagonal", "badge")
_OVERSAMPLING = 2  # for anti-aliasing

_Point = tuple[float, float]  # x from the body's centre line and y from the top, in pixels


@dataclass(frozen=True)
class Appearance:
    """The attributes that are constant for one identity. Lengths are in pixels."""

    upper_color: str
    lower_color: str
    part_colors: np.ndarray  # RGB [7, 3], indexed by the part label
    texture: str  # of the upper garment
    texture_period: float
    torso_half_width: float
    sleeve_fraction: float  # of the arm's length
    trouser_fraction: float  # of the leg's length
    hair_length: float
    bag: str

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Self:
        """Return an appearance drawn from `rng`."""
        upper_color, lower_color = str(rng.choice(UPPER_COLORS)), str(rng.choice(LOWER_COLORS))
        part_colors = rng.uniform(20, 200, (_PART_COUNT, 3))
        garment_means = [GARMENT_RGB[upper_color], GARMENT_RGB[lower_color]]
        part_colors[[UPPER, LOWER]] = rng.normal(garment_means, 6)
        part_colors[SKIN] = np.array([232, 186, 152]) * rng.uniform(0.45, 1)
        part_colors[HAIR] = np.array([150, 112, 66]) * rng.uniform(0.1, 1)
        part_colors[SHOES] = rng.uniform(20, 230)
        return cls(
            upper_color,
            lower_color,
            part_colors,
            texture=str(rng.choice(_TEXTURES)),
            texture_period=rng.uniform(7, 15),
            torso_half_width=rng.uniform(8.5, 14),
            sleeve_fraction=float(rng.choice([0.4, 0.9])),
            trouser_fraction=float(rng.choice([0.55, 1, 1])),
            hair_length=float(rng.choice([0, 4, 12])),
            bag=str(rng.choice(["none", "none", "backpack", "satchel"])),
        )

    def sample_hard_negative(self, rng: np.random.Generator) -> Self:
        """Return an appearance with the same colours, another texture, and a shape from `rng`."""
        return replace(
            self.sample_random(rng),
            upper_color=self.upper_color,
            lower_color=self.lower_color,
            part_colors=self.part_colors,
            texture=str(rng.choice([name for name in _TEXTURES if name != self.texture])),
        )


@dataclass(frozen=True)
class Camera:
    """The imaging conditions that are constant for one camera."""

    channel_gains: np.ndarray  # [3]
    background_colors: np.ndarray  # RGB [2, 3]: the wall, then the ground
    blur_radius: float  # in pixels
    noise_std: float  # in 8-bit levels

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Self:
        """Return a camera drawn from `rng`."""
        channel_gains = rng.uniform(0.72, 1.12) * rng.uniform(0.88, 1.12, 3)
        background_colors = rng.uniform(70, 180, (2, 1)) + rng.normal(0, 16, (2, 3))
        return cls(channel_gains, background_colors, rng.uniform(0.2, 0.9), rng.uniform(2, 6))


def render_pedestrian(
    appearance: Appearance, camera: Camera, rng: np.random.Generator
) -> tuple[Image.Image, Image.Image]:
    """Return an RGB image of `appearance` under `camera`, and its mask, both `HEIGHT` × `WIDTH`.

    `rng` draws the pose, the position, the shading and the sensor noise.
    """
    zoom, shift = rng.uniform(0.88, 1.02), rng.normal(0, 2.5, 2)
    mask = _render_part_mask(appearance, rng, zoom, shift)
    parts = np.asarray(mask)
    rows, columns = (axis / _OVERSAMPLING for axis in np.ogrid[: mask.height, : mask.width])
    # The texture is defined in the body's coordinates, so that it moves with the body.
    y = (rows - HEIGHT / 2 - shift[1]) / zoom + HEIGHT / 2
    x = (columns - WIDTH / 2 - shift[0]) / zoom

    colors = [appearance.part_colors, camera.background_colors, np.zeros((1, 3))]
    palette = np.concatenate(colors).astype(np.float32)
    upper_rgb = palette[UPPER]
    palette[_TEXTURE] = upper_rgb * 0.68 if upper_rgb.max() > 80 else upper_rgb + 42
    background = np.where(rows > rng.uniform(50, 100), _GROUND, _WALL)
    palette_indices = np.where(parts == BACKGROUND, background, parts)
    palette_indices[(parts == UPPER) & _compute_texture_mask(appearance, y, x)] = _TEXTURE
    image = Image.fromarray(palette.clip(0, 255).astype(np.uint8)[palette_indices])
    image = image.reduce(_OVERSAMPLING).filter(ImageFilter.GaussianBlur(camera.blur_radius))

    coarse_shading = Image.fromarray(rng.normal(1, 0.07, (5, 3)).astype(np.float32))
    shading = np.asarray(coarse_shading.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    pixels = np.asarray(image, np.float32) * shading[..., None] * camera.channel_gains
    pixels = pixels + rng.normal(0, camera.noise_std, pixels.shape)
    output_mask = mask.resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), output_mask


def _compute_texture_mask(appearance: Appearance, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return where the texture has its second colour; it broadcasts to `y` [H, 1], `x` [1, W]."""
    period = appearance.texture_period

    def is_in_band(position: np.ndarray) -> np.ndarray:
        return position % period < period / 2

    match appearance.texture:
        case "hoops":
            return is_in_band(y)
        case "stripes":
            return is_in_band(x)
        case "checks":
            return is_in_band(y) ^ is_in_band(x)
        case "diagonal":
            return is_in_band(y + x)
        case "badge":
            return np.hypot(y - 42, x) < period * 0.6
    assert appearance.texture == "plain", appearance.texture
    return np.array(False)


def _render_part_mask(
    appearance: Appearance, rng: np.random.Generator, zoom: float, shift: np.ndarray
) -> Image.Image:
    """Return the oversampled part labels of a random pose, scaled by `zoom`, moved by `shift`."""
    mask = Image.new("L", (WIDTH * _OVERSAMPLING, HEIGHT * _OVERSAMPLING))
    canvas = ImageDraw.Draw(mask)

    def to_canvas(*points: _Point) -> list[float]:
        moved = (np.array(points) - (0, HEIGHT / 2)) * zoom + (WIDTH / 2, HEIGHT / 2) + shift
        return (moved * _OVERSAMPLING).ravel().tolist()

    def draw_limb(joint: _Point, extent: _Point, width: float, garment: int) -> None:
        coverage = appearance.sleeve_fraction if garment == UPPER else appearance.trouser_fraction
        for part, length_scale, width_scale in [(SKIN, 1, 0.7), (garment, coverage, 1)]:
            end = (joint[0] + extent[0] * length_scale, joint[1] + extent[1] * length_scale)
            line_width = round(width * width_scale * zoom * _OVERSAMPLING)
            canvas.line(to_canvas(joint, end), part, line_width)

    # A body that is turned away from the camera is narrower.
    half_width = appearance.torso_half_width * rng.uniform(0.85, 1.05)
    stride, facing = rng.uniform(-2, 9), rng.choice([-1, 1])
    front_x = facing * half_width
    if appearance.bag == "backpack":
        canvas.ellipse(to_canvas((-front_x - 9, 27), (-front_x + 9, 58)), BAG)
    for side in (-1, 1):
        hip_x = side * half_width * 0.48
        foot_x = hip_x + side * stride
        draw_limb((hip_x, 64), (side * stride, 54), half_width * 0.95, LOWER)
        canvas.ellipse(to_canvas((foot_x - 5, 116), (foot_x + 5, 123)), SHOES)
        draw_limb((side * (half_width + 1), 26), (side * rng.uniform(0, 7), 40), 6, UPPER)
    canvas.rectangle(to_canvas((-half_width * 0.92, 62), (half_width * 0.92, 74)), LOWER)
    shoulders = (-half_width - 2, 25), (0, 22), (half_width + 2, 25)
    canvas.polygon(to_canvas(*shoulders, (half_width, 66), (-half_width, 66)), UPPER)
    canvas.ellipse(to_canvas((-7.5, 3), (7.5, 16 + appearance.hair_length)), HAIR)
    canvas.ellipse(to_canvas((facing * 1.5 - 5.5, 8), (facing * 1.5 + 5.5, 23)), SKIN)
    if appearance.bag == "satchel":
        canvas.line(to_canvas((-front_x * 0.7, 25), (front_x, 60)), BAG, 2 * _OVERSAMPLING)
        canvas.rectangle(to_canvas((front_x - 6, 58), (front_x + 6, 72)), BAG)
    return mask

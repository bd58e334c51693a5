"""Turn a decoded picture into what a viewer shows: 8-bit sRGB, upright and over white."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from clipdiet.runtime.pictures import icc
from clipdiet.runtime.pictures.colour import SRGB, ColourSpace
from clipdiet.runtime.pictures.decoders.picture import Picture
from clipdiet.runtime.pictures.depth import Levels, Samples, full_range

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def render(picture: Picture, least: int | None, levels: Callable[[Samples], Levels]) -> Image.Image:
    """Render `picture` as an RGB image with no metadata.

    Given `least`, it may shrink to so many pixels a side. `levels` chooses black and white for
    samples of more than 8 bits.
    """
    image, colour = picture.pixels, picture.colour
    if isinstance(colour, bytes):
        colour = icc.hdr_space(colour) or colour
    if isinstance(image, Samples):
        image, colour = _to_eight_bits(image, colour, levels)
    image = _over_white(image)
    if convert := _conversion(colour, image.mode):
        # Colour costs by the pixel, and the resize that follows averages them anyway.
        factor = min(image.size) // (2 * least) if least else 1
        if factor > 1:
            image = image.reduce(factor)
        image = convert(image)
    if picture.orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[picture.orientation])
    if image.mode != "RGB":
        image = image.convert("RGB")
    # A file's reader keeps state in `info`, so a plain image takes its pixels over, uncopied.
    image = image._new(image.im)
    image.info = {}  # Or it would be turned and converted again, if it were read again.
    return image


def _to_eight_bits(
    samples: Samples, colour: ColourSpace | bytes, choose_levels: Callable[[Samples], Levels]
) -> tuple[Image.Image, ColourSpace | bytes]:
    """Scale deep samples to an 8-bit image. Returns it, and the colour space that it is in."""
    # A profile or a curve describes the type's whole range.
    if colour != SRGB and samples.values.dtype.kind == "u":
        samples = replace(samples, levels=samples.levels or full_range(samples.values))
    levels = choose_levels(samples)
    if isinstance(colour, ColourSpace) and colour != SRGB:
        return _with_alpha(_deep_to_srgb(samples, levels, colour), samples), SRGB
    return _with_alpha(samples.scaled(levels), samples), colour


def _deep_to_srgb(samples: Samples, levels: Levels, space: ColourSpace) -> NDArray[np.uint8]:
    """Convert from 16 bits, since 8 bits of linear light or of HDR lose the shadows."""
    signal = np.atleast_3d(samples.scaled(levels, 65535))
    return space.to_srgb(np.broadcast_to(signal, (*signal.shape[:2], 3)))


def _with_alpha(pixels: NDArray[np.uint8], samples: Samples) -> Image.Image:
    image = Image.fromarray(pixels)
    if mask := samples.mask():
        image.putalpha(mask)
    return image


def _over_white(image: Image.Image) -> Image.Image:
    """Flatten any transparency, and convert to a mode that profiles describe: RGB, L or CMYK."""
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        over = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", over.size, "white")
        image.paste(over, mask=over)
    return image if image.mode in (mode, "CMYK") else image.convert(mode)


def _conversion(colour: ColourSpace | bytes, mode: str) -> icc.Conversion | None:
    if isinstance(colour, bytes):
        return icc.conversion(colour, mode)
    if colour == SRGB:
        return None
    return lambda image: Image.fromarray(colour.to_srgb(np.asarray(image.convert("RGB"))))

"""Picture files in the layouts and colour spaces that Pillow does not write."""

import io
import struct
import zlib

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from clipdiet.runtime.pixels import load_frame

# What a camera stores, for each orientation that it then names.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}
# From linear sRGB, as in ITU-R BT.2087 and SMPTE EG 432-1.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def error(photo, expected):
    """How far the frame is from `expected`, grey or RGB, in steps of 255 on average."""
    frame = np.asarray(load_frame(photo), float)
    assert frame.shape[:2] == expected.shape[:2]
    return np.abs(frame - np.atleast_3d(expected)).mean()


def saved(array, kind, **options):
    file = io.BytesIO()
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(
        file, kind, **options
    )
    return file.getvalue()


def tiff(array, orientation=1, tags=(), **options):
    file, stored = io.BytesIO(), STORED[orientation](array)
    options.setdefault("photometric", "rgb" if array.shape[2:] >= (3,) else "minisblack")
    if options.get("planarconfig") == "separate":
        stored = np.moveaxis(stored, 2, 0)
    tifffile.imwrite(file, stored, extratags=[(274, "H", 1, orientation), *tags], **options)
    return file.getvalue()


def png(array, **chunks):
    """With further chunks, by name, before the pixels."""
    plain, extra = bytes(imagecodecs.png_encode(np.ascontiguousarray(array))), b""
    for name, body in chunks.items():
        named = name.encode() + body
        extra += struct.pack(">I", len(body)) + named + struct.pack(">I", zlib.crc32(named))
    return plain[:33] + extra + plain[33:]


def deepened(pixels, white, dtype=np.uint16):
    """8-bit pixels as a sensor would give them, using every step up to `white`."""
    noise = np.random.default_rng(0).uniform(-0.4, 0.4, pixels.shape)
    values = ((pixels + noise) / 255).clip(0, 1) * white
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def linear(pixels):
    x = pixels / 255
    return np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)


def signal(pixels, primaries, transfer):
    """sRGB pixels from 0 to 1 under other code points. White is 203 nits in HDR."""
    light = linear(pixels) @ {1: np.eye(3), 9: TO_BT2020, 12: TO_P3}[primaries].T
    if transfer == 16:
        y = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * y) / (1 + 18.6875 * y)) ** 78.84375
    if transfer == 18:
        display = light * 0.203 + 1e-9
        scene = display * (display @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        return np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    if transfer == 8:
        return light
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def quantized(values, bits):
    return np.rint(values.clip(0, 1) * (2**bits - 1)).astype(np.uint8 if bits == 8 else np.uint16)


def wide_gamut(pixels):
    """sRGB pixels in BT.2020 with a gamma of 1.8, and the ICC profile that says so."""
    profile = imagecodecs.cms_profile(
        "rgb",
        whitepoint=[0.3127, 0.329, 1],
        primaries=[0.708, 0.292, 1, 0.17, 0.797, 1, 0.131, 0.046, 1],
        gamma=1.8,
    )
    return quantized((linear(pixels) @ TO_BT2020.T) ** (1 / 1.8), 8), profile


def dng(pixels, orientation=1, preview=None, date=None):
    """A Bayer mosaic of `pixels`. A preview is stored as the sensor lies, as cameras do."""
    light, file = STORED[orientation](linear(pixels)), io.BytesIO()
    rows, columns = np.indices(light.shape[:2])
    mosaic = quantized(light[rows, columns, rows % 2 + columns % 2], 12)
    camera = [(50706, "B", 4, (1, 4, 0, 0)), (50708, "s", 0, "Test"), (274, "H", 1, orientation)]
    camera.append((50728, "2I", 3, (1,) * 6))  # The light is neutral.
    camera += [(306, "s", 0, date)] if date else []
    sensor = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "H", 1, 4095)]
    with tifffile.TiffWriter(file) as writer:
        if preview is not None:
            stored = STORED[orientation](preview)
            options = dict(compression="jpeg", rowsperstrip=len(stored), subfiletype=1, subifds=1)
            writer.write(stored, extratags=camera, **options)
        writer.write(mosaic, photometric="cfa", extratags=sensor + camera * (preview is None))
    return file.getvalue()

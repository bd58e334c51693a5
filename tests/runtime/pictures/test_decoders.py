"""Each kind of file is made from a known photo, and has to come back as that photo."""

import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile, PngImagePlugin

from clipdiet.errors import UnreadablePhoto
from clipdiet.runtime.pictures.colour import cicp_to_srgb
from clipdiet.runtime.pictures.decoders import pillow
from clipdiet.runtime.pixels import Reading, load_frame, load_pixels
from tests.pictures import (
    STORED,
    deepened,
    dng,
    error,
    linear,
    png,
    quantized,
    saved,
    signal,
    tiff,
    wide_gamut,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


@pytest.fixture(scope="module")
def rgb(sample_photos):
    with Image.open(sample_photos / "coffee.png") as photo:
        return np.asarray(photo.convert("RGB").resize((144, 96)))


@pytest.fixture(scope="module")
def grey(rgb):
    return np.asarray(Image.fromarray(rgb).convert("L"))


@pytest.fixture
def worst(tmp_path):
    """The largest error among a file's path, its bytes and, if Pillow opens it, its image."""

    def measure(content, expected):
        (path := tmp_path / "picture").write_bytes(content)
        errors = [error(path, expected), error(bytes(content), expected)]
        try:
            image = Image.open(path)
        except (OSError, ValueError):
            return max(errors)
        with image:
            return max(*errors, error(image, expected))

    return measure


def over_white(pixels):
    """An alpha from 0 to 255, and what `pixels` look like under it."""
    alpha = np.broadcast_to(np.linspace(0, 255, pixels.shape[1]).round(), pixels.shape[:2])
    share = alpha[..., None] / 255
    return alpha, np.atleast_3d(pixels) * share + 255 * (1 - share)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_turned_tiff_of_any_mode_is_upright(rgb, grey, worst, orientation, compression):
    opaque = np.dstack([rgb, np.full_like(grey, 255)])
    palette = np.tile(np.arange(256, dtype=np.uint16) * 257, (3, 1))
    for stored, expected, options in (
        (grey, grey, {}),
        (grey, grey, dict(photometric="palette", colormap=palette)),
        (grey > 99, 255 * (grey > 99), {}),
        (rgb, rgb, {}),
        (opaque, rgb, dict(extrasamples=[2])),
        (255 - opaque, rgb, dict(photometric="separated")),
        (deepened(grey, 65535), grey, {}),
        (deepened(grey, 1, "f4"), grey, {}),
        (deepened(rgb, 4095), rgb, {}),
        (deepened(rgb, 1, "f4"), rgb, {}),
    ):
        content = tiff(stored, orientation, compression=compression, **options)
        assert worst(content, expected) < 0.1, (stored.dtype, stored.shape)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("u2", 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *(("u4", 2**bits - 1) for bits in (12, 16, 24, 32)),
        *[("i1", 127), ("i2", 4095), ("i2", 32767), ("i4", 65535), ("i4", 2**31 - 1)],
        *[("f2", 1), ("f4", 1), ("f8", 1), ("f4", 255), ("f4", 4095), ("f4", 65535)],
    ],
)
def test_samples_of_any_depth_and_layout(rgb, grey, worst, dtype, white):
    for order in "<>":
        for options in ({}, dict(compression="lzw"), dict(tile=(32, 32), bigtiff=True)):
            options = options | dict(byteorder=order)
            flat = deepened(grey, white, dtype)
            colour = deepened(rgb, white, dtype)
            assert worst(tiff(flat, **options), grey) < 0.6, options
            assert worst(tiff(flat, photometric="miniswhite", **options), 255 - grey) < 0.6, options
            assert worst(tiff(colour, **options), rgb) < 0.6, options
            assert worst(tiff(colour, planarconfig="separate", **options), rgb) < 0.6, options


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_fewer_bits_stored_in_16(rgb, grey, worst, bits):
    for pixels, mark in ((grey, b"P5"), (rgb, b"P6")):
        values = deepened(pixels, 2**bits - 1)
        assert worst(png(values), pixels) < 0.3
        assert error(values, pixels) < 0.3
        for maximum in (2**bits - 1, 65535):
            header = mark + b" 144 96 %d\n" % maximum
            assert worst(header + values.astype(">u2").tobytes(), pixels) < 0.3
        alpha, expected = over_white(pixels)
        clear = np.dstack([values, (alpha * 257).astype(np.uint16)])
        assert worst(png(clear), expected) < 0.6
        assert worst(tiff(clear, extrasamples=[2]), expected) < 0.6


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_dark_picture_stays_dark_if_its_file_shows_its_depth(grey, worst, bits):
    dark = grey // 20
    values = deepened(dark, 2**bits - 1)
    # Each row is a whole number of bytes, so the bits can be packed in one run.
    packed = np.packbits(np.unpackbits(values.astype(">u2").view("u1")).reshape(-1, 16)[:, -bits:])
    content = tiff(values).replace(values.tobytes(), packed.tobytes().ljust(values.nbytes, b"\0"))
    for tag, kind, old, new in ((258, 3, 16, bits), (279, 4, values.nbytes, len(packed))):
        entry = struct.Struct("<HHII").pack
        content = content.replace(entry(tag, kind, 1, old), entry(tag, kind, 1, new))
    assert worst(content, dark) < 0.1
    assert worst(png(values << 16 - bits), dark) < 0.1
    assert worst(png(dark * np.uint16(257)), dark) == 0


@pytest.mark.parametrize(
    ("dtype", "white", "odd"),
    [("u2", 4095, 65535), *(("f4", 1, x) for x in (1.01, 1e30, -9999, np.inf, np.nan))],
)
def test_odd_pixels_do_not_set_the_scale(rgb, grey, worst, dtype, white, odd):
    for pixels in (rgb, grey):
        values = deepened(pixels, white, dtype)
        values[::17, ::19] = values[:, 70] = values[40:43, 40:43] = odd
        assert worst(tiff(values), pixels) < 2.5


@pytest.mark.parametrize(("dtype", "half"), [("i2", 32767), ("i2", 2047), ("i1", 127), ("f4", 1)])
def test_signed_samples_have_grey_at_zero(grey, worst, dtype, half):
    assert worst(tiff(((grey / 127.5 - 1) * half).astype(dtype)), grey) < 1.1


def test_premultiplied_alpha(rgb, worst):
    alpha, expected = over_white(rgb)
    channels = np.dstack([rgb * alpha[..., None] / 255, alpha]) / 255
    for stored in (channels.astype("f4"), quantized(channels, 16)):
        assert worst(tiff(stored, extrasamples=[1]), expected) < 1


def test_a_profile_is_applied_once_in_every_format(rgb, worst):
    wide, profile = wide_gamut(rgb)
    assert error(wide, rgb) > 10
    best = dict(icc_profile=profile, quality=100, subsampling="4:4:4")
    for kind in ("JPEG", "PNG", "WEBP", "AVIF"):
        assert worst(saved(wide, kind, lossless=True, **best), rgb) < 2, kind
    for stored in (wide, deepened(wide, 65535), deepened(wide, 1, "f4")):
        assert worst(tiff(stored, iccprofile=profile), rgb) < 1
    loaded = Image.open(io.BytesIO(saved(wide, "PNG", icc_profile=profile))).copy()
    assert error(loaded, rgb) < 1 and loaded.info["icc_profile"] == profile
    assert error(load_frame(loaded), rgb) < 1


def test_a_profile_applied_after_shrinking_gives_the_same_picture(rgb):
    large = np.asarray(Image.fromarray(rgb).resize((1500, 1000)))
    wide, profile = wide_gamut(large)
    pixels = load_pixels(saved(wide, "TIFF", icc_profile=profile), 64)
    assert np.abs(pixels.astype(int) - load_pixels(large, 64)).mean() < 1


def test_a_grey_profile(grey, worst):
    profile = imagecodecs.cms_profile("gray", whitepoint=[0.3457, 0.3585, 1], gamma=1.5)
    for bits in (8, 16):
        stored = quantized(linear(grey) ** (1 / 1.5), bits)
        assert worst(tiff(stored, iccprofile=profile), grey) < 1


def test_srgb_and_unusable_profiles_change_no_pixel(rgb, worst):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    wide = wide_gamut(rgb)[1]
    grey = imagecodecs.cms_profile("gray", whitepoint=[0.3457, 0.3585, 1], gamma=1.5)
    for profile in (srgb, grey, b"junk", wide[:200], wide[:300].ljust(len(wide), b"\0")):
        assert worst(saved(rgb, "PNG", icc_profile=profile), rgb) == 0
    usual = struct.pack(">8I", 31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
    for gamma, primaries in ((45455, usual), (100_000, usual), (0, bytes(32))):
        assert worst(png(rgb, gAMA=struct.pack(">I", gamma), cHRM=primaries), rgb) == 0


def test_png_gamma_and_primaries(rgb, worst):
    bt2020 = struct.pack(">8I", 31270, 32900, 70800, 29200, 17000, 79700, 13100, 4600)
    assert worst(png(wide_gamut(rgb)[0], gAMA=struct.pack(">I", 55556), cHRM=bt2020), rgb) < 1
    assert worst(png(quantized(linear(rgb), 16), gAMA=struct.pack(">I", 100_000)), rgb) < 0.1


@pytest.mark.parametrize(("primaries", "transfer"), [(9, 16), (12, 16), (9, 18), (12, 13), (1, 8)])
def test_code_points(rgb, worst, primaries, transfer):
    values = signal(rgb, primaries, transfer)
    assert error(quantized(values, 8), rgb) > 4
    assert worst(png(quantized(values, 16), cICP=bytes([primaries, transfer, 0, 1])), rgb) < 1
    colour = dict(primaries=primaries, transfer=transfer)
    avif = imagecodecs.avif_encode(quantized(values, 10), 100, bitspersample=10, speed=10, **colour)
    assert worst(avif, rgb) < 3
    # As pi-heif describes a HEIF file, which it cannot write.
    heif = Image.fromarray(quantized(values, 8))
    heif.info["nclx_profile"] = dict(color_primaries=primaries, transfer_characteristics=transfer)
    assert error(heif, rgb) < 2


@pytest.mark.parametrize(("transfer", "paper_white"), [(16, 0.58), (18, 0.75)])
def test_hdr_highlights_are_rolled_off_and_not_clipped(transfer, paper_white):
    ramp = quantized(np.linspace(0, 1, 101)[:, None].repeat(3, 1), 16)
    shown = cicp_to_srgb(ramp, 9, transfer)[:, 1].astype(int)
    assert shown[0] == 0 and (np.diff(shown) >= 0).all()
    assert 235 < shown[round(100 * paper_white)] < shown[round(100 * paper_white) + 10]


def exif(*entries, order="<"):
    """Each entry is a tag, a type, a count and a value of four bytes, or where it lies."""
    packed = [
        struct.pack(order + ("HHIH2x" if kind == 3 else "HHII"), tag, kind, count, value)
        for tag, kind, count, value in entries
    ]
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(order + "IH", 8, len(entries))
    return b"Exif\0\0" + start + b"".join(packed) + bytes(4) + struct.pack(order + "ii", -1, 0)


TURNED = (274, 3, 1, 6)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("block", "orientation"),
    [
        (exif(TURNED, (282, 2, 2, ord("7")), (296, 3, 1, 2)), 6),  # A resolution as text.
        (exif(TURNED, (282, 10, 1, 50), (296, 3, 1, 2)), 6),  # Minus one over zero.
        (exif((271, 2, 99, 60000), TURNED), 6),  # A maker's name outside the block.
        (exif((271, 2, 99, 60000), TURNED, order=">"), 6),
        (exif(TURNED, (34665, 4, 1, 2**31)), 6),
        (exif(TURNED, (282, 5, 1, 38))[:32], 6),
        (exif((274, 3, 1, 77)), 1),
        (b"Exif\0\0" + bytes(60), 1),
    ],
    ids=range(8),
)
def test_bad_exif_keeps_the_picture_and_its_orientation(rgb, worst, kind, block, orientation):
    content = saved(STORED[orientation](rgb), kind, exif=block, quality=100, subsampling=0)
    assert worst(content, rgb) < 3


def test_avif_with_bad_exif(rgb, worst):
    fields = Image.Exif()
    fields[274], fields[271] = 6, "A maker"
    content = saved(STORED[6](rgb), "AVIF", exif=fields, quality=100, speed=10)
    assert worst(content.replace(b"MM\0*", bytes(4)), rgb) < 3


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cut_jpeg_is_read_unless_most_is_missing(rgb, worst, progressive):
    content = saved(STORED[6](rgb), "JPEG", quality=95, progressive=progressive, exif=exif(TURNED))
    whole = np.asarray(load_frame(content))
    assert worst(content[:-2], whole) == 0
    assert worst(content[:-60], whole) < 2
    assert worst(content[:-60] + bytes(9000), whole) < 2
    for cut in (content[:-2], content[:-60], content[:-60] + bytes(9000)):
        with pytest.raises(UnreadablePhoto, match="truncated"):
            load_frame(cut, reading=Reading(whole=True))
    for length in (100, len(content) // 5):
        with pytest.raises(UnreadablePhoto, match="truncated"):
            load_frame(content[:length])
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_other_cut_files_are_refused(rgb):
    for content in (
        png(rgb),
        png(deepened(rgb, 4095)),
        tiff(rgb),
        tiff(deepened(rgb, 1, "f4")),
        saved(rgb, "TIFF", compression="tiff_lzw"),
        saved(rgb, "AVIF", speed=10),
        saved(rgb, "WEBP"),
        bytes(imagecodecs.jpegxl_encode(rgb, effort=1)),
        bytes(imagecodecs.jpegxl_encode(rgb, effort=1, usecontainer=True)),
        dng(rgb),
    ):
        for length in (3, 6, 20, len(content) // 3, len(content) * 9 // 10):
            with pytest.raises(UnreadablePhoto, match=r"(?i)truncated|damaged|not a picture"):
                load_frame(content[:length])


def test_large_or_damaged_png_metadata(rgb, worst):
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    text = zlib.compress(b" " * 3_000_000)
    turned = dict(eXIf=exif(TURNED)[6:])
    assert worst(png(STORED[6](rgb), zTXt=b"Comment\0\0" + text, **turned), rgb) == 0
    assert worst(png(rgb, iTXt=b"XML:com.adobe.xmp\0\1\0\0\0" + text), rgb) == 0
    assert worst(png(rgb, tEXt=b"Title\0cup").replace(b"\0cup", b"\0cap"), rgb) == 0
    wide, profile = wide_gamut(rgb)
    assert worst(png(wide, iCCP=b"Large\0\0" + zlib.compress(profile + bytes(2 * limit))), rgb) < 1
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_webp_in_tiff_and_mpo(rgb, worst, capfd):
    assert worst(tiff(rgb, compression="webp", compressionargs=dict(lossless=True)), rgb) == 0
    views = dict(save_all=True, append_images=[Image.fromarray(255 - rgb)], quality=100)
    assert worst(saved(rgb, "MPO", **views), rgb) < 3
    assert not capfd.readouterr().err


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_raw_gives_its_preview_or_is_developed(rgb, orientation):
    # The preview is the negative, to tell which of the two was read.
    assert error(dng(rgb, orientation, preview=255 - rgb), 255 - rgb) < 4
    assert error(dng(rgb, orientation, preview=255 - rgb[::3, ::3]), rgb) < 6
    assert error(dng(rgb, orientation), rgb) < 6


def test_jpeg_xl(rgb, grey, worst):
    def encoded(array, **options):
        return imagecodecs.jpegxl_encode(array, effort=2, **options)

    # An imagecodecs without these options does both by itself.
    as_linear = {"transfer": 8} if hasattr(imagecodecs.JPEGXL, "TRANSFER_FUNCTION") else {}
    not_alpha = {"extrasample": "unspecified"} if hasattr(imagecodecs.JPEGXL, "EXTRA") else {}
    alpha, clear = over_white(rgb)
    for pixels in (rgb, grey):
        assert worst(encoded(pixels, lossless=True, usecontainer=True), pixels) == 0
        assert worst(encoded(pixels, distance=0.1), pixels) < 2
        dark = quantized(linear(pixels // 3), 12)
        assert worst(encoded(dark, bitspersample=12, **as_linear), pixels // 3) < 1
        assert worst(encoded(quantized(linear(pixels), 16), **as_linear), pixels) < 1
        assert worst(encoded(linear(pixels).astype("f4")), pixels) < 1
    assert worst(encoded(np.dstack([rgb, alpha]).astype("u1")), clear) < 1
    assert worst(encoded(np.stack([rgb, 255 - rgb])), rgb) == 0
    extra_channel = np.stack([grey, 255 - grey])
    assert worst(encoded(extra_channel, planar=True, photometric="gray", **not_alpha), grey) == 0
    wide, profile = wide_gamut(STORED[6](rgb))
    jpeg = saved(wide, "JPEG", icc_profile=profile, exif=exif(TURNED), quality=100, subsampling=0)
    packed = bytes(imagecodecs.jpegxl_encode_jpeg(jpeg))
    assert worst(packed, rgb) < 2
    # Without the data that rebuilds the JPEG, libjxl gives the pixels and the profile.
    assert worst(packed.replace(b"jbrd", b"free"), rgb) < 2


@pytest.mark.parametrize(
    "content",
    [
        "ff0a00100104e4d1230e07000000800802010030004b188b15c241cae10158980a",
        "ff0a00100104e41908f41800000000020802010034004b188b15c241d2e101f6227d2b",
        "ff0a00101090c98d0802010038004b188b15c249dae501f662bd1100",
        "ff0a00101050b4080802010034004b188b15c249d2e501f6a8710e",
    ],
    ids=["PQ", "HLG", "Display P3", "linear"],
)
def test_jpeg_xl_colour_spaces(content):
    """One orange pixel, as `cjxl -d 0 -x color_space=...` writes it. imagecodecs cannot."""
    assert error(bytes.fromhex(content), np.array([[[200, 90, 40]]])) < 1


def test_a_huge_jpeg_xl_is_refused_by_its_header():
    # 30,000 rows in 18 bits, a ratio of 1 to 1, and all else as by default.
    header = 2 << 1 | 29_999 << 3 | 1 << 21 | 1 << 24
    with pytest.raises(UnreadablePhoto, match="300 megapixels"):
        load_frame(b"\xff\x0a" + header.to_bytes(9, "little"))


def test_without_the_extra_it_is_named(rgb, monkeypatch):
    files = dng(rgb), bytes(imagecodecs.jpegxl_encode(rgb, effort=1))
    for module in ("rawpy", "imagecodecs"):
        monkeypatch.setitem(sys.modules, module, None)
    for content in files:
        with pytest.raises(UnreadablePhoto, match=r"\[photos\]"):
            load_frame(content)


def test_running_out_of_memory_is_not_called_damage(rgb, monkeypatch):
    def exhausted(image):
        raise MemoryError

    monkeypatch.setattr(pillow, "describe", exhausted)
    for kind in ("JPEG", "PNG", "TIFF"):
        with pytest.raises(UnreadablePhoto, match="not enough memory"):
            load_frame(saved(rgb, kind))

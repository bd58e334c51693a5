"""Real video files, made from pictures."""

import struct
from fractions import Fraction

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

SIZE = (160, 128)
_DEFAULTS = {
    "libx264": {"x264-params": "cpu-independent=1"},  # Or its output differs from run to run.
    "mpeg2video": {"b": "2M"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:pools=1"},
}


def film(
    path,
    pictures,
    rate=10,
    codec="libx264",
    *,
    times=None,
    size=SIZE,
    encoder=None,
    matrix="ITU601",
    full_range=False,
    tags=None,
    metadata=None,
    **options,
):
    """Write pictures or PyAV frames, at `rate` or each at its second of `times`.

    `encoder` has the encoder's options, `tags` its attributes, and `options` are the muxer's.
    """
    scaler = VideoReformatter()
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update(metadata or {})
        stream = container.add_stream(codec, rate, {**_DEFAULTS.get(codec, {}), **(encoder or {})})
        context = stream.codec_context
        context.width, context.height = size
        for name, value in (tags or {}).items():
            setattr(context, name, value)
        for number, picture in enumerate(pictures):
            if isinstance(picture, Image.Image):
                picture = av.VideoFrame.from_image(picture.resize(size))
            frame = scaler.reformat(
                picture,
                format=context.pix_fmt or "yuv420p",
                dst_colorspace=matrix,
                dst_color_range="JPEG" if full_range else "MPEG",
                threads=1,
            )
            frame.pts = round(times[number] * rate) if times else number
            frame.time_base = 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """Make an MP4 file's track show its point (x, y) at (ax + cy, bx + dy)."""
    content = bytearray(path.read_bytes())
    entries = [entry << 16 for entry in (a, b, 0, c, d)]
    struct.pack_into(">5i", content, content.rindex(b"tkhd") + 44, *entries)
    path.write_bytes(content)


def pan(path, frames, share=0.1):
    """The camera moves by `share` of the photo."""
    photo = Image.open(path).convert("RGB")
    for shift in (share * i / frames for i in range(frames)):
        left, right = shift * photo.width, (1 - share + shift) * photo.width
        yield photo.resize(SIZE, box=(left, 0, right, photo.height))

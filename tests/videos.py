"""Real video files, made from pictures."""

import av
from PIL import Image


def film(path, pictures, rate=10, codec="libx264", rotation=0, **options):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, width=160, height=128)
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_image(picture.resize((160, 128)))))
        container.mux(stream.encode())
    return path


def pan(path, frames, share=0.1):
    """The camera moves by `share` of the photo."""
    photo = Image.open(path).convert("RGB")
    for shift in (share * i / frames for i in range(frames)):
        left, right = shift * photo.width, (1 - share + shift) * photo.width
        yield photo.resize((160, 128), box=(left, 0, right, photo.height))

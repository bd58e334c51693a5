"""A search's hits as a contact sheet: one page that needs nothing else."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path

from PIL import Image

from clipdiet.errors import InputError
from clipdiet.gallery.long_pictures import cut_part
from clipdiet.gallery.query import CAVEATS, Hit
from clipdiet.gallery.relevance import SearchVerdict
from clipdiet.gallery.video.reader import Video
from clipdiet.pages import PICTURES_HEAD, check_page, inline_picture, write_page
from clipdiet.runtime.pixels import Photo, load_frame

MOST_HITS = 1000

_SIDE = 320


def check_sheet(path: Path, k: int) -> None:
    """Raise before the search if its sheet could not be written."""
    if k > MOST_HITS:
        raise InputError(f"a contact sheet shows {MOST_HITS} hits at most, not {k}")
    check_page(path, "the contact sheet")


def write_sheet(
    path: Path, text: str | None, image: Photo | None, hits: Sequence[Hit], verdict: SearchVerdict
) -> None:
    """Write a page that shows the query, which is `text` or `image`, and a thumbnail a hit."""
    title = escape(text or "Like this photo")
    example = "" if image is None else _thumbnail(load_frame(image, _SIDE))
    caveat = (
        "" if verdict == "match" else f"<p><b>{CAVEATS[verdict]}</b> These are the nearest.</p>"
    )
    with ThreadPoolExecutor(2) as pool:
        figures = "\n".join(pool.map(_figure, hits))
    heading = f"<title>{title}</title>\n<h1>{title} {example}</h1>\n{caveat}\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_page(path, f"{PICTURES_HEAD}{heading}<main>\n{figures}\n</main>\n")


def _figure(hit: Hit) -> str:
    link = Path(hit.path).as_uri()
    try:
        if hit.time is None:
            frame = load_frame(hit.path, _SIDE)
            picture = _thumbnail(frame if hit.part is None else cut_part(frame, hit.part))
        else:
            with Video.open(hit.path) as video:
                picture = _thumbnail(video.frame_at(hit.time))
            link += f"#t={hit.start}"
    except InputError as error:
        picture = f"<p>{escape(getattr(error, 'reason', str(error)))}</p>"
    return (
        f'<figure><a href="{escape(link)}" title="{escape(hit.path)}">{picture}</a><figcaption>'
        f"<bdi>{escape(os.path.basename(hit.path))}</bdi> {hit.span}"
        f"<small>relevance {hit.relevance:.0%}</small>"
        "</figcaption></figure>"
    )


def _thumbnail(frame: Image.Image) -> str:
    frame.thumbnail((_SIDE, _SIDE))
    return f'<img src="{inline_picture(frame)}" alt="">'

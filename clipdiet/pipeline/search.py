"""`clipdiet search`: the photos and videos of a gallery that match a sentence or another photo."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from clipdiet.errors import Damaged, InputError
from clipdiet.gallery.contact_sheet import check_sheet, write_sheet
from clipdiet.gallery.gallery import Gallery, identity
from clipdiet.gallery.query import Hit, find_hits
from clipdiet.gallery.relevance import SearchVerdict, verdict
from clipdiet.gallery.scope import Scope, When
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.kernel import kernel_name
from clipdiet.runtime.pixels import Photo
from clipdiet.storage import StrPath, restore
from clipdiet.teachers.load import ModelSource, load_model


@dataclass(frozen=True)
class Found:
    hits: tuple[Hit, ...]
    matches: bool
    """False if nothing matches well."""
    kernel: str
    verdict: SearchVerdict
    """Tells a sure match from a doubtful one."""
    hidden: int
    """How many files would be among the hits, had the last refresh not missed them."""


def search(
    gallery: StrPath,
    text: str | None = None,
    *,
    image: Photo | None = None,
    k: int = 10,
    model: ModelSource | None = None,
    backend: Backend | None = None,
    html: StrPath | None = None,
    missing: bool = False,
    within: StrPath | Iterable[StrPath] = (),
    after: When | None = None,
    before: When | None = None,
) -> Found:
    """Find the best `k` photos and scenes of video for `text` or for `image`.

    The query is embedded by the gallery's own towers, or by any `model` of the same space. `html`
    gets a contact sheet.
    `missing` also finds the files that the last refresh missed, such as an unmounted drive's.
    `within` narrows it to some folders, and `after` and `before` to a time of taking.
    """
    if (text is None) == (image is None):
        raise InputError("search needs either a text or --image, and not both")
    if text is not None and not text.strip():
        raise InputError("the text to search for is empty")
    if k < 1:
        raise InputError(f"k must be 1 or more, not {k}")
    if html:
        check_sheet(Path(html), k)
    folder, scope = Path(gallery), Scope.of(within, after, before)
    given = load_model(model, backend) if model else None
    while True:  # A migration may swap the folder while it is being read.
        restore(folder)
        inode = identity(folder)
        try:
            with Gallery.open(folder) as opened:
                encoder = given or opened.model(backend)
                hits, hidden = find_hits(opened, encoder, text, image, k, missing, scope)
                of_teacher = opened.by_teacher
            if identity(folder) == inode:
                break
        except (InputError, OSError) as error:
            restore(folder)
            if identity(folder) != inode:
                continue
            if isinstance(error, Damaged):
                raise Damaged(f"{error}. `clipdiet index` rebuilds it from the photos.") from error
            raise
    outcome = verdict(hits[0].relevance, image is None, of_teacher) if hits else "none"
    if html:
        write_sheet(Path(html), text, image, hits, outcome)
    return Found(hits, outcome != "none", kernel_name(), outcome, hidden)

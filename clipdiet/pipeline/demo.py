"""`clipdiet demo`: the whole job, on pictures that it draws or on the user's photos."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from clipdiet.data.folders import list_folder
from clipdiet.data.signs import draw_signs
from clipdiet.errors import InputError
from clipdiet.pipeline.build import Built, build
from clipdiet.pipeline.index import Indexed, index
from clipdiet.pipeline.search import Hit, search
from clipdiet.runtime.index.index import Index
from clipdiet.runtime.model import Model
from clipdiet.storage import StrPath, is_vacant

SIGNS = 756
QUERIES = ("a yellow star on the grass", "a blue arrow on gravel", "a cat", "cofee", "motorcycles")
QUERIES_FOR_ANY_PHOTOS = ("a dog", "people outdoors", "food on a table", "a building", "the sea")

_MARKER = ".clipdiet-demo"
_PHOTOS = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "grass.png", "gravel.png", "horse.png", "hubble_deep_field.jpg"),
    *("ihc.png", "microaneurysms.png", "moon.png", "motorcycle_left.png", "motorcycle_right.png"),
    *("page.png", "retina.jpg", "rocket.jpg", "text.png"),
)


@dataclass(frozen=True)
class Demo:
    built: Built
    indexed: Indexed
    searches: dict[str, tuple[Hit, ...]]


def demo(
    data: StrPath | None = None, output: StrPath = "clipdiet-demo", queries: Sequence[str] = ()
) -> Demo:
    """Adapt the starter, export and verify it, then index and search the photos, in `output`.

    Without `data` it learns drawn signs. It then searches those among ordinary photos, which shows
    that it still knows the world.
    """
    folder = Path(output)
    if not is_vacant(folder) and not (folder / _MARKER).exists():
        raise InputError(f"{folder}: already holds something else, and will not be used")
    if data:
        list_folder(Path(data))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    photos = Path(data) if data else sample_photos(folder / "photos")

    built = build(photos if data else draw_signs(photos / "signs", SIGNS), folder / "bundle")
    model, gallery = Model.load(folder / "bundle"), folder / "photos.idx"
    if gallery.exists():  # An earlier tour's, which may be of other photos and towers.
        Index.open(gallery).close()
        shutil.rmtree(gallery)
    indexed = index(photos, gallery, model)
    asked = queries or (QUERIES_FOR_ANY_PHOTOS if data else QUERIES)
    return Demo(
        built, indexed, {text: search(gallery, text, k=3, model=model).hits for text in asked}
    )


def sample_photos(folder: Path) -> Path:
    """Copy the photos out of scikit-image's package."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in _PHOTOS:
        (folder / name).write_bytes((files("skimage") / "data" / name).read_bytes())
    return folder

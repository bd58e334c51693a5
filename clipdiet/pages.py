"""What the HTML pages that clipdiet writes share."""

import base64
import io
from pathlib import Path

from PIL import Image

from clipdiet.errors import InputError
from clipdiet.storage import replacing

_MARK = b'<!doctype html>\n<meta name="generator" content="clipdiet">'
PICTURES_HEAD = """<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  :root { color-scheme: light dark; }
  body { font: 14px/1.4 system-ui, sans-serif; margin: 1.5rem; overflow-wrap: anywhere; }
  main { display: grid; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); gap: 1rem; }
  figure { margin: 0; }
  figure img, figure p { width: 100%; aspect-ratio: 1; object-fit: contain; background: #8882; margin: 0; }
  h1 img { height: 6rem; vertical-align: middle; }
  table { margin: 1rem 0; }
  td { padding-right: 1.5rem; }
  small { display: block; opacity: .7; }
</style>
"""  # noqa: E501


def check_page(path: Path, role: str) -> None:
    """Raise if writing a page to `path` would replace a file that clipdiet did not write."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_MARK)) in (_MARK, b""):
                return
    if path.exists():
        raise InputError(f"{path}: {role} goes here, and this is something else. Move it away.")


def write_page(path: Path, page: str) -> None:
    with replacing(path) as file:
        file.write(_MARK + b"\n" + page.encode(errors="replace"))


def inline_picture(picture: Image.Image) -> str:
    """A picture as a JPEG data URL, without any of the photo's metadata."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80, comment=b"")
    return inline("jpeg", file.getvalue())


def inline(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"

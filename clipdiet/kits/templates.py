"""Copy the files that kits are made of, with values in place of their `@NAMES@`."""

import re
from pathlib import Path

_FILES = Path(__file__).with_name("files")


def copy(name: str, folder: Path, **values: object) -> None:
    """Write all of `files/name` into `folder`."""
    for path in filter(Path.is_file, (_FILES / name).rglob("*")):
        target = folder / path.relative_to(_FILES / name)
        target.parent.mkdir(parents=True, exist_ok=True)
        text = re.sub(r"@([A-Z_]+)@", lambda found: str(values[found[1]]), path.read_text("utf-8"))
        target.write_bytes(text.encode())


def c_string(text: str) -> str:
    """`text` as a C literal. Nothing in it can end the literal, or be read as a trigraph."""
    escapes = {ord('"'): '\\"', ord("\\"): "\\\\", ord("?"): "\\?"}
    pieces = (
        escapes.get(byte, chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
        for byte in text.encode(errors="replace")
    )
    return f'"{"".join(pieces)}"'

"""Caption tables as people save them: CSV, TSV, JSON Lines and COCO JSON."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from clipdiet.errors import InputError

Row = tuple[str, str]
"""A photo's name as the table gives it, and one caption."""

# In order of preference, compared without case, spaces or punctuation.
_PHOTO_COLUMNS = (
    *("filepath", "imagepath", "path", "filename", "imagefile", "imagefilename", "imagename"),
    *("image", "file", "photo", "picture", "img", "imageid"),
)
_CAPTION_COLUMNS = (
    *("caption", "captions", "text", "sentence", "sentences", "description", "comment"),
    *("alttext", "title"),
)
_NAME = r"captions([_ -].*)?"
_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 20
_GLANCE = 2**16


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it with the encoding UTF-8.") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    with _opened(path) as file:
        return file.read()


def read_sentences(path: Path) -> Iterator[str]:
    """One sentence a line, without blank lines."""
    with _opened(path) as file:
        sentences = filter(None, map(str.strip, file))
        if (first := next(sentences, None)) is None:
            raise InputError(f"{path}: holds no sentences")
        yield first
        yield from sentences


def caption_tables(paths: Sequence[Path]) -> list[Path]:
    """Those of `paths` that are named as caption tables, or else look like one, and COCO's."""
    named, coco = list(filter(is_named_as_table, paths)), [".json"]
    for path in () if named else paths:
        if re.fullmatch(rf"{_NAME}\.(xlsx?|ods|numbers|parquet)", path.name.lower()):
            raise InputError(f"{path}: this format is not read. Save it as CSV.")
    suffixes = coco if named else [*coco, ".csv", ".tsv", ".jsonl"]
    others = (path for path in paths if path.suffix.lower() in suffixes and path not in named)
    return [*named, *filter(_looks_like_table, others)]


def is_named_as_table(path: Path) -> bool:
    pattern = rf"({_NAME}|metadata)\.(csv|tsv|jsonl)|captions\.txt|.*captions.*\.json"
    return bool(re.fullmatch(pattern, path.name.lower()))


def _looks_like_table(path: Path) -> bool:
    """By its header, or for a COCO file by the keys at its two ends."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        start = file.read(_GLANCE)
        file.seek(max(len(start), path.stat().st_size - _GLANCE))
        ends = start + file.read()
    if path.suffix.lower() == ".json":
        return all(key in ends for key in (b'"file_name"', b'"image_id"', b'"caption"'))
    lines = start.decode("utf-8-sig", "replace").splitlines()[:_HEADER_WITHIN]
    # The tables of other programs have titles, comments and descriptions too.
    return any(
        _columns(re.split(f"[{_SEPARATORS}:]", line), _CAPTION_COLUMNS[:5]) for line in lines
    )


def read_table(path: Path) -> list[Row]:
    text = read_text(path)
    reader = {".jsonl": _json_lines, ".json": _json}.get(path.suffix.lower(), _delimited)
    rows = [(name.strip(), " ".join(caption.split())) for name, caption in reader(path, text)]
    return [(name, caption) for name, caption in rows if caption]


def _plain(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _columns(
    names: Iterable[object], captions_named: Sequence[str] = _CAPTION_COLUMNS
) -> tuple[int, list[int]] | None:
    """The position of the photo column, and those of `caption`, or `caption 1`, `caption 2`..."""
    plain = [_plain(name) for name in names]
    photo = next((plain.index(name) for name in _PHOTO_COLUMNS if name in plain), None)
    for wanted in captions_named:
        captions = [i for i, name in enumerate(plain) if name.rstrip("0123456789") == wanted]
        if photo is not None and captions:
            return photo, captions
    return None


def _no_columns(where: object) -> InputError:
    return InputError(f"{where}: needs a column named image and one named caption")


def _delimited(path: Path, text: str) -> Iterator[Row]:
    lines = text.split("\n")
    for skipped, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in _SEPARATORS:
            header = [cell.strip('" ') for cell in line.split(separator)]
            if columns := _columns(header):
                body = "\n".join(lines[skipped + 1 :])
                return _records(path, body, skipped + 1, separator, header, columns)
    raise _no_columns(path)


def _records(
    path: Path,
    body: str,
    lines_before: int,
    separator: str,
    header: list[str],
    columns: tuple[int, list[int]],
) -> Iterator[Row]:
    photo, captions = columns
    reader = csv.reader(io.StringIO(body), delimiter=separator, skipinitialspace=True, strict=True)
    line = lines_before + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: more cells than the header has. "
                    f"Put quotes around a caption that holds {separator!r}."
                )
            cells += [""] * len(header)
            if _columns(cells) is None:
                yield from ((cells[photo], cells[column]) for column in captions)
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: a cell that starts with a quote must end with one, "
            f"and a quote inside it must be doubled ({error})"
        ) from error


def _parse_json(where: object, text: str) -> Any:
    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{where}: not valid JSON ({error})") from error


def _object(where: object, record: Any) -> Iterator[Row]:
    columns = _columns(record) if isinstance(record, dict) else None
    if columns is None:
        raise _no_columns(where)
    values = list(record.values())
    for value in (values[column] for column in columns[1]):
        for caption in value if isinstance(value, list) else [value]:
            if not isinstance(caption, str | None):
                raise InputError(f"{where}: a caption must be text")
            yield str(values[columns[0]]), caption or ""


def _json_lines(path: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield from _object(where, _parse_json(where, line))


def _json(path: Path, text: str) -> Iterator[Row]:
    document = _parse_json(path, text)
    if isinstance(document, list):
        for number, record in enumerate(document, 1):
            yield from _object(f"{path}, item {number}", record)
        return
    try:
        names = {str(image["id"]): image["file_name"].strip() for image in document["images"]}
        for note in document["annotations"]:
            yield names[str(note["image_id"])], (note["caption"] or "").strip()
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: not COCO captions, which have images (id, file_name) and "
            f"annotations (image_id, caption): {error}"
        ) from error

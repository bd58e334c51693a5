"""The files of `--texts`: one sentence a line, or a table of translations."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from clipdiet.data.captions import HEADER_WITHIN, SEPARATORS, SURE_COLUMNS, plain_name
from clipdiet.errors import InputError
from clipdiet.storage import open_text

_ENGLISH = ("english", "en")
_TEXT = (*SURE_COLUMNS, "translation")
_LANGUAGE = ("language", "lang", "locale")
# Such as `de`, `pt-BR` or `zh_Hans`.
_CODE = re.compile(r"([a-z]{2})([-_]\w+)?")
_HOW_TO_NAME = (
    "Name its columns english and text, or each by its language, such as en, de and zh. "
    "For one sentence a line, name the file .txt."
)


@dataclass(frozen=True)
class Sentence:
    text: str
    twin: str | None = None
    """The sentence whose embedding it is taught: the English one, or another wording."""
    language: str | None = None
    """An ISO 639-1 code, if the table gives one."""
    always_trains: bool = False
    """Whether it must not be kept for validation, since nothing else teaches what it means."""


@dataclass(frozen=True)
class _Columns:
    count: int
    english: int | None
    language: int | None
    texts: dict[int, str | None]
    """The other columns of sentences, each with the language that it is named after."""


def read_lines(path: Path) -> Iterator[str]:
    """Read a file of one sentence a line, leaving out blank lines."""
    with open_text(path) as file:
        yield from (sentence.text for sentence in _at_least_one(path, _lines(file)))


def read_sentences(path: Path) -> Iterator[Sentence]:
    """Read either kind of file. An English sentence comes before its translations."""
    with open_text(path) as file:
        start = list(islice(file, HEADER_WITHIN))
        is_named_as_table = bool({".csv", ".tsv"} & set(map(str.lower, path.suffixes)))
        # In any other file, a later line is a sentence that happens to look like a header.
        if header := _find_header(path, start if is_named_as_table else start[:1]):
            line, separator, columns = header
            sentences = _table(path, chain(start[line:], file), line, separator, columns)
        elif is_named_as_table and _has_columns(start):
            raise InputError(f"{path}: is a table without a known header. {_HOW_TO_NAME}")
        else:
            sentences = _lines(chain(start, file))
        yield from _at_least_one(path, sentences)


def _lines(lines: Iterable[str]) -> Iterator[Sentence]:
    return map(Sentence, filter(None, map(str.strip, lines)))


def _at_least_one(path: Path, sentences: Iterator[Sentence]) -> Iterator[Sentence]:
    if (first := next(sentences, None)) is None:
        raise InputError(f"{path}: holds no sentences")
    return chain([first], sentences)


def _find_header(path: Path, lines: Sequence[str]) -> tuple[int, str, _Columns] | None:
    """The header's line number, the separator and the columns."""
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            cells = [cell.strip().strip('"') for cell in line.split(separator)]
            if len(cells) > 1 and (columns := _columns(path, cells)):
                return number, separator, columns
    return None


def _columns(path: Path, cells: list[str]) -> _Columns | None:
    def find(names: Sequence[str]) -> int | None:
        return next((at for at, cell in enumerate(cells) if plain_name(cell) in names), None)

    english, text, language = find(_ENGLISH), find(_TEXT), find(_LANGUAGE)
    if text is not None and (english, language) != (None, None):
        return _Columns(len(cells), english, language, {text: None})
    if english is None:
        return None
    codes = {at: _code(cell) for at, cell in enumerate(cells) if at != english and cell}
    unknown = [cells[at] for at, code in codes.items() if code is None]
    if unknown and len(codes) > 1:
        raise InputError(f"{path}: the column {unknown[0]!r} is no language. {_HOW_TO_NAME}")
    return _Columns(len(cells), english, None, codes)


def _code(name: str) -> str | None:
    match = _CODE.fullmatch(name.lower())
    return match[1] if match else None


def _has_columns(lines: Sequence[str]) -> bool:
    """Whether all lines have the same number of cells, and more than one."""
    filled = [line for line in lines if line.strip()]
    counts = ({len(cells) for cells in csv.reader(filled, delimiter=s)} for s in SEPARATORS)
    return len(filled) > 2 and any(len(found) == 1 and found != {1} for found in counts)


def _table(
    path: Path, lines: Iterable[str], lines_before: int, separator: str, columns: _Columns
) -> Iterator[Sentence]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = lines_before + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[columns.count :]):
                raise csv.Error("more cells than the header has")
            tidy = [" ".join(cell.split()) for cell in cells] + [""] * columns.count
            yield from _row(tidy, columns)
            line = lines_before + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}. Put quotes around a cell that holds {separator!r} or "
            "a quote, and double each quote inside it."
        ) from error


def _row(cells: list[str], columns: _Columns) -> Iterator[Sentence]:
    english = None if columns.english is None else cells[columns.english] or None
    if english:
        yield Sentence(english, None, "en")
    for at, language in columns.texts.items():
        if columns.language is not None:
            language = _code(cells[columns.language])
        # A column named id holds row numbers far more often than Indonesian.
        if cells[at] != english and any(map(str.isalpha, cells[at])):
            yield Sentence(cells[at], english, language)

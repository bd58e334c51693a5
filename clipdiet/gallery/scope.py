"""Which of a gallery's files a search is narrowed to: those in some folders, or of some days."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime

import numpy as np
from numpy.typing import NDArray

from clipdiet.errors import InputError
from clipdiet.gallery.catalogue import Catalogue
from clipdiet.gallery.sources import resolve_source
from clipdiet.storage import StrPath, as_paths

When = str | date
"""A `date`, a `datetime`, or text with the year first, such as 2024, 2024-06 or 2024-06-30."""

_YEAR_FIRST = re.compile(
    r"(\d{4})(?:[-/.:](\d\d?)(?:[-/.:](\d\d?)(?:[ Tt](\d\d?):(\d\d)(?::(\d\d))?)?)?)?"
)


@dataclass(frozen=True)
class Scope:
    """The files in any of `folders` that were taken from `after` on, and until `before`."""

    folders: tuple[str, ...] = ()
    after: datetime | None = None
    before: datetime | None = None

    @classmethod
    def of(
        cls, within: StrPath | Iterable[StrPath], after: When | None, before: When | None
    ) -> "Scope":
        start, end = _first_moment(after, "--after"), _first_moment(before, "--before")
        if start and end and start >= end:
            raise InputError(
                f"nothing is taken from {start} on and before {end}. For one day, give the next "
                "as --before."
            )
        return cls(
            tuple(str(resolve_source(path.expanduser())) for path in as_paths(within)), start, end
        )

    def ids(self, catalogue: Catalogue) -> NDArray[np.int64] | None:
        """The ids of its files, or None if it leaves nothing out."""
        found = None
        if self.folders:
            found = np.unique(np.concatenate([_within(catalogue, x) for x in self.folders]))
        if self.after or self.before:
            dated = self._dated(catalogue, found)
            found = dated if found is None else np.intersect1d(found, dated)
        return found

    def _dated(self, catalogue: Catalogue, among: NDArray[np.int64] | None) -> NDArray[np.int64]:
        start, end = self.after or datetime.min, self.before or datetime.max
        known, undated = catalogue.taken_between(start, end), catalogue.undated_ids()
        if not len(undated):
            return known
        from clipdiet.gallery.dates import taken  # Format 2 kept no dates, so its files are read.

        entries = catalogue.entries(undated if among is None else np.intersect1d(undated, among))
        more = [e.id for e in entries if start <= taken(e.path, e.stamp.modified) < end]
        return np.append(known, np.array(more, np.int64))


def _within(catalogue: Catalogue, folder: str) -> NDArray[np.int64]:
    ids = catalogue.ids(folder)
    if not len(ids):
        cause = "the gallery holds nothing of it" if os.path.exists(folder) else "no such folder"
        raise InputError(f"--in {folder}: {cause}")
    return ids


def _first_moment(when: When | None, option: str) -> datetime | None:
    if when is None or isinstance(when, datetime):
        return when and when.replace(tzinfo=None)
    text = str(when).strip()
    with suppress(ValueError):
        if found := _YEAR_FIRST.fullmatch(text):
            year, month, day = (int(part or 1) for part in found.groups()[:3])
            hour, minute, second = (int(part or 0) for part in found.groups()[3:])
            return datetime(year, month, day, hour, minute, second)
        if text.isdigit():
            return datetime.fromisoformat(text)
    raise InputError(
        f"{option} {text}: not a date with the year first, such as 2024, 2024-06 or 2024-06-30"
    )

"""Feed frames to a classifier: from a list of paths, from a stream of them, or from a camera."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from clipdiet import progress
from clipdiet.data.folders import list_folder
from clipdiet.errors import InputError, Skipped
from clipdiet.inspection.watch import watch, when_whole
from clipdiet.runtime.classifier import Verdict
from clipdiet.storage import StrPath

Judge = Callable[[Path], Verdict]


def list_frames(paths: Sequence[Path]) -> list[Path | Skipped]:
    """The pictures among and below `paths`, with a `Skipped` for what cannot be listed."""
    frames: list[Path | Skipped] = []
    for path in paths:
        if path.is_dir():
            listing = list_folder(path)
            frames += [*listing.photos, *listing.unreadable]
        elif path.exists() or len(paths) > 1:  # One frame that has gone must not stop the others.
            frames.append(path)
        else:
            raise InputError(f"{path}: no such file or folder")
    return frames


def classify_listed(judge: Judge, frames: Sequence[Path | Skipped]) -> list[Verdict]:
    """Classify the result of `list_frames`, with a progress report."""
    verdicts = []
    with progress.task("Classifying", len(frames)) as advance:
        for frame in frames:
            if isinstance(frame, Skipped):
                verdicts.append(Verdict(frame.path, "error", error=frame.reason))
            else:
                verdicts.append(judge(frame))
            advance(1)
    return verdicts


def classify_stream(judge: Judge, paths: Iterable[StrPath]) -> Iterator[Verdict]:
    """Classify each path as it comes, waiting for a file that is still being written."""
    return (when_whole(Path(path), judge, _is_unread) for path in paths)


def classify_watched(judge: Judge, folders: Sequence[Path], settle: float) -> Iterator[Verdict]:
    """Classify each picture that is in `folders` or arrives there. It never ends."""
    return watch(folders, judge, _is_unread, settle)


def _is_unread(verdict: Verdict) -> bool:
    return not verdict.read

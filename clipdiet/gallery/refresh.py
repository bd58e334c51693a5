"""Bring a gallery up to date with the files on disk.

An id is reserved before its vectors are stored, and stamped after, so a kill loses nothing.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from clipdiet import progress
from clipdiet.data.walk import is_video, lies_in
from clipdiet.errors import DamagedVideo, MissingExtra, Skipped, UnreadablePhoto
from clipdiet.gallery.catalogue import Entry, File, LeftOut
from clipdiet.gallery.dates import taken
from clipdiet.gallery.embedding import PhotoEmbedder
from clipdiet.gallery.gallery import Gallery
from clipdiet.gallery.scan import ChangedFile, Scan
from clipdiet.gallery.sources import Sources
from clipdiet.gallery.twins import shows_same
from clipdiet.gallery.video import predictor
from clipdiet.gallery.video.codec import FrameCoder
from clipdiet.gallery.video.moments import RATE, kept_frames, stretches
from clipdiet.gallery.video.reader import Video, check_extra
from clipdiet.runtime.encoder import Vectors
from clipdiet.storage import digest

_KEPT = "not found, so no longer a hit. It is kept in case its drive comes back; --prune drops it"
_BATCH = 256
_LATEST = 1000

Pending = tuple[File, Entry | None]
"""A file to embed, and what the gallery holds under its path."""


@dataclass
class Changes:
    """What a refresh has done. `Indexed` explains the counts."""

    added: int = 0
    reread: int = 0
    moved: int = 0
    removed: int = 0
    skipped: list[Skipped] = field(default_factory=list)
    passed_over: list[Skipped] = field(default_factory=list)
    latest: list[Vectors] = field(default_factory=list)
    """The vectors of the last photos that were added."""


@dataclass
class Refresh:
    """One refresh. `prune` drops the files that are not found, even if only out of reach."""

    gallery: Gallery
    embedder: PhotoEmbedder
    prune: bool = False
    changes: Changes = field(default_factory=Changes)

    def run(self, root: Path, everything: bool = False) -> Changes:
        """Refresh what lies in `root`. `everything` adds the files of all other folders."""
        sources = Sources.read(self.gallery.folder)
        with closing(Scan(self.gallery.catalogue, sources, root, everything)) as scan:
            self.changes.skipped += scan.skipped
            self.changes.passed_over += scan.passed_over
            with progress.task("Indexing", len(scan)) as advance:
                for batch in scan.changes(_BATCH):
                    videos = self._add_photos(self._pending(batch, scan, str(root)))
                    advance(len(batch) - len(videos))
                    for video in videos:
                        self._add_video(*video)
                        advance(1)
            self.drop(scan.unseen(gone=True))
            self._lose(scan.unseen(gone=False), self.prune)
        if not everything:
            self._finish_moves(str(root))
        return self.changes

    def drop(self, entries: list[Entry]) -> None:
        self.gallery.drop(entries)
        self.changes.removed += len(entries)

    def _lose(self, entries: list[Entry], prune: bool) -> None:
        """Drop or hide files that may only be out of reach."""
        if prune:
            self.drop(entries)
        else:
            self.gallery.catalogue.mark_missing(entry.id for entry in entries if not entry.missing)
            self.changes.skipped += [Skipped(entry.path, _KEPT) for entry in entries]

    def _finish_moves(self, root: str) -> None:
        """See to the files that did not come along when others moved out of their folder.

        They were deleted or edited on the way, or what moved was only a copy of an unmounted drive.
        So they are hidden, and pruned only if most of the folder has moved.
        """
        catalogue = self.gallery.catalogue
        for folder, moved in catalogue.moves().items():
            stayed = catalogue.ids(folder)
            others = (e for e in catalogue.entries(stayed) if not lies_in(e.path, root))
            lost = [entry for entry in others if not os.path.exists(entry.path)]
            prune = self.prune and moved >= len(stayed)
            self._lose(lost, prune)
            if prune or not lost:
                catalogue.end_move(folder)

    def _pending(self, batch: list[ChangedFile], scan: Scan, root: str) -> Iterator[Pending]:
        """The files whose contents the gallery lacks. The others are stamped or left out."""
        catalogue = self.gallery.catalogue
        known: list[tuple[int, File, int]] = []
        twins: list[LeftOut] = []
        entries = catalogue.find([change.path for change in batch])
        for change in batch:
            if change.twin and self._is_twin(change.path, change.twin):
                reason = f"the same shot as {os.path.basename(change.twin)}"
                twins.append(LeftOut(change.path, change.stamp, reason, change.twin))
                continue
            if (file := self._read(change)) is None:
                continue
            entry = entries.get(file.path)
            copies = catalogue.copies(file.digest, outside=root)
            if alias := _same_file(file.path, copies):
                twins.append(LeftOut(file.path, file.stamp, f"the same file as {alias}", alias))
                continue
            if entry is None and (entry := scan.follow_move(file, copies)):
                entry = entry._replace(path=file.path)
                self.changes.moved += _holds(entry, file)
            # Format 2 misread some kinds of file, and made no parts.
            if entry and _holds(entry, file) and entry.stamp.changed is not None:
                known.append((entry.id, file, entry.parts))
            else:
                yield file, entry
        catalogue.stamp(known)
        self.drop([entries[twin.path] for twin in twins if twin.path in entries])
        catalogue.leave_out(twins)
        self.changes.passed_over += [Skipped(twin.path, twin.reason) for twin in twins]

    def _is_twin(self, path: str, still: str) -> bool:
        codes, entry = self.gallery.codes, self.gallery.catalogue.find([still]).get(still)
        if entry is None or not os.path.isfile(path):
            return False
        (vector,) = codes.vectors([entry.id])
        return shows_same(path, vector, codes.codebook.decoder.real[-1], self.embedder.encoder)

    def _read(self, change: ChangedFile) -> File | None:
        """Hash and date a file, or list it as skipped."""
        try:
            if is_video(change.path):
                check_extra()
            if not os.path.isfile(change.path):  # Reading a pipe would never end.
                raise OSError(None, "not a file")
            checksum = digest(Path(change.path))
            return File(
                change.path, change.stamp, checksum, taken(change.path, change.stamp.modified)
            )
        except (OSError, MissingExtra) as error:
            self.changes.skipped.append(
                Skipped(change.path, str(getattr(error, "strerror", error)))
            )
            return None

    def _add_photos(self, pending: Iterator[Pending]) -> list[Pending]:
        """Embed and store the photos among `pending`, and return the videos.

        `pending` is lazy, so that each photo is hashed while those before it decode.
        """
        photos: list[Pending] = []
        videos: list[Pending] = []
        read: list[tuple[Pending, Vectors]] = []

        def paths() -> Iterator[str]:
            for file, entry in pending:
                if is_video(file.path):
                    videos.append((file, entry))
                elif (views := self.embedder.take(file.path, file.stamp)) is not None:
                    read.append(((file, entry), views))
                else:
                    photos.append((file, entry))
                    yield file.path

        embedded = list(self.embedder.embed(paths()))
        for (file, entry), views in zip(photos, embedded, strict=True):
            if isinstance(views, UnreadablePhoto):
                self._skip(file, entry, views.reason)
            else:
                read.append(((file, entry), views))
        if read:
            self.gallery.store({file: views for (file, _), views in read}, self.embedder.encoder)
        self.changes.latest = [*self.changes.latest, *(views[0] for _, views in read)][-_LATEST:]
        for (file, entry), _ in read:
            self._count(file, entry)
        return videos

    def _add_video(self, file: File, entry: Entry | None) -> None:
        catalogue = self.gallery.catalogue
        codebook = self.gallery.codes.codebook
        frames = 0
        settings = catalogue.settings()
        weights = settings.get("predictor", predictor.load_predictor().to_bytes())
        coder = FrameCoder(codebook, predictor.from_bytes(weights))

        def coded(video: Video) -> Iterator[bytes]:
            nonlocal frames
            kept = kept_frames(video, self.embedder.encoder, settings.get("fps", RATE))
            for stretch in stretches(kept, codebook):
                frames += len(stretch.tenths)
                yield coder.encode(stretch)

        try:
            with Video.open(file.path) as video:
                catalogue.spool(coded(video))
        except UnreadablePhoto as error:
            self._skip(file, entry, error.reason)
            if isinstance(error, DamagedVideo):  # Finding that out may take as long as indexing.
                catalogue.leave_out([LeftOut(file.path, file.stamp, error.reason)])
        else:
            (reserved,) = catalogue.reserve({file.path: 0})
            catalogue.put_video(reserved.id, weights, video.seconds, frames, video.damage)
            catalogue.stamp([(reserved.id, file, 0)])
            self._count(file, entry)

    def _skip(self, file: File, entry: Entry | None, reason: str) -> None:
        """List a file that cannot be decoded, and drop what it showed before it was overwritten."""
        self.changes.skipped.append(Skipped(file.path, reason))
        if entry and entry.digest != file.digest:
            self.drop([entry])

    def _count(self, file: File, entry: Entry | None) -> None:
        if entry and _holds(entry, file):
            self.changes.reread += 1
        else:
            self.changes.added += 1


def _holds(entry: Entry, file: File) -> bool:
    """Whether the codes of `entry` were made from the contents of `file`."""
    return entry.stamp.size >= 0 and entry.digest == file.digest


def _same_file(path: str, copies: list[Entry]) -> str | None:
    """The path under which the gallery already holds this very file, by way of a link."""
    others = (copy.path for copy in copies if copy.path != path)
    return next((p for p in others if os.path.realpath(p) == os.path.realpath(path)), None)

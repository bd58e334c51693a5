"""Training data as a stream of records, from folders and from WebDataset shards."""

import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from webdataset import tariterators

from clipdiet.data.folders import Sample, read_folders
from clipdiet.errors import InputError
from clipdiet.runtime.encoder import Skipped
from clipdiet.runtime.pixels import PHOTO_SUFFIXES


@dataclass(frozen=True)
class Record:
    name: str
    content: bytes
    captions: tuple[str, ...]


@dataclass(frozen=True)
class Source:
    """Folders are listed in memory. Shards are only ever streamed."""

    samples: list[Sample]
    shards: list[Path]
    skipped: list[Skipped]

    @classmethod
    def open(cls, paths: Sequence[Path]) -> "Source":
        shards = {path: _shards(path) for path in paths}
        folders = [path for path, found in shards.items() if not found]
        samples, skipped = read_folders(folders) if folders else ([], [])
        return cls(samples, [shard for found in shards.values() for shard in found], skipped)

    def __len__(self) -> int:
        """The number of files."""
        return len(self.samples) + len(self.shards)

    def files(self) -> Iterator[Iterator[Record | Skipped]]:
        """What each file holds."""
        yield from map(_read_photo, self.samples)
        yield from map(_read_shard, self.shards)


def _shards(path: Path) -> list[Path]:
    """A tar file, or those of a folder that has no photos. Beside photos they are backups."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".tar" and path.exists() else []
    found = sorted(p for p in path.glob("*.[tT][aA][rR]") if not p.name.startswith("."))
    photos = found and any(p.suffix.lower() in PHOTO_SUFFIXES for p in path.rglob("*"))
    return [] if photos else found


def _read_photo(sample: Sample) -> Iterator[Record | Skipped]:
    try:
        yield Record(str(sample.path), sample.path.read_bytes(), sample.captions)
    except OSError as error:
        yield Skipped(str(sample.path), error.strerror or "cannot be read")


def _read_shard(path: Path) -> Iterator[Record | Skipped]:
    """As img2dataset writes them: `000123.jpg`, and its caption in `000123.txt`."""
    try:
        # Opened here, because webdataset would run a name that starts with `pipe:` as a command.
        with path.open("rb") as stream:
            members = tariterators.tar_file_expander([{"url": str(path), "stream": stream}])
            for sample in tariterators.group_by_keys(members):
                name = f"{path}/{sample['__key__']}"
                photos = [value for key, value in sample.items() if f".{key}" in PHOTO_SUFFIXES]
                caption = " ".join(sample.get("txt", b"").decode("utf-8-sig", "replace").split())
                if photos:
                    yield Record(name, photos[0], (caption,) if caption else ())
                else:
                    yield Skipped(name, "has no photo")
    except (OSError, tarfile.TarError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error.args[0]).partition("\n")[0]
        raise InputError(f"{path}: not a whole WebDataset shard ({reason})") from error

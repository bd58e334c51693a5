"""Read and check all that a run is given, before any long work."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from clipdiet import progress
from clipdiet.data.captions import read_sentences
from clipdiet.data.folders import Sample, read_folders
from clipdiet.data.split import MIN_GROUPS
from clipdiet.distill.architectures import BACKBONE, IMAGE_SIZE, image_network
from clipdiet.distill.recipe import Recipe
from clipdiet.distill.teacher import DEFAULT_TEACHER, teacher_space
from clipdiet.errors import InputError
from clipdiet.export.bundle import Contents
from clipdiet.pipeline.run import open_student
from clipdiet.runtime.encoder import Skipped
from clipdiet.runtime.manifest import Bundle
from clipdiet.storage import StrPath, digest


@dataclass(frozen=True, eq=False)
class Job:
    """`samples` are in the order of their `digests`, so names and folders do not change a run."""

    samples: list[Sample]
    digests: list[bytes]
    skipped: list[Skipped]
    sentences: list[str]
    start: Contents | None
    teacher: str
    backbone: str
    image_size: int
    recipe: Recipe

    @property
    def key(self) -> str:
        start = self.start and [self.start.towers.fingerprint(t) for t in ("image", "text")]
        captions = [sample.captions for sample in self.samples]
        given = (
            self.digests,
            captions,
            self.sentences,
            start,
            teacher_space(self.teacher),
            self.recipe,
        )
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:32]


def prepare(
    data: Sequence[StrPath], start: StrPath | None, texts: StrPath | None, recipe: Recipe
) -> Job:
    samples, skipped = read_folders(data)
    sentences = list(dict.fromkeys(read_sentences(Path(texts)))) if texts else []
    bundle = None if start in (None, "none") else open_student(start or "")
    teacher, backbone, size = _settle(recipe, bundle)

    by_content: dict[bytes, Sample] = {}
    with progress.task("Checking files", len(samples)) as advance:
        for sample in samples:
            try:
                content = digest(sample.path)
            except OSError as error:
                skipped.append(Skipped(str(sample.path), error.strerror or "cannot be read"))
            else:
                first = by_content.get(content, sample)
                captions = tuple(sorted({*first.captions, *sample.captions}))
                by_content[content] = replace(first, captions=captions)
            advance(1)
    if len(by_content) < MIN_GROUPS:
        where = ", ".join(map(str, data))
        raise InputError(
            f"{where}: {len(by_content)} different photos, but {MIN_GROUPS} are needed"
        )
    digests = sorted(by_content)
    ordered, contents = [by_content[d] for d in digests], Contents.read(bundle) if bundle else None
    return Job(ordered, digests, skipped, sentences, contents, teacher, backbone, size, recipe)


def _settle(recipe: Recipe, start: Bundle | None) -> tuple[str, str, int]:
    """The teacher, the backbone and the image size."""
    if start is None or recipe.backbone:
        backbone, size = recipe.backbone or BACKBONE, recipe.image_size or IMAGE_SIZE
        image_network(backbone, size, dim=8, pretrained=False)
    if start is None:
        teacher_space(recipe.teacher or DEFAULT_TEACHER)
        return recipe.teacher or DEFAULT_TEACHER, backbone, size
    origin, size = start.manifest.origin, start.manifest.image_size
    if origin.space.startswith("local/") and not recipe.teacher:
        raise InputError(f"{start.folder}: its teacher was a local file. Name it with --teacher.")
    for name, wanted, actual in (
        ("teacher", recipe.teacher and teacher_space(recipe.teacher), origin.space),
        ("backbone", recipe.backbone, origin.backbone),
        ("image size", recipe.image_size, size),
    ):
        if wanted not in (None, actual):
            raise InputError(
                f"the model to start from has the {name} {actual}, not {wanted}. "
                "Add --from none to train a new one."
            )
    return recipe.teacher or origin.space, origin.backbone, size

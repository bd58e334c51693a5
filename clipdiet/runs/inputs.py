"""Read and check all that a run is given, before any long work."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from clipdiet import progress
from clipdiet.calibration.search import Aim
from clipdiet.data.folders import spread
from clipdiet.data.sentences import Sentence, read_sentences
from clipdiet.data.shards import Record, Source
from clipdiet.data.split import MIN_GROUPS
from clipdiet.devices.check import check
from clipdiet.devices.profile import Profile
from clipdiet.distill.corpus.classifier import check_classifier
from clipdiet.distill.presets import BASE_TEXT, PRESETS, Preset, PresetName
from clipdiet.distill.recipe import Recipe
from clipdiet.distill.student.architectures import preset_network, text_network
from clipdiet.distill.student.from_teacher import image_tower, whole_teacher
from clipdiet.errors import InputError
from clipdiet.export.bundle import Contents
from clipdiet.export.device_fit import require_fit
from clipdiet.quant.graph import Graph, Topology
from clipdiet.runs.fidelity import FLOOR
from clipdiet.runs.folder import Run, open_student
from clipdiet.runs.held_out import HeldOutSet
from clipdiet.runtime.bundle import SMALL, Bundle
from clipdiet.storage import StrPath, as_paths
from clipdiet.teachers import DEFAULT_TEACHER
from clipdiet.teachers.languages import check_languages
from clipdiet.teachers.load import load_teacher, teacher_space

_USUAL_SIZE, _USUAL_DIM = 224, 512
_CALIBRATION_SENTENCES = 1000


@dataclass(frozen=True)
class Census:
    photos: int
    captions: int
    digest: int
    """A sum over the photos and sentences, so their names, order and folders do not count."""


@dataclass(frozen=True, eq=False)
class RunInputs:
    """All that a run is given, checked, and with the teacher and the preset settled."""

    data: Sequence[Path]
    sources: tuple[Source, Source]
    """The user's own data, and general data."""
    texts: Sequence[Path]
    start: Contents | None
    """The model that a warm start begins with."""
    earlier: HeldOutSet | None
    """What the run that `start` comes from kept out of its training."""
    teacher: str
    preset_name: str
    preset: Preset | None
    """With the backbone and the image size of this run. A new `base` or `full` model has none."""
    recipe: Recipe
    aim: Aim
    quantized_image: Graph | None = None
    """The teacher's image tower, where `base` takes it from a `full` model."""

    @property
    def is_new_base(self) -> bool:
        return self.preset is None and self.preset_name == "base"

    @property
    def is_new_full(self) -> bool:
        return self.preset is None and self.preset_name == "full"

    @property
    def classifier(self) -> str | None:
        """The second teacher, which only a new image tower has."""
        wanted = self.preset and self.start is None and self.recipe.losses.prototypes
        return self.preset.classifier if self.preset and wanted else None

    def sentences(self) -> Iterator[Sentence]:
        """Those of the user's files of texts, without any in a language that was left out."""
        wanted = self.recipe.languages
        for sentence in chain.from_iterable(map(read_sentences, self.texts)):
            if not wanted or sentence.language in (None, *wanted):
                yield sentence

    def sentences_to_embed(self) -> Iterator[Sentence]:
        """All of `sentences`, unless the text tower is the teacher's, which learns nothing."""
        if not self.is_new_full:
            return self.sentences()
        texts = sorted({sentence.text for sentence in self.sentences()})
        return map(Sentence, spread(texts, _CALIBRATION_SENTENCES))

    def check_fit(self, profile: Profile) -> None:
        """Raise if the towers that training will give cannot fit the device."""
        towers = self.topologies.items()
        require_fit(finding for name, tower in towers for finding in check(tower, profile, name))

    @cached_property
    def topologies(self) -> dict[str, Topology]:
        """The towers that training will give, if the embeddings are of the usual size."""
        if self.start:
            return {name: graph.topology for name, graph in self.start.towers.graphs.items()}
        if self.is_new_base:
            kept = self.quantized_image or image_tower(load_teacher(self.teacher))
            text = text_network(np.zeros(_USUAL_DIM, np.float32), BASE_TEXT)
            return {"image": kept.topology, "text": text.topology}
        if self.preset is None:
            networks = whole_teacher(load_teacher(self.teacher)).networks
            return {name: network.topology for name, network in networks.items()}
        image = preset_network(self.preset, _USUAL_DIM, pretrained=False)
        text = text_network(np.zeros(_USUAL_DIM, np.float32), self.preset.text)
        return {"image": image.topology, "text": text.topology}

    @cached_property
    def census(self) -> Census:
        """Read all the files once. Raises for too few photos."""
        total = sum(_number((s.text, s.twin) if s.twin else s.text) for s in self.sentences())
        photos = captions = 0
        distinct: set[bytes] = set()
        with progress.task("Checking files", sum(map(len, self.sources))) as advance:
            for general, source in enumerate(self.sources):
                for file in source.files():
                    for record in (entry for entry in file if isinstance(entry, Record)):
                        digest = hashlib.sha256(record.content).digest()
                        total += _number((general, digest, sorted(record.captions)))
                        photos += 1
                        captions += len(record.captions)
                        if not general and len(distinct) < MIN_GROUPS:
                            distinct.add(digest)
                    advance(1)
        if len(distinct) < MIN_GROUPS:
            where = ", ".join(map(str, self.data))
            raise InputError(
                f"{where}: {len(distinct)} different photos, but {MIN_GROUPS} are needed"
            )
        return Census(photos, captions, total)

    def key(self) -> str:
        """A digest of all that goes in, by which a run is resumed. Raises for too few photos."""
        start = self.start and [self.start.towers.fingerprint(t) for t in ("image", "text")]
        given: tuple[object, ...] = (
            self.census.digest,
            start,
            bool(self.earlier),
            teacher_space(self.teacher),
            self.recipe,
        )
        if self.preset is None:
            given += (self.aim,)
        if self.is_new_base:
            image = (
                self.quantized_image and hashlib.sha256(self.quantized_image.to_bytes()).digest()
            )
            given += (image,)
        return f"{_number(given):064x}"[:32]


def _number(thing: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(thing).encode()).digest())


def prepare(
    data: Sequence[Path],
    general: Sequence[Path],
    start: StrPath | None,
    texts: StrPath | Sequence[StrPath] | None,
    recipe: Recipe,
    profile: Profile | None = None,
    floor: float = FLOOR,
) -> RunInputs:
    """Open a run's data and its starting model, and check that the recipe agrees with them."""
    if not data:
        raise InputError("no folder of photos was given")
    sources = Source.open(data), Source.open(general)
    if start == "starter" and recipe.preset not in (None, "tiny"):
        start = _in_package(recipe)
    bundle = None if start in (None, "none") else open_student(start or "")
    image = None
    if bundle and (recipe.preset, bundle.manifest.origin.preset) == ("base", "full"):
        recipe = replace(recipe, teacher=_teacher_of_full(recipe, bundle))
        image, bundle = Contents.read(bundle).towers.image, None
    teacher, name, preset = _for_warm_start(recipe, bundle) if bundle else _for_new_student(recipe)
    contents = Contents.read(bundle) if bundle else None
    files = as_paths(texts or ())
    earlier = Run.open(start).held_out_set() if bundle and start and Run.is_at(start) else None
    if recipe.languages:
        if preset:
            raise InputError(
                "--languages trims a teacher's vocabulary, so it needs --preset full or base"
            )
        check_languages(recipe.languages)
    aim = Aim(floor, profile.takes_16_bits if profile else None)
    inputs = RunInputs(
        data, sources, files, contents, earlier, teacher, name, preset, recipe, aim, image
    )
    if profile:
        inputs.check_fit(profile)
    return inputs


def _in_package(recipe: Recipe) -> Path | None:
    """The package's `small`, unless the recipe asks for a student of another kind."""
    small = PRESETS["small"]
    is_alike = (
        recipe.preset == "small"
        and recipe.teacher in (None, small.teacher)
        and recipe.backbone in (None, small.backbone)
        and recipe.image_size in (None, small.image_size)
        and recipe.backbone_depth == 1
    )
    return SMALL if is_alike else None


def _for_new_student(recipe: Recipe) -> tuple[str, PresetName, Preset | None]:
    """The teacher, and the student that is made anew."""
    name = recipe.preset or "tiny"
    teacher = recipe.teacher or (PRESETS[name].teacher if name in PRESETS else DEFAULT_TEACHER)
    teacher_space(teacher)  # Raises for an unknown teacher.
    if name not in PRESETS:
        if recipe.backbone or recipe.image_size or recipe.backbone_depth != 1:
            raise InputError(
                f"{name} has the teacher's own image tower, and takes no backbone or size"
            )
        return teacher, name, None
    preset = PRESETS[name]
    if recipe.backbone not in (None, preset.backbone):
        preset = replace(preset, backbone=recipe.backbone or "", image_size=_USUAL_SIZE)
    size = recipe.image_size or preset.image_size
    preset = replace(preset, image_size=size, backbone_depth=recipe.backbone_depth)
    if preset != PRESETS[name]:
        preset_network(preset, dim=8, pretrained=False)  # Raises for an unsupported backbone.
    if recipe.classifier:
        check_classifier(recipe.classifier)
        preset = replace(preset, classifier=recipe.classifier)
    return teacher, name, preset


def _teacher_of_full(recipe: Recipe, full: Bundle) -> str:
    """The teacher of the `full` model whose image tower a `base` model takes."""
    if full.manifest.origin.is_trained_on:
        raise InputError(f"{full.folder}: was trained on, so its image tower is not the teacher's")
    return _for_warm_start(replace(recipe, preset=None), full)[0]


def _for_warm_start(recipe: Recipe, start: Bundle) -> tuple[str, str, Preset]:
    """The teacher and the student of the model to start from, which the recipe must agree with."""
    origin = start.manifest.origin
    size = start.manifest.image_size
    if origin.space.startswith("local/") and not recipe.teacher:
        raise InputError(f"{start.folder}: its teacher was a local file. Name it with --teacher.")
    for name, wanted, actual in (
        ("preset", recipe.preset, origin.preset),
        ("teacher", recipe.teacher and teacher_space(recipe.teacher), origin.space),
        ("backbone", recipe.backbone, origin.backbone),
        ("image size", recipe.image_size, size),
    ):
        if wanted not in (None, actual):
            raise InputError(
                f"the model to start from has the {name} {actual}, not {wanted}. "
                "Add --from none to train a new one."
            )
    if recipe.backbone_depth != 1:
        raise InputError("backbone_depth shapes a new student. Add --from none to train one.")
    preset = replace(PRESETS["tiny"], backbone=origin.backbone, image_size=size)
    return recipe.teacher or origin.space, origin.preset, preset

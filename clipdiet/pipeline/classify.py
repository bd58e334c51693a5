"""`clipdiet classify`: judge frames by label names, by examples, or by an exported classifier."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clipdiet.devices.profile import Profile, load_profile
from clipdiet.errors import InputError, Skipped
from clipdiet.inspection import frames
from clipdiet.inspection.checks import ExportedFile
from clipdiet.inspection.choose import first_that_fits, towers_for
from clipdiet.inspection.embedded_graph import read_graph
from clipdiet.inspection.examples import from_examples
from clipdiet.inspection.export import export_classifier, target_notes, targets
from clipdiet.inspection.fit import FittedClassifier
from clipdiet.inspection.heatmaps import HeatmapFolder
from clipdiet.inspection.labels import from_labels
from clipdiet.inspection.limit import (
    Proof,
    check_limit,
    limit_notes,
    moved,
    proof,
    require_sight,
    tile_notes,
)
from clipdiet.inspection.task import Task
from clipdiet.inspection.tower import ImageTower
from clipdiet.inspection.watch import SETTLE_SECONDS
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.bundle import Finding
from clipdiet.runtime.classifier import Classifier, Verdict
from clipdiet.runtime.encoder import Encoder
from clipdiet.runtime.model import Model
from clipdiet.runtime.tiles import Box, Layout, Tiling
from clipdiet.storage import StrPath, as_paths
from clipdiet.teachers.load import ModelSource, load_model


@dataclass(frozen=True)
class Classification:
    """What `classify` returns."""

    results: Iterable[Verdict]
    """A list. For an iterator of paths or a watched folder, an iterator that judges on demand."""
    classifier: Classifier
    """For further frames. Its `card` has the labels and the leave-one-out trial."""
    notes: tuple[str, ...]
    skipped: tuple[Skipped, ...]
    """Examples that were passed over. A frame never is: it gets an error row."""
    exported: tuple[ExportedFile, ...]
    proof: Proof | None = None
    """What an inspector caught of defects that it had not learnt from."""
    findings: tuple[Finding, ...] = ()
    """How it fits its device, if one was named."""


def classify(
    inputs: StrPath | Iterable[StrPath] = (),
    *,
    labels: str | Sequence[str] | None = None,
    examples: StrPath | None = None,
    classifier: StrPath | None = None,
    model: ModelSource | None = None,
    backbone: str | None = None,
    size: int | None = None,
    device: StrPath | None = None,
    backend: Backend | None = None,
    false_alarm_rate: float | None = None,
    limit: float | None = None,
    good: str | None = None,
    region: Box | tuple[int, int, int, int] | None = None,
    tile: Tiling | None = None,
    overlap: float | None = None,
    watch: bool = False,
    settle: float = SETTLE_SECONDS,
    heatmaps: StrPath | None = None,
    export: StrPath | Sequence[StrPath] = (),
) -> Classification:
    """Judge `inputs`, which are pictures and folders, by one of `labels`, `examples`, `classifier`.

    With no inputs it only learns, and exports if asked to.
    """
    if [labels, examples, classifier].count(None) != 2:
        raise InputError(
            "give one of --examples FOLDER (a subfolder of pictures a class, or good parts alone), "
            "--labels a,b or --classifier FILE"
        )
    if labels is not None and (false_alarm_rate, limit) != (None, None):
        raise InputError("a false-alarm rate or a limit is set from --examples, not from names")
    if classifier is not None and (model or backend):
        raise InputError("--classifier is a finished file: it takes no --model or --backend")
    if examples is None and (backbone or size is not None or device):
        raise InputError("--backbone, --size and --device go with --examples")
    if model and backbone:
        raise InputError("choose one of --model and --backbone")
    if not 0 <= settle <= 3600:
        raise InputError("--settle must be from 0 to 3600 seconds")
    check_limit(limit, false_alarm_rate)
    layout = Layout().with_options(region, tile, overlap)
    paths = [] if isinstance(inputs, Iterator) else as_paths(inputs)
    if watch and not (paths and all(map(Path.is_dir, paths))):
        raise InputError("--watch takes folders, and they must exist")
    listed = [] if watch else frames.list_frames(paths)
    drawer = None
    if heatmaps:
        drawer = HeatmapFolder.open(Path(heatmaps), paths, as_paths(examples or ()))
    files = targets(as_paths(export))
    profile = load_profile(device) if device else None
    encoder = _load(model, ships=bool(files or device)) if model or labels is not None else None

    if classifier is not None:
        loaded = Classifier.load(classifier)
        graph = read_graph(Path(classifier), loaded.card) if files else None
        layout = loaded.card.layout.with_options(region, tile, overlap)
        fitted = moved(FittedClassifier(loaded.using(layout, good), graph), None, false_alarm_rate)
    elif examples is not None:
        task = Task.open(examples, good, false_alarm_rate, layout)
        fitted = _learn(task, encoder, backbone, size, profile, backend)
    else:
        assert encoder
        fitted = from_labels(labels or "", encoder, layout=layout, good=good, backend=backend)
    fitted = moved(fitted, limit, None)
    card = fitted.classifier.card
    if drawer and not card.inspection:
        raise InputError(
            "--heatmaps needs an inspector. Make one from --examples with a good class."
        )
    exported: tuple[ExportedFile, ...] = ()
    if files and fitted.graph:
        require_sight(card)
        exported = export_classifier(fitted.graph, card, files, fitted.check_inputs())

    results: Iterable[Verdict]
    judge = partial(drawer.classify, fitted.classifier) if drawer else fitted.classifier.classify
    notes = [*limit_notes(card)] if examples is not None else []
    notes += [*fitted.notes, *target_notes(as_paths(export))]
    if watch:
        results = frames.classify_watched(judge, paths, settle)
    elif isinstance(inputs, Iterator):
        results = frames.classify_stream(judge, inputs)
    else:
        results = frames.classify_listed(judge, listed)
        notes += tile_notes(card, max((len(result.tiles) for result in results), default=0))
    return Classification(
        results,
        fitted.classifier,
        tuple(notes),
        fitted.skipped,
        exported,
        proof(card),
        fitted.findings,
    )


def _load(model: ModelSource | None, ships: bool) -> Encoder:
    encoder = load_model(model or "starter")
    if ships and not isinstance(encoder, Model):
        raise InputError("the teacher cannot be exported. `build --preset full` makes it 8-bit.")
    return encoder


def _learn(
    task: Task,
    encoder: Encoder | None,
    backbone: str | None,
    size: int | None,
    profile: Profile | None,
    backend: Backend | None,
) -> FittedClassifier:
    given = ImageTower.of(encoder) if encoder else None
    if backbone:
        from clipdiet.distill.student.backbone import backbone_tower  # It loads torch.

        given = backbone_tower(backbone, task)
    fits = (from_examples(task, tower, backend) for tower in towers_for(task, given, size, profile))
    return first_that_fits(fits, profile)

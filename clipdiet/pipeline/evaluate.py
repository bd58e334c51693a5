"""`clipdiet eval`: a model's recall, top-1 and search by a name, or a classifier's errors."""

from dataclasses import dataclass, replace
from pathlib import Path

from clipdiet.data.folders import Sample, read_folders
from clipdiet.data.questions import Questions, Scores
from clipdiet.errors import InputError, Skipped
from clipdiet.inspection.fit import FittedClassifier
from clipdiet.inspection.judge import Judgement, judge
from clipdiet.inspection.limit import check_limit, moved
from clipdiet.inspection.page import write_judgement
from clipdiet.pages import check_page
from clipdiet.runtime.backends import Backend
from clipdiet.runtime.classifier import Classifier
from clipdiet.runtime.encoder import Encoder
from clipdiet.storage import StrPath
from clipdiet.teachers.load import ModelSource, load_model, load_teacher


@dataclass(frozen=True, kw_only=True)
class Evaluation(Scores):
    """What `evaluate` measured."""

    photos: int
    captions: int
    classes: int
    skipped: tuple[Skipped, ...]
    with_teacher: dict[str, Scores]
    """If a teacher was given: its own scores, and those of each tower with its other one."""


def evaluate(
    data: StrPath,
    model: ModelSource = "starter",
    *,
    backend: Backend | None = None,
    teacher: str | None = None,
) -> Evaluation:
    """Measure `model` on a folder with captions or, if it has none, with a subfolder a class.

    `teacher` names the model's teacher, or is `own`. It shows which of the towers loses more.
    """
    samples, skipped = read_folders([data])
    captioned = any(sample.captions for sample in samples)
    if not captioned:
        samples = _in_classes(data, samples, skipped)
    encoder = load_model(model, backend)
    other = _teacher_of(encoder, teacher) if teacher else None
    encoded = encoder.encode_readable([sample.path for sample in samples])
    read = [samples[i] for i in encoded.positions]
    if not any(sample.captions or not captioned for sample in read):
        first = encoded.skipped[0]
        raise InputError(
            f"{data}: no photo to measure on can be read ({first.path}: {first.reason})"
        )
    if captioned:
        questions = Questions.from_captions(read)
    else:
        classes = sorted({str(sample.label) for sample in samples})
        questions = Questions.from_labels([str(sample.label) for sample in read], classes)
    photos, texts = encoded.vectors, questions.embed(encoder.encode_sentences)
    with_teacher = {}
    if other:
        their_photos = other.encode_readable([sample.path for sample in read]).vectors
        their_texts = questions.embed(other.encode_sentences)
        with_teacher = {
            "teacher": questions.score(their_photos, their_texts),
            "image tower": questions.score(photos, their_texts),
            "text tower": questions.score(their_photos, texts),
        }
    count = len(questions.sentences)
    return Evaluation(
        **vars(questions.score(photos, texts)),
        photos=len(read),
        captions=count if captioned else 0,
        classes=0 if captioned else count,
        skipped=(*skipped, *encoded.skipped),
        with_teacher=with_teacher,
    )


def evaluate_classifier(
    data: StrPath,
    classifier: StrPath | Classifier,
    *,
    masks: StrPath | None = None,
    limit: float | None = None,
    false_alarm_rate: float | None = None,
    html: StrPath | None = None,
) -> Judgement:
    """Measure a classifier on a folder with a subfolder of good frames, and one for each defect.

    `html` is where to write a page with the threshold curve and the worst frames.
    """
    check_limit(limit, false_alarm_rate)
    if html:
        check_page(Path(html), "the page")
    loaded = classifier if isinstance(classifier, Classifier) else Classifier.load(classifier)
    loaded = moved(FittedClassifier(loaded), limit, false_alarm_rate).classifier
    found, rows = judge(Path(data), loaded, Path(masks) if masks else None)
    if not html:
        return found
    name = "The classifier" if isinstance(classifier, Classifier) else Path(classifier).name
    write_judgement(Path(html), f"{name} on {Path(data).resolve().name}", found, rows, loaded)
    return replace(found, page=str(html))


def _in_classes(data: StrPath, samples: list[Sample], skipped: list[Skipped]) -> list[Sample]:
    """The samples that lie in a class folder. The others are added to `skipped`."""
    cause = f" ({skipped[0].path}: {skipped[0].reason})" if skipped else ""
    loose = [sample for sample in samples if sample.label is None]
    skipped += [Skipped(str(sample.path), "not in a class folder") for sample in loose]
    labelled = [sample for sample in samples if sample.label is not None]
    if len({sample.label for sample in labelled}) < 2:
        raise InputError(f"{data}: eval needs captions, or two or more class folders{cause}")
    return labelled


def _teacher_of(encoder: Encoder, name: str) -> Encoder:
    if name == "own" and encoder.space.startswith("local/"):
        raise InputError("the model's teacher was a local file. Name it with --teacher.")
    teacher = load_teacher(encoder.space if name == "own" else name)
    if teacher.space != encoder.space:
        raise InputError(f"the model's teacher is {encoder.space}, not {teacher.space}")
    return teacher

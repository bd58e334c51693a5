"""A run's folder.

run.json     marks the folder as a run
work/        decoded photos and checkpoints, until training ends
result/      replaced as a whole: student/ (a bundle), result.json, probe.safetensors (the
             held-out set), float.pt (the weights before calibration) and diagnostics.svg
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from clipdiet.calibration.sensitivity import LayerSensitivity
from clipdiet.distill.train.stages import FLOAT_FILE
from clipdiet.errors import Damaged, InputError, Skipped
from clipdiet.export.bundle import Contents, write_bundle
from clipdiet.runs.charts import chart, diagnostics_panels
from clipdiet.runs.diagnostics import Diagnostics
from clipdiet.runs.forgetting import BeforeAfter
from clipdiet.runs.held_out import HeldOutSet
from clipdiet.runtime.bundle import Bundle, Figures, locate
from clipdiet.storage import (
    StrPath,
    digest,
    is_vacant,
    locked,
    read_record,
    replacing_folder,
    write_record,
)

FORMAT_VERSION = 1
_MARKER = "run.json"
_RESULT = "result.json"
_HELD_OUT = "probe.safetensors"


@dataclass(frozen=True)
class _Marker:
    format: str = "clipdiet-run"
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Counts:
    """The number of photos in each part of a run's split."""

    train: int
    validation: int
    held_out: int


@dataclass(frozen=True)
class TeacherCost:
    """What it takes to run the teacher, for the report to set beside the student's."""

    parameters: int
    milliseconds: float = field(compare=False)
    """For one photo, in torch, on the device that trained."""
    device: str


@dataclass(frozen=True)
class CalibrationTrial:
    """One method of choosing ranges that `calibrate` tried on a run.

    An error is the mean of 1 - cosine between an INT8 tower and the same one unrounded.
    """

    method: str
    photos: int
    compared_on: int
    error_before: float
    error_after: float
    adopted: bool
    text_error_before: float | None = None
    text_error_after: float | None = None
    quality_before: float | None = None
    quality_after: float | None = None
    wide: tuple[str, ...] = ()
    """The layers that have 16 bits."""
    sensitivity: dict[str, tuple[LayerSensitivity, ...]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """What a finished run stores in `result.json`."""

    format: str = "clipdiet-run"
    format_version: int = FORMAT_VERSION
    key: str
    """A digest of everything that went in."""
    photos: Counts
    skipped: tuple[Skipped, ...]
    validation_losses: dict[str, list[float]]
    kept_start: bool
    """Whether training failed to beat the model that it started from, which is then the student."""
    figures: tuple[Figures, ...]
    notes: tuple[str, ...]
    calibrations: tuple[CalibrationTrial, ...] = ()
    diagnostics: Diagnostics | None = None
    gain: tuple[BeforeAfter, ...] = ()
    """The starting model against the student, on the new photos."""
    forgetting: tuple[BeforeAfter, ...] = ()
    """The same on old photos, and on synthetic ones."""
    teacher: TeacherCost | None = None

    @property
    def advice(self) -> tuple[str, ...]:
        return self.diagnostics.advice if self.diagnostics else ()


@dataclass(frozen=True)
class Run:
    """A run's folder, finished or not."""

    folder: Path

    @classmethod
    def open(cls, folder: StrPath) -> "Run":
        read_record(Path(folder, _MARKER), _Marker, "run", FORMAT_VERSION)
        return cls(Path(folder))

    @staticmethod
    def is_at(folder: StrPath) -> bool:
        return (locate(folder) / _MARKER).is_file()

    @classmethod
    def check_target(cls, folder: Path) -> None:
        """Raise unless `folder` is free or holds a run."""
        if not is_vacant(folder):
            try:
                cls.open(folder)
            except InputError as error:
                raise InputError(
                    f"{error}, so it will not be used. Choose another folder."
                ) from error

    @classmethod
    @contextmanager
    def writing(cls, folder: Path) -> Iterator["Run"]:
        """Make or open a run, as its only writer. Bad input leaves no new run behind."""
        cls.check_target(folder)
        existed = folder.exists()
        new = is_vacant(folder)
        folder.mkdir(parents=True, exist_ok=True)
        if new:
            write_record(folder / _MARKER, _Marker())
        with locked(folder / "lock", folder):
            try:
                yield cls(folder)
            except InputError:
                if new and not any(folder.glob("work/*.*pt")):
                    shutil.rmtree(folder)
                    if existed:
                        folder.mkdir()
                raise

    @property
    def finished(self) -> bool:
        return (self.folder / "result").is_dir()

    def result(self) -> RunResult:
        return read_record(self._finished(_RESULT), RunResult, "run", FORMAT_VERSION)

    @property
    def student_folder(self) -> Path:
        return self._finished("student")

    def student(self) -> Bundle:
        """The bundle that holds the run's student, as ONNX files."""
        return Bundle.open(self.student_folder)

    def held_out_set(self) -> HeldOutSet:
        """The held-out and validation photos, once their checksum has passed."""
        path = self._finished(_HELD_OUT)
        try:
            if digest(path).hex().encode() != path.with_suffix(".sha256").read_bytes():
                raise Damaged(f"{path}: damaged (wrong checksum)")
        except FileNotFoundError as error:
            raise Damaged(f"{self.folder}: damaged ({error.filename} is missing)") from error
        return HeldOutSet.load(path)

    @property
    def float_weights(self) -> Path | None:
        """The file of the float student's weights, if the run had one."""
        path = self._finished(FLOAT_FILE)
        return path if path.exists() else None

    def work(self, key: str) -> Path:
        """The folder for checkpoints, emptied if they came from inputs with another `key`."""
        work = self.folder / "work"
        if not (work / key).exists():
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            (work / key).touch()
        return work

    def commit(
        self, result: RunResult, student: Contents, held_out: HeldOutSet, weights: Path | None
    ) -> None:
        """Replace the run's result as a whole. `weights` is the float student's file, if any."""
        with replacing_folder(self.folder / "result") as fresh:
            if weights:
                shutil.copyfile(weights, fresh / FLOAT_FILE)
            write_bundle(fresh / "student", student, ["onnx"])
            held_out.save(fresh / _HELD_OUT)
            (fresh / _HELD_OUT).with_suffix(".sha256").write_text(digest(fresh / _HELD_OUT).hex())
            if result.diagnostics:
                panels = [*diagnostics_panels(result.diagnostics).values()]
                (fresh / "diagnostics.svg").write_text(chart(panels), "utf-8")
            write_record(fresh / _RESULT, result)

    def _finished(self, name: str) -> Path:
        if not self.finished:
            raise InputError(f"{self.folder}: training has not finished. Run it again to resume.")
        return self.folder / "result" / name


def open_student(source: StrPath) -> Bundle:
    """The bundle of a run, a bundle itself, or a model of the package."""
    return Run.open(source).student() if Run.is_at(source) else Bundle.open(source)

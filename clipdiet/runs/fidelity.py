"""Measure the files of a bundle on the held-out photos of the run that it was exported from."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from clipdiet import progress
from clipdiet.distill.student.student import Student
from clipdiet.errors import CheckFailed, InputError
from clipdiet.export.bundle import Contents
from clipdiet.export.formats import (
    embedder,
    runtime_name,
)
from clipdiet.runs.folder import Run, RunResult
from clipdiet.runs.held_out import Embedded, HeldOutSet
from clipdiet.runtime.bundle import SUFFIXES, Bundle, Figures, Format
from clipdiet.runtime.model import text_feeds

FLOOR = 0.98


@dataclass(frozen=True, eq=False)
class Measured:
    """What a run's held-out photos say about a bundle's files."""

    result: RunResult
    held_out: HeldOutSet
    embedded: Embedded
    """The embeddings from the first format's files."""
    figures: list[Figures]
    """The files' figures, and then those of the models that the run compared them with."""
    fidelity: dict[Format, dict[str, float]]
    """For each format, each tower's mean cosine with the float student."""

    def require_floor(self, floor: float) -> None:
        """Raise if any file is further from the float student than a mean cosine of `floor`."""
        for kind, cosines in self.fidelity.items():
            for tower, cosine in cosines.items():
                if not cosine >= floor:
                    raise CheckFailed(
                        f"{tower}{SUFFIXES[kind]} keeps a mean cosine of {cosine:.4f} with the "
                        f"float student on held-out data, below the floor of {floor}, at the best "
                        "ranges that were found. Give more photos like yours, or lower --floor."
                    )


def check_floor(floor: float) -> None:
    if not 0 <= floor <= 1:
        raise InputError(f"the floor is a cosine from 0 to 1, not {floor}")


def measure(bundle: Bundle, contents: Contents, run: Run, held_out: HeldOutSet) -> Measured:
    """Run each format's files on `held_out`, and compare them with the teacher and the student."""
    result = run.result()
    embedded = dict(_embed_with_files(bundle, contents, held_out))
    figures = [held_out.figures(name, vectors) for name, vectors in embedded.items()]
    figures += [others for others in result.figures if others.model != "trained"]
    kinds = bundle.manifest.formats
    ours, theirs = embedded[_label(kinds[0])], held_out.teacher
    crossed = {
        "its image tower, with the teacher's texts": replace(theirs, photos=ours.photos),
        "its text tower, with the teacher's photos": replace(ours, photos=theirs.photos),
    }
    figures += [held_out.figures(name, vectors) for name, vectors in crossed.items()]
    wanted = _embed_before_rounding(contents, run, held_out)
    fidelity = {kind: embedded[_label(kind)].cosines(wanted) for kind in kinds}
    return Measured(result, held_out, ours, figures, fidelity)


def _embed_before_rounding(contents: Contents, run: Run, held_out: HeldOutSet) -> Embedded:
    """The float student's embeddings. A run that never had one gives the unrounded student's."""
    if contents.origin.preset == "full" and not contents.origin.is_trained_on:
        return held_out.teacher
    student = Student.from_towers(contents.towers)
    weights = run.float_weights
    reference = student.float_student(weights) if weights else student.unrounded()
    return held_out.embed_student(reference, contents.vocabulary.tokenizer(), contents.origin)


def _label(kind: Format) -> str:
    return f"{kind} in {runtime_name(kind)}"


def _embed_with_files(
    bundle: Bundle, contents: Contents, held_out: HeldOutSet
) -> Iterator[tuple[str, Embedded]]:
    """Each format's files on the held-out photos, and the first format's through the codebook."""
    towers, codebook = contents.towers, contents.codebook
    kinds = bundle.manifest.formats
    tokenizer, table = contents.vocabulary.tokenizer(), towers.embeddings
    with progress.task("Measuring", len(kinds)) as advance:
        for kind in kinds:
            image, text = (
                embedder(kind, bundle.folder / (tower + SUFFIXES[kind]), graph)
                for tower, graph in towers.graphs.items()
            )
            embedded = held_out.embedded(
                image({"pixels": photo[None]} for photo in held_out.pixels),
                lambda texts, text=text: text(text_feeds(texts, tokenizer, table)),  # type: ignore[misc]
            )
            yield _label(kind), embedded
            if codebook and kind == kinds[0]:
                stored = replace(embedded, photos=codebook.decode(codebook.encode(embedded.photos)))
                yield f"{kind}, photos as {codebook.code_bytes}-byte codes", stored
            advance(1)

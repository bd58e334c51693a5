"""End a run: measure the student as files, choose the model and codebook, and commit them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from clipdiet import progress
from clipdiet.data.disk_array import Positions, chunks, some
from clipdiet.data.metrics import agreement, top_k
from clipdiet.data.prompts import generated_prompts, rival_prompts
from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.database import TextKind
from clipdiet.distill.corpus.dictionary import with_dictionary
from clipdiet.distill.train.stages import ENOUGH_PHOTOS, FLOAT_FILE, Plan, Stages
from clipdiet.distill.train.trainer import Curve
from clipdiet.export.bundle import Contents, load_as_onnx
from clipdiet.quant.pq.train import MIN_VECTORS, train_codebook, usual_code_bytes
from clipdiet.runs.diagnostics import diagnose
from clipdiet.runs.folder import Counts, Run, RunResult, TeacherCost
from clipdiet.runs.forgetting import BeforeAfter, compare, on_synthetic
from clipdiet.runs.held_out import MOST_QUERIES, HeldOutSet
from clipdiet.runs.inputs import RunInputs
from clipdiet.runs.provenance import origin
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.model import Model
from clipdiet.runtime.pixels import Filter
from clipdiet.runtime.pq.codebook import Codebook
from clipdiet.runtime.score_scale import ScoreScale
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.teachers.measure_scale import distance_and_lead

_CODEBOOK_PHOTOS = 20_000
# The top-10 overlap on old photos that a new codebook may cost.
_CODEBOOK_LOSS = 0.01


@dataclass(frozen=True)
class Traits:
    """What a bundle and its report have to know of the teacher."""

    image_filter: Filter
    logit_scale: float
    cost: TeacherCost


def conclude(
    run: Run, key: str, inputs: RunInputs, stages: Stages, curves: dict[str, Curve], traits: Traits
) -> None:
    """Write the result of `run`. It holds the starting model, unless the student beats that."""
    student, corpus, plan = stages.student, stages.corpus, stages.plan
    made_from = origin(inputs, corpus)
    vocabulary = _vocabulary(inputs, corpus, plan)
    trained = Contents(student.to_towers(), vocabulary, made_from, image_filter=traits.image_filter)
    model = load_as_onnx(trained, stages.folder)
    rivals = model.encode_texts(rival_prompts())
    scale = ScoreScale(traits.logit_scale, *distance_and_lead(model, rivals))
    trained = replace(trained, score_scale=scale, rivals=rivals)
    reserved = HeldOutSet.of(corpus, corpus.split, unseen=inputs.is_new_base)
    if inputs.is_new_full:
        reserved = reserved.with_few_queries()
    embedded = {"trained": reserved.embed(model), "teacher": reserved.teacher}
    start = load_as_onnx(inputs.start, stages.folder) if inputs.start else None
    if start:
        embedded["start"] = reserved.embed(start)
    float_file = stages.folder / FLOAT_FILE
    weights = float_file if float_file.exists() else None
    if weights:
        in_float = student.float_student(weights)
        embedded["float"] = reserved.embed_student(in_float, model.tokenizer, made_from)

    kept_start = start is not None and not reserved.prefers(embedded["trained"], embedded["start"])
    # Without old photos, nothing could tell what a new codebook does to them.
    no_old_photos = plan.continual and not len(corpus.general.validation)
    if inputs.start and kept_start:
        chosen = inputs.start
    elif inputs.start and (plan.keep_ranges or no_old_photos):
        chosen = replace(trained, codebook=inputs.start.codebook)
    else:
        chosen = replace(trained, codebook=_choose_codebook(model, inputs, stages))

    held_out = reserved.only_held_out()
    on_held_out = {name: reserved.held_out_part(vectors) for name, vectors in embedded.items()}
    result = RunResult(
        key=key,
        photos=Counts(len(corpus.train), len(corpus.split.validation), len(corpus.split.held_out)),
        skipped=tuple(corpus.skipped),
        validation_losses={stage: curve.validation for stage, curve in curves.items()},
        kept_start=kept_start,
        figures=tuple(held_out.figures(name, vectors) for name, vectors in on_held_out.items()),
        notes=tuple(_notes(plan, no_old_photos, kept_start)),
        diagnostics=diagnose(reserved, embedded["trained"], embedded.get("float"), curves),
        teacher=traits.cost,
    )
    if start and not kept_start:
        before, after = on_held_out["start"], on_held_out["trained"]
        result = replace(
            result,
            gain=tuple(compare(held_out, before, after, "new photos, held out")),
            forgetting=tuple(_forgetting(inputs, corpus, start, model)),
        )
    chosen = replace(chosen, notes=result.notes)
    run.commit(result, chosen, reserved, None if kept_start else weights)


def _vocabulary(inputs: RunInputs, corpus: Corpus, plan: Plan) -> Vocabulary:
    """The one that ships. A new student gets a dictionary, and a warm start may keep its own."""
    if inputs.start and not (plan.train_text and inputs.start.vocabulary.words):
        return inputs.start.vocabulary
    return with_dictionary(corpus) if inputs.preset else corpus.vocabulary


def _forgetting(
    inputs: RunInputs, corpus: Corpus, start: Model, model: Model
) -> Iterator[BeforeAfter]:
    """Compare the two models on old photos that this run did not train on, real ones first."""
    general = HeldOutSet.of(corpus, corpus.general) if len(corpus.general.held_out) else None
    real = {"general photos": general, "photos of the earlier run": inputs.earlier}
    for whose, reserved in real.items():
        if reserved:
            old = reserved.only_held_out()
            yield from compare(old, old.embed(start), old.embed(model), f"{whose}, held out")
    yield on_synthetic(start, model, inputs.recipe.seed)


def _notes(plan: Plan, no_old_photos: bool, kept_start: bool) -> Iterator[str]:
    if not plan.train_text:
        yield f"Fewer than {ENOUGH_PHOTOS} photos have captions: the text tower is kept."
    if plan.keep_ranges:
        yield (
            f"There are fewer than {ENOUGH_PHOTOS} photos: the codebook and the activation ranges "
            "of the starting model are kept."
        )
    elif no_old_photos:
        yield "There are no general photos to try a new codebook on: the old one is kept."
    if kept_start:
        yield (
            "Training did not measurably beat the starting model on unseen photos, "
            "so that model is kept unchanged."
        )


def _choose_codebook(model: Model, inputs: RunInputs, stages: Stages) -> Codebook:
    """A new codebook, unless the starting model's serves the validation photos better."""
    corpus, plan = stages.corpus, stages.plan
    texts = _codebook_queries(corpus)
    # A new model's embeddings in float are at hand, and serve as well as those of its file.
    in_float = stages.float_vectors if inputs.preset else corpus.photo_targets.unit
    embed = in_float if plan.fresh or not inputs.preset else partial(_embed, model, corpus)
    if inputs.is_new_full:
        queries = corpus.text_targets.unit(texts)
    else:
        queries = model.encode_texts(corpus.database.texts(texts))
    gallery = _enough_for_a_codebook(embed(corpus.train[:_CODEBOOK_PHOTOS]), inputs.recipe.seed)
    new = train_codebook(gallery, queries, usual_code_bytes(model.dim), seed=inputs.recipe.seed)
    old = inputs.start.codebook if inputs.start else None
    if not old:
        return new
    if plan.continual:
        lead_on_old_photos = _lead(new, old, embed(corpus.general.validation), queries)
        if lead_on_old_photos < -_CODEBOOK_LOSS:
            return old
    return old if _lead(new, old, embed(corpus.split.validation), queries) < 0 else new


def _codebook_queries(corpus: Corpus) -> Positions:
    """Some training texts of each kind, and all the generated prompts."""
    kinds = [some(corpus.database.of_kind(kind), MOST_QUERIES) for kind in TextKind]
    generated = corpus.database.positions(generated_prompts())
    return np.concatenate([*kinds, generated[generated >= 0]])


def _enough_for_a_codebook(gallery: Vectors, seed: int) -> Vectors:
    """`gallery`, or noisy copies of it if it is too small to place the centroids."""
    if len(gallery) >= MIN_VECTORS:
        return gallery
    repeated = np.resize(gallery, (MIN_VECTORS, gallery.shape[1]))
    noise = np.random.default_rng(seed).normal(0, gallery.std(0).mean() / 2, repeated.shape)
    return unit(repeated + noise)


def _lead(new: Codebook, old: Codebook, photos: Vectors, queries: Vectors) -> float:
    """How much more of the exact top 10 a search finds through `new` than through `old`."""
    exact = top_k(queries, photos, 10)

    def overlap(codebook: Codebook) -> float:
        stored = codebook.decode(codebook.encode(photos))
        return float(agreement(top_k(queries, stored, 10), exact).mean())

    return overlap(new) - overlap(old)


def _embed(model: Model, corpus: Corpus, photos: Positions) -> Vectors:
    vectors = []
    with progress.task("Embedding photos", len(photos)) as advance:
        for part in chunks(photos, 32):
            vectors.append(model.encode_pixels(corpus.pixels[part]))
            advance(len(part))
    return np.concatenate(vectors)

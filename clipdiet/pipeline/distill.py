"""`clipdiet distill`: from folders of photos to a run that holds an integer student."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import torch

from clipdiet import progress
from clipdiet.data.folders import spread
from clipdiet.data.metrics import agreement, top_k
from clipdiet.data.prompts import generated_prompts, prompt
from clipdiet.distill import architectures, vocabulary
from clipdiet.distill.corpus import Corpus, build_corpus, decode
from clipdiet.distill.recipe import Recipe
from clipdiet.distill.stages import Plan, keep_freed_memory, train
from clipdiet.distill.student import Student, TextTower
from clipdiet.distill.teacher import Teacher
from clipdiet.distill.token_table import initial_table
from clipdiet.export.bundle import Contents, draft
from clipdiet.pipeline.job import Job, prepare
from clipdiet.pipeline.probe import Embedded, Probe
from clipdiet.pipeline.provenance import origin
from clipdiet.pipeline.run import Counts, Result, Run
from clipdiet.quant.codebook import MIN_VECTORS, train_codebook
from clipdiet.runtime.codebook import Codebook
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.model import Model
from clipdiet.storage import StrPath, as_paths

# With fewer photos, a warm start keeps its codebook and ranges. With fewer captioned photos, it
# keeps its text tower.
ENOUGH_PHOTOS = 1000

_MOST_QUERIES = 3000
_CODEBOOK_PHOTOS = 20_000


def distill(
    data: StrPath | Sequence[StrPath],
    output: StrPath,
    *,
    start: StrPath | None = "starter",
    texts: StrPath | None = None,
    recipe: Recipe | None = None,
) -> Result:
    """Train a student on the photos in `data`, into the run folder `output`.

    `start` is a bundle, a run, `starter`, or None for the pretrained backbone. The same call
    resumes a run that was stopped, and returns at once for one that has finished.
    """
    Run.check_target(Path(output))
    job = prepare(as_paths(data), start, texts, recipe or Recipe())
    key = job.key
    with Run.writing(Path(output)) as run:
        if not (run.finished and run.result().key == key):
            work = run.work(key)
            with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay its own.
                run.commit(*_distill(job, key, work))
            shutil.rmtree(work)
        return run.result()


def _distill(job: Job, key: str, work: Path) -> tuple[Result, Contents, Probe]:
    keep_freed_memory()
    photos = decode(job.samples, job.digests, job.image_size, work / "pixels.u8")
    captioned = sum(bool(sample.captions) for sample in photos.samples)
    plan = Plan(
        fresh=job.start is None,
        train_text=job.start is None or captioned >= ENOUGH_PHOTOS,
        keep_ranges=job.start is not None and len(photos.samples) < ENOUGH_PHOTOS,
    )
    teacher = Teacher(job.teacher)
    corpus = build_corpus(photos, [*job.sentences, *_prompts(plan, job.recipe)], teacher)
    student = (
        Student.from_towers(job.start.towers) if job.start else _new_student(job, teacher, corpus)
    )
    teacher.unload()
    curves = train(student, corpus, plan, job.recipe, work)

    source = origin(job, teacher.space, len(photos.samples))
    trained = Contents(student.to_towers(), vocabulary.tokenizer_json(), source)
    model, probe = draft(trained, work), _probe(corpus, job.sentences)
    embedded = {"trained": probe.embed(model), "teacher": probe.teacher}
    if job.start:
        embedded["start"] = probe.embed(draft(job.start, work))
    kept = job.start is not None and not probe.prefers(embedded["trained"], embedded["start"])
    notes = _notes(plan, kept)
    if job.start and (kept or plan.keep_ranges):
        chosen = job.start if kept else replace(trained, codebook=job.start.codebook)
    else:
        chosen = replace(trained, codebook=_codebook(model, corpus, job))

    held_out, sides = probe.only_held_out(), corpus.split
    result = Result(
        key=key,
        photos=Counts(len(sides.train), len(sides.validation), len(sides.held_out)),
        skipped=(*job.skipped, *photos.skipped),
        validation_losses=curves,
        kept_start=kept,
        figures=tuple(held_out.figures(n, probe.held_out_part(e)) for n, e in embedded.items()),
        notes=notes,
    )
    return result, replace(chosen, notes=notes), probe


def _notes(plan: Plan, kept_start: bool) -> tuple[str, ...]:
    notes = []
    if not plan.train_text:
        notes.append(f"Fewer than {ENOUGH_PHOTOS} photos have captions: the text tower is kept.")
    if plan.keep_ranges:
        notes.append(
            f"There are fewer than {ENOUGH_PHOTOS} photos: the codebook and the activation ranges "
            "of the starting model are kept."
        )
    if kept_start:
        notes.append(
            "Training did not measurably beat the starting model on unseen photos, "
            "so that model is kept unchanged."
        )
    return tuple(notes)


def _prompts(plan: Plan, recipe: Recipe) -> list[str]:
    objects = [prompt(name.lower(), i) for i, name in enumerate(open_clip.IMAGENET_CLASSNAMES)]
    # Captions hold a few thousand words. A text tower has to learn the others from somewhere.
    words = list(vocabulary.whole_words())[: recipe.vocabulary_words if plan.train_text else 0]
    phrased = [prompt(word, turn) for turn, word in enumerate(words[::8])]
    return [*generated_prompts(), *objects, *words, *phrased]


def _new_student(job: Job, teacher: Teacher, corpus: Corpus) -> Student:
    torch.manual_seed(job.recipe.seed)
    image = architectures.image_network(job.backbone, job.image_size, teacher.dim)
    text = architectures.text_network(corpus.text_targets[corpus.training_texts].mean(0))
    return Student(
        image, TextTower(text, initial_table(teacher, corpus, architectures.TOKEN_WIDTH))
    )


def _probe(corpus: Corpus, sentences: Sequence[str]) -> Probe:
    """Its queries are captions, else the user's sentences, else prompts that suit the photos."""
    photos, held_out = corpus.split.held_out + corpus.split.validation, len(corpus.split.held_out)
    captioned = 2 * sum(bool(corpus.captions[photo]) for photo in photos[:held_out]) >= held_out
    position = {text: i for i, text in enumerate(corpus.texts)}
    if captioned:
        asked = [(text, i) for i, photo in enumerate(photos) for text in corpus.captions[photo]]
    elif given := [text for text in sentences if text in position]:
        asked = [(position[text], -1) for text in spread(given, _MOST_QUERIES)]
    else:
        apt = [(int(text), i) for i, photo in enumerate(photos) for text in corpus.apt_texts[photo]]
        asked = sorted(dict(reversed(apt)).items())
    texts, owners = map(list, zip(*asked, strict=True))
    teacher = Embedded(corpus.photo_targets[photos], corpus.text_targets[texts])
    queries = [corpus.texts[text] for text in texts]
    pixels = np.asarray(corpus.pixels[photos])
    return Probe(pixels, held_out, queries, np.array(owners, np.int64), captioned, teacher)


def _codebook(model: Model, corpus: Corpus, job: Job) -> Codebook:
    """A new codebook, unless the starting model's serves the validation photos better."""
    rng = np.random.default_rng(job.recipe.seed)
    gallery = _embed(model, corpus, corpus.split.train[:_CODEBOOK_PHOTOS])
    if len(gallery) < MIN_VECTORS:  # Too few to place the centroids: add photos like them.
        repeated = np.resize(gallery, (MIN_VECTORS, model.dim))
        gallery = unit(repeated + rng.normal(0, gallery.std(0).mean() / 2, repeated.shape))
    own = [corpus.texts[text] for photo in corpus.split.train for text in corpus.captions[photo]]
    everything = [corpus.texts[text] for text in corpus.training_texts]
    kinds = (own + job.sentences, generated_prompts(), everything)
    queries = model.encode_texts([text for kind in kinds for text in spread(kind, _MOST_QUERIES)])
    candidates = [train_codebook(gallery, queries, seed=job.recipe.seed)]
    if job.start and job.start.codebook:
        candidates.append(job.start.codebook)
    unseen = _embed(model, corpus, corpus.split.validation)
    truth = top_k(queries, unseen, 10)

    def overlap(codebook: Codebook) -> float:
        found = top_k(queries, codebook.decode(codebook.encode(unseen)), 10)
        return float(agreement(found, truth).mean())

    return max(candidates, key=overlap)


def _embed(model: Model, corpus: Corpus, photos: list[int]) -> Vectors:
    vectors = []
    with progress.task("Embedding photos", len(photos)) as advance:
        for photo in photos:
            vectors.append(model.encode_pixels(corpus.pixels[photo][None]))
            advance(1)
    return np.concatenate(vectors)

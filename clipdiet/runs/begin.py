"""Begin a run: make its corpus and its student, and plan the stages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clipdiet.cluster import Cluster
from clipdiet.data.disk_array import some
from clipdiet.data.sentences import Sentence
from clipdiet.distill.continual.stages import ContinualStages
from clipdiet.distill.corpus import generated
from clipdiet.distill.corpus.build import build_corpus
from clipdiet.distill.corpus.corpus import Corpus, CorpusFiles
from clipdiet.distill.corpus.database import TextKind
from clipdiet.distill.presets import BASE_TEXT
from clipdiet.distill.recipe import Recipe
from clipdiet.distill.student import architectures
from clipdiet.distill.student.from_teacher import image_tower, whole_teacher
from clipdiet.distill.student.student import Student, TextTower
from clipdiet.distill.train.init_tokens import initial_table, table_from_rows
from clipdiet.distill.train.stages import ENOUGH_PHOTOS, Plan, Stages, keep_freed_memory
from clipdiet.distill.train.text_stages import TextStages
from clipdiet.quant.qat.network import Network
from clipdiet.runs.conclude import Traits
from clipdiet.runs.cost import announce_cost, teacher_cost
from clipdiet.runs.inputs import RunInputs
from clipdiet.runtime.encoder import Vectors
from clipdiet.runtime.pixels import Filter
from clipdiet.runtime.score_scale import CLIP_SCALE
from clipdiet.runtime.tokens import Vocabulary
from clipdiet.teachers.clip_tokenizer import tokenizer_json
from clipdiet.teachers.languages import trim
from clipdiet.teachers.load import load_teacher
from clipdiet.teachers.teacher import Teacher


def begin(inputs: RunInputs, work: Path, cluster: Cluster) -> tuple[Stages, Traits]:
    """Make the corpus in `work`, and the student, ready to train. The teacher is not kept."""
    keep_freed_memory()
    teacher = load_teacher(inputs.teacher, cluster)
    stages = (_begin_student if inputs.preset else _begin_from_teacher)(inputs, teacher, work)
    return stages, Traits(
        _image_filter(inputs, teacher), teacher.logit_scale, teacher_cost(teacher)
    )


def _begin_student(inputs: RunInputs, teacher: Teacher, work: Path) -> Stages:
    """For `tiny`, `small` and every warm start."""
    start, cluster = inputs.start, teacher.cluster
    # Without a dictionary, so that the text tower also learns typos as they are typed.
    vocabulary = replace(start.vocabulary, words="") if start else Vocabulary(tokenizer_json())

    def prompts(with_vocabulary: bool) -> list[Sentence]:
        # More words than the token table has rows would only crowd each other.
        assert inputs.preset
        rows = len(start.towers.token_table) if start else inputs.preset.text.token_rows
        words, nouns = (min(rows, n) for n in (inputs.recipe.vocabulary_words, inputs.recipe.nouns))
        fitting = replace(inputs.recipe, vocabulary_words=words, nouns=nouns)
        return generated.for_student(fitting, with_vocabulary)

    corpus, plan = _corpus(inputs, teacher, work, vocabulary, prompts)
    recipe = _in_teachers_range(inputs.recipe, teacher)
    if start is None:
        student, rows = cluster.first(lambda: _new_student(inputs, teacher, corpus))
        second = inputs.classifier
        return Stages(
            student, corpus, plan, recipe, work, cluster, teacher_rows=rows, classifier=second
        )
    student = Student.from_towers(start.towers)
    if not plan.continual:
        return Stages(student, corpus, plan, recipe, work, cluster)
    earlier = inputs.earlier
    old_photos = list(earlier.pixels[earlier.held_out_count :]) if earlier else []
    return ContinualStages(student, corpus, plan, recipe, work, cluster, old_photos)


def _begin_from_teacher(inputs: RunInputs, teacher: Teacher, work: Path) -> Stages:
    """For `base` and `full`. A tower may be refused, and that should not wait for the corpus."""
    recipe, cluster = _in_teachers_range(inputs.recipe, teacher), teacher.cluster
    vocabulary, table = teacher.vocabulary, teacher.token_table()
    if recipe.languages:
        texts = (sentence.text for sentence in inputs.sentences())
        vocabulary, kept = trim(vocabulary, recipe.languages, texts)
        table = table[kept]
    if inputs.is_new_full:
        student = whole_teacher(teacher)
        student.text = TextTower(student.text.network, table, None).eval()
        prompts = generated.for_calibration()
        corpus, plan = _corpus(inputs, teacher, work, vocabulary, lambda _: prompts)
        return Stages(student, corpus, plan, recipe, work, cluster)

    quantized = inputs.quantized_image
    image = Network.from_graph(quantized) if quantized else image_tower(teacher)
    prompts = generated.for_base(recipe, vocabulary)
    corpus, plan = _corpus(inputs, teacher, work, vocabulary, lambda _: prompts)

    def new_text_tower() -> tuple[TextTower, Tensor]:
        torch.manual_seed(recipe.seed)
        network = architectures.text_network(_typical(corpus), BASE_TEXT, vocabulary.spec.length)
        own_table, rows, teacher_rows = table_from_rows(table, corpus, BASE_TEXT)
        return TextTower(network, own_table, rows), teacher_rows

    text, teacher_rows = cluster.first(new_text_tower)
    student = Student(image, text).eval()
    return TextStages(
        student, corpus, plan, recipe, work, cluster, bool(quantized), teacher_rows=teacher_rows
    )


def _corpus(
    inputs: RunInputs,
    teacher: Teacher,
    work: Path,
    vocabulary: Vocabulary,
    prompts: Callable[[bool], list[Sentence]],
) -> tuple[Corpus, Plan]:
    """`prompts` gives the generated texts, given whether the text tower trains."""

    def sentences(files: CorpusFiles) -> Iterator[tuple[Sentence, TextKind]]:
        return chain(
            zip(inputs.sentences_to_embed(), repeat(TextKind.SENTENCE)),
            zip(prompts(_plan(inputs, files).train_text), repeat(TextKind.PROMPT)),
        )

    def announce() -> None:
        trains_text = not inputs.start or inputs.census.captions >= ENOUGH_PHOTOS
        announce_cost(inputs, teacher, prompts(trains_text), trains_text)

    teacher.cluster.first(announce)
    size = (inputs.preset or teacher).image_size
    image_filter = _image_filter(inputs, teacher)
    corpus = build_corpus(
        work / "corpus",
        inputs.sources,
        sentences,
        size,
        image_filter,
        vocabulary,
        teacher,
        inputs.recipe,
    )
    return corpus, teacher.cluster.first(lambda: _plan(inputs, corpus))


def _image_filter(inputs: RunInputs, teacher: Teacher) -> Filter:
    if inputs.start:
        return inputs.start.image_filter
    return "bicubic" if inputs.preset else teacher.image_filter


def _in_teachers_range(recipe: Recipe, teacher: Teacher) -> Recipe:
    """A recipe's temperature is for CLIP's cosines."""
    factor = CLIP_SCALE.logit_scale / teacher.logit_scale
    losses = replace(recipe.losses, temperature=recipe.losses.temperature * factor)
    return replace(recipe, losses=losses)


def _plan(inputs: RunInputs, files: CorpusFiles) -> Plan:
    fresh = inputs.start is None
    continual = not fresh and inputs.recipe.continual
    # Replayed photos are no reason to change more of a model.
    photos, captioned = files.database.count_photos(with_general=not continual)
    return Plan(
        fresh=fresh,
        train_text=fresh or captioned >= ENOUGH_PHOTOS,
        keep_ranges=not fresh and photos < ENOUGH_PHOTOS,
        calibrate_only=inputs.is_new_full,
        continual=continual,
        aim=inputs.aim,
    )


def _new_student(inputs: RunInputs, teacher: Teacher, corpus: Corpus) -> tuple[Student, Tensor]:
    preset = inputs.preset
    assert preset
    torch.manual_seed(inputs.recipe.seed)
    image = architectures.preset_network(preset, teacher.dim)
    text = architectures.text_network(_typical(corpus), preset.text)
    table, rows, teacher_rows = initial_table(teacher, corpus, preset.text)
    return Student(image, TextTower(text, table, rows)).eval(), teacher_rows


def _typical(corpus: Corpus) -> Vectors:
    """The mean of the teacher's embeddings of texts."""
    return corpus.text_targets.unit(some(np.arange(corpus.training_texts), 10_000)).mean(0)

"""What went into a student, for its manifest. No path, caption or file name goes in."""

from clipdiet.distill.corpus.corpus import Corpus
from clipdiet.distill.corpus.database import TextKind
from clipdiet.distill.student.timm_models import timm_terms
from clipdiet.runs.inputs import RunInputs
from clipdiet.runtime.bundle import Ingredient, Origin
from clipdiet.teachers.names import find_checkpoint

_WORDNET_TERMS = "The WordNet licence of Princeton University."
_WORDS_TERMS = "For words.txt alone: the WordNet licence, and CC BY-SA 4.0."
_USERS_TERMS = "Those of whoever supplied them."


def origin(inputs: RunInputs, corpus: Corpus) -> Origin:
    """List the teacher, the backbone or starting model, and the data, each with its terms."""
    checkpoint = find_checkpoint(inputs.teacher)
    space = checkpoint.space
    backbone = inputs.preset.backbone if inputs.preset else space
    ingredients = [Ingredient("teacher", space, checkpoint.terms)]
    if inputs.start:
        towers = inputs.start.towers
        warm = Ingredient("warm start", towers.fingerprint("image"), "Those of the entries above.")
        ingredients = [*inputs.start.origin.ingredients, warm]
    elif inputs.preset:
        ingredients.append(Ingredient("backbone", backbone, timm_terms(backbone)))
    if inputs.classifier:
        terms = timm_terms(inputs.classifier)
        ingredients.append(Ingredient("second teacher", inputs.classifier, terms))
    ingredients.append(Ingredient("sentences", "prompts that clipdiet generates", "MIT"))
    if inputs.recipe.nouns and not (inputs.start or inputs.is_new_full):
        ingredients.append(Ingredient("sentences", "nouns from WordNet 3.0", _WORDNET_TERMS))
    if inputs.preset and not inputs.start:
        ingredients.append(Ingredient("words", "those of WordNet 3.0 and wordfreq", _WORDS_TERMS))
    sentences = sum(
        len(corpus.database.of_kind(kind)) for kind in (TextKind.CAPTION, TextKind.SENTENCE)
    )
    supplied = [Ingredient("photos", f"{corpus.photos} photos", _USERS_TERMS)]
    if sentences:
        supplied.append(
            Ingredient("sentences", f"{sentences} captions and sentences", _USERS_TERMS)
        )
    ingredients += inputs.recipe.credits or supplied
    return Origin(space, inputs.preset_name, backbone, tuple(dict.fromkeys(ingredients)))

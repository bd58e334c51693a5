"""What went into a student, for its manifest. No path, caption or file name goes in."""

import timm

from clipdiet.pipeline.job import Job
from clipdiet.runtime.manifest import Ingredient, Origin

_OPENAI_TERMS = "MIT. OpenAI's model card puts any deployed use out of its scope."
_UNKNOWN_TERMS = "See its publisher's model card."
_USERS_TERMS = "Those of whoever supplied them."


def origin(job: Job, space: str, photos: int) -> Origin:
    if job.start:
        towers = job.start.towers
        warm = Ingredient("warm start", towers.fingerprint("image"), "Those of the entries above.")
        ingredients = [*job.start.origin.ingredients, warm]
    else:
        config = timm.get_pretrained_cfg(job.backbone)
        licence = f"{config.license}. " if config and config.license else ""
        ingredients = [
            Ingredient(
                "teacher", space, _OPENAI_TERMS if space.endswith("/openai") else _UNKNOWN_TERMS
            ),
            Ingredient(
                "backbone", job.backbone, licence + "The data it was trained on has its own."
            ),
        ]
    ingredients.append(Ingredient("sentences", "prompts that clipdiet generates", "MIT"))
    sentences = len(job.sentences) + sum(len(sample.captions) for sample in job.samples)
    supplied = [Ingredient("photos", f"{photos} photos", _USERS_TERMS)]
    if sentences:
        supplied.append(
            Ingredient("sentences", f"{sentences} captions and sentences", _USERS_TERMS)
        )
    ingredients += job.recipe.credits or supplied
    return Origin(space, "tiny", job.backbone, tuple(dict.fromkeys(ingredients)))

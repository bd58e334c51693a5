"""The range of a model's cosines, by which a threshold that suits one model is put to another."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

# No trained model comes near this factor, and an untrained one would pass any.
_MOST_STRETCH = 2.0


@dataclass(frozen=True)
class ScoreScale:
    """What a model's scores are like. `teachers/measure_scale.py` measures it."""

    logit_scale: Annotated[float, Field(gt=0)]
    """The factor from cosines to logits that the teacher was trained with."""
    photo_distance: Annotated[float, Field(ge=0)]
    """1 - cosine between unrelated photos, in the mean."""
    lead: float
    """By how many deviations a photo's true description beats other queries, in the mean."""

    def distance(self, tuned: float, on: "ScoreScale") -> float:
        """This model's equivalent of a distance between photos that was `tuned` on another."""
        return tuned * _stretch(self.photo_distance, on.photo_distance)

    def cosine(self, tuned: float, on: "ScoreScale") -> float:
        """The same for a cosine between photos."""
        return 1 - self.distance(1 - tuned, on)

    def lead_over(self, other: "ScoreScale") -> float:
        """How many times as far a true description stands out as it does for `other`."""
        return _stretch(self.lead, other.lead)


def _stretch(own: float, other: float) -> float:
    return min(_MOST_STRETCH, max(1 / _MOST_STRETCH, own / other))


# The two models on which clipdiet's thresholds were tuned.
STUDENT_SCALE = ScoreScale(100, 0.337, 2.37)
"""That of a `tiny` student. One whose bundle states no scale is taken to have it."""
CLIP_SCALE = ScoreScale(100, 0.49, 3.72)
"""That of `ViT-B-32/openai`."""

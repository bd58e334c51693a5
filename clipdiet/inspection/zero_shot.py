"""The zero-shot head: the nearest label's text, if it stands out from background texts."""

import numpy as np

from clipdiet.inspection.head import Balls, Features, HeadBuilder, Reals
from clipdiet.quant.graph import Affine, Graph
from clipdiet.runtime.score_scale import STUDENT_SCALE, ScoreScale

_SCORES = Affine(1 / 8, 48)
# A label must beat the background texts' mean by so many times their own mean excess over it.
_MARGIN = 6.0
# A frame is blank within this squared distance of a blank picture, at STUDENT_SCALE.
_BLANK_LIMIT = 0.06


def zero_shot_head(
    labels: Reals, background: Reals, blanks: Features, zero_point: int, scale: ScoreScale
) -> Graph:
    """Build the head, which scores each label and then "none of these".

    `labels` and `background` are unit text vectors, [n, dim]. The features are the embedding alone.
    Both sides of the comparison grow with its length, so it need not be normalised.
    """
    dim = labels.shape[1]
    head = HeadBuilder.on_features(dim)
    length = float(np.linalg.norm(blanks - float(zero_point), axis=1).mean())
    embedding = head.linear("features", np.ones(dim), -zero_point, Affine(1 / 128, zero_point))

    def similarities(texts: Reals, affine: Affine) -> str:
        matrix = (texts - background.mean(0)) * (scale.logit_scale / length / affine.scale)
        return head.linear(embedding, matrix, 0, affine)

    classes = similarities(labels, _SCORES)
    excess = similarities(background, Affine(1 / 8, 0))  # The zero point makes it a ReLU.
    averaging = np.full((1, len(background)), _MARGIN / len(background))
    threshold = head.linear(excess, averaging, 0, _SCORES)

    # Centred on the blanks, and magnified, since the square of a small step rounds to nothing.
    gain = 64 * np.sqrt(dim) / length
    with_squares = head.with_squares(head.centred("features", blanks.mean(0), np.full(dim, gain)))
    blank_rows = head.values(with_squares, blanks)
    limit = scale.distance(_BLANK_LIMIT, on=STUDENT_SCALE)
    balls = Balls.around(list(blank_rows[:, None]), limit * (gain * length) ** 2)
    blankness = head.nearness(with_squares, balls, 2048, _SCORES)
    head.with_none(classes, [threshold, blankness])
    return head.graph

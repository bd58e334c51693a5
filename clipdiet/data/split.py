"""Split photos by groups of near-duplicates, so that no burst lies on both sides of a split."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from clipdiet.errors import InputError
from clipdiet.runtime.encoder import Vectors, unit
from clipdiet.runtime.pixels import Pixels

MIN_GROUPS = 12
SHARE = 0.15
MOST_VALIDATION = 300
MOST_HELD_OUT = 500

_THUMBNAIL = 16
_SAME_LAYOUT = 0.95
_SAME_CONTENT = 0.88


@dataclass(frozen=True)
class Split:
    """Positions of photos. Validation stops training; held-out photos give the figures."""

    train: list[int]
    validation: list[int]
    held_out: list[int]


def layout(pixels: Pixels) -> Vectors:
    """A unit vector of where a photo's edges are, which survives recompression and exposure."""
    grey = Image.fromarray(pixels).convert("F").resize((_THUMBNAIL,) * 2, Image.Resampling.BOX)
    values = np.asarray(grey)
    return unit(np.concatenate([np.diff(values, axis=axis).ravel() for axis in (0, 1)]))


def near_duplicate_groups(embeddings: Vectors, layouts: Vectors) -> NDArray[np.int32]:
    """A group number for each photo. Chains count: a slow pan is one group.

    Two photos are linked if their embeddings or their layouts nearly agree. Every picture from one
    fixed camera has nearly the same of both, so they are compared less their mean.
    """
    count = len(embeddings)
    contents, shapes = (unit(x - x.mean(0)) for x in (embeddings, layouts))
    groups = np.arange(count, dtype=np.int32)
    step = max(1, 2**22 // count)
    for start in range(0, count, step):
        rows, rest = slice(start, start + step), slice(start, None)
        cosines = embeddings[rows] @ embeddings[rest].T
        linked = (cosines > 0.9) & (contents[rows] @ contents[rest].T > _SAME_CONTENT)
        linked |= (cosines > 0.8) & (shapes[rows] @ shapes[rest].T > _SAME_LAYOUT)
        linked |= cosines > 0.999
        a, b = (groups[start + side] for side in np.nonzero(linked))
        links = coo_array((np.ones(len(a), bool), (a, b)), shape=(count, count))
        groups = connected_components(links, directed=False)[1][groups]
    return groups


def split(groups: NDArray[np.int32], digests: Sequence[bytes]) -> Split:
    """Deal whole groups in the order of their digests.

    The result depends on content alone, not on names or order, and adding photos to a folder
    leaves most of the others on the side where they were.
    """
    members: dict[int, list[int]] = {}
    for position in sorted(range(len(digests)), key=digests.__getitem__):
        members.setdefault(int(groups[position]), []).append(position)
    if len(members) < MIN_GROUPS:
        raise InputError(
            f"the {len(digests)} readable photos show only {len(members)} different scenes, and "
            f"at least {MIN_GROUPS} are needed to train on some and measure on others"
        )
    # Small groups go first where there is too little else, so that neither side stays empty.
    largest = max(SHARE * len(digests) / 2, sorted(map(len, members.values()))[MIN_GROUPS // 2])
    dealt = Split([], [], [])
    quotas = [(dealt.held_out, MOST_HELD_OUT), (dealt.validation, MOST_VALIDATION)]
    sides = [(side, min(most, SHARE * len(digests))) for side, most in quotas]
    eligible = sum(len(group) <= largest for group in members.values())
    taken = [0, 0]
    # Hashed again, since a group's least digest is the smaller the larger the group is.
    for group in sorted(members.values(), key=lambda g: hashlib.sha256(digests[g[0]]).digest()):
        for number, (side, quota) in enumerate(sides):
            if len(group) <= largest and len(side) < quota and taken[number] < eligible // 3:
                side.extend(group)
                taken[number] += 1
                break
        else:
            dealt.train.extend(group)
    return dealt

"""Vectors drawn like CLIP's: photos and texts in separate cones that vary along different axes."""

import numpy as np

from clipdiet.runtime.encoder import unit


def draw(count, dim=64, kind="photo", seed=0):
    shape = np.random.default_rng([dim, kind == "text"])
    axes = np.linalg.qr(shape.standard_normal((dim, dim)))[0]
    spread = 1 / np.arange(1, dim + 1) ** (0.8 if kind == "text" else 0.4)
    noise = np.random.default_rng([seed, kind == "text", 1]).standard_normal((count, dim))
    return unit(2 * unit(shape.standard_normal(dim)) + (noise * spread) @ axes)


def exact_codes(codebook, count, seed=0):
    """Vectors that every implementation encodes alike, being far from any tie, with their codes."""
    vectors = draw(2 * count + 20, codebook.dim, seed=seed)
    codes, rng = codebook.encode(vectors), np.random.default_rng(seed)
    nudge = 1e-5 * rng.standard_normal(vectors.shape)
    firm = [(codebook.encode(vectors + sign * nudge) == codes).all(1) for sign in (1, -1)]
    return vectors[firm[0] & firm[1]][:count], codes[firm[0] & firm[1]][:count]

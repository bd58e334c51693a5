import numpy as np
import torch

from clipdiet.distill.codebook import codebook_loss, distill_codebook
from clipdiet.quant import train_classic_codebook
from clipdiet.quant.quantizer import ProductQuantizer
from clipdiet.runtime import Codebook
from tests.vectors import draw, exact_codes


def test_the_module_is_the_codebook(codebook):
    for book in (codebook, train_classic_codebook(draw(300), 8)):
        (vectors, codes), module = exact_codes(book, 100), ProductQuantizer(book)
        np.testing.assert_allclose(
            module(torch.tensor(vectors)).detach(), book.decode(codes), atol=1e-5
        )
        np.testing.assert_array_equal(module.to_codebook().encode(vectors), codes)


def test_gradients_reach_the_centroids_and_the_vectors(codebook):
    module, vectors = ProductQuantizer(codebook), torch.tensor(draw(200), requires_grad=True)
    codebook_loss(module(vectors), vectors.detach(), torch.tensor(draw(50, kind="text"))).backward()
    assert all(tensor.grad.abs().sum() > 0 for tensor in (vectors, *module.parameters()))


def test_distillation_lowers_the_ranking_loss_of_the_stored_codebook(codebook):
    vectors, queries = draw(500), draw(300, kind="text")
    tuned = Codebook.from_files(*distill_codebook(codebook, vectors, queries, steps=60).files)
    before, after = (
        codebook_loss(*map(torch.tensor, (book.decode(book.encode(vectors)), vectors, queries)))
        for book in (codebook, tuned)
    )
    assert after < 0.9 * before

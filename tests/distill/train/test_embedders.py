import numpy as np
import torch

from clipdiet.calibration.quantize import quantize
from clipdiet.data.disk_array import DiskArray
from clipdiet.distill.student.architectures import image_network
from clipdiet.distill.train.embedders import StreamEmbedder
from clipdiet.distill.train.feature_cache import cut_at
from clipdiet.quant.qat.network import pixel_input
from tests.operators import small_pixels


def test_the_stream_s_error_is_that_of_rounding_and_reaches_the_ranges(sample_photos, tmp_path):
    torch.manual_seed(0)
    network = image_network("vit_tiny_patch16_224", 64, 32, pretrained=False, depth=0.17)
    pixels, stream = small_pixels(sample_photos), cut_at(network.topology, 0.5)
    photos = DiskArray(tmp_path / "photos", "u1", pixels.shape[1:])
    exact = DiskArray(tmp_path / "exact", "f4", network.topology.shapes[stream])
    photos.append(pixels)
    with network.unrounded():
        exact.append(network.compute(pixel_input(pixels), [stream])[stream].numpy())
    embedder = StreamEmbedder(network, "pixels", photos, stream, exact)
    embedder(np.array([3, 1]))
    assert embedder.error < 1e-6

    with torch.no_grad():
        quantize(network, [pixel_input(pixels)])
    embedder(np.array([3, 1]))
    assert 1e-5 < embedder.error < 0.01
    embedder.error.backward()
    assert any(scale.grad for scale in network.log_scales.values())

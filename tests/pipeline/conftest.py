import numpy as np
import pytest
from PIL import Image

from clipdiet.distill.recipe import load_recipe
from tests.toy_teachers import untrained_teacher


@pytest.fixture(scope="session")
def toy_teacher(tmp_path_factory):
    config = {
        "embed_dim": 96,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 2},
        "text_cfg": {"width": 64, "heads": 2, "layers": 1},
    }
    return untrained_teacher(tmp_path_factory.mktemp("secret-teacher"), config)


@pytest.fixture(scope="session")
def quick(toy_teacher):
    stage = {"epochs": 2, "batch_size": 32}
    stages = dict.fromkeys(("head", "image", "tune", "retext"), stage | {"epochs": 1})
    stages |= dict(text={"epochs": 0.5, "batch_size": 512}, tune=stage, int8=stage)
    words = dict(vocabulary_words=2100, nouns=100)
    backbone = "mobilenetv4_conv_small.e2400_r224_in1k"  # Quicker than the preset's.
    return load_recipe(teacher=toy_teacher, backbone=backbone, image_size=32, **words, **stages)


@pytest.fixture(scope="session")
def patterns(tmp_path_factory):
    """120 unlike pictures with captions, a copy of one of them, and one broken file."""
    folder, rng, rows = tmp_path_factory.mktemp("secret-photos"), np.random.default_rng(0), []
    for i in range(120):
        cells = rng.integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(cells).resize((48, 40), Image.Resampling.NEAREST).save(folder / f"{i}.png")
        rows.append(f"{i}.png,secret pattern <b>number</b> {i}")
    (folder / "copy.png").write_bytes((folder / "0.png").read_bytes())
    (folder / "broken.jpg").write_text("no photo")
    (folder / "captions.csv").write_text("\n".join(["image,caption", *rows]))
    return folder

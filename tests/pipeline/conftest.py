import json

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from PIL import Image

from clipdiet.distill.recipe import load_recipe


@pytest.fixture(scope="session")
def toy_teacher(tmp_path_factory):
    """A real open_clip model of another shape, small and untrained, in a local folder."""
    folder = tmp_path_factory.mktemp("secret-teacher")
    config = {
        "embed_dim": 96,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1},
        "text_cfg": {"width": 64, "heads": 2, "layers": 1},
    }
    torch.manual_seed(0)
    weights = open_clip.CLIP(**config).state_dict()
    for name, weight in weights.items():  # As initialised, it would see all pictures as one.
        if name.startswith("visual.transformer") and weight.ndim == 2:
            weight *= 5
    safetensors.torch.save_file(weights, folder / "open_clip_model.safetensors")
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def quick(toy_teacher):
    stage = {"epochs": 2, "batch_size": 32}
    stages = dict(text={"epochs": 1, "batch_size": 512}, head=stage, tune=stage, int8=stage)
    return load_recipe(teacher=toy_teacher, image_size=32, vocabulary_words=2100, **stages)


@pytest.fixture(scope="session")
def patterns(tmp_path_factory):
    """120 unlike pictures with captions, a copy of one of them, and one broken file."""
    folder, rng, rows = tmp_path_factory.mktemp("secret-photos"), np.random.default_rng(0), []
    for i in range(120):
        cells = rng.integers(0, 256, (4, 4, 3), np.uint8)
        Image.fromarray(cells).resize((48, 40), Image.Resampling.NEAREST).save(folder / f"{i}.png")
        rows.append(f"{i}.png,secret pattern number {i}")
    (folder / "copy.png").write_bytes((folder / "0.png").read_bytes())
    (folder / "broken.jpg").write_text("no photo")
    (folder / "captions.csv").write_text("\n".join(["image,caption", *rows]))
    return folder

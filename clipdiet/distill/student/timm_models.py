"""Load a timm model, as a student's backbone or as a second teacher."""

from typing import Any

import timm

from clipdiet.errors import InputError


def load_timm(role: str, name: str, size: int, pretrained: bool = True, **options: Any) -> Any:
    """The model `name` for photos of `size`. `role` is what an error calls it."""
    try:
        config = timm.get_pretrained_cfg(name)
        if config and config.fixed_input_size:
            options["img_size"] = size
        return timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm, the hub and the file readers each have their own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{role} {name}: timm cannot load it ({reason})") from error


def timm_terms(name: str) -> str:
    """The terms that a timm model's weights come with."""
    config = timm.get_pretrained_cfg(name)
    licence = f"{config.license}. " if config and config.license else ""
    return licence + "The data it was trained on has its own."

from pathlib import Path
from typing import Annotated

from typer import Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, silence_followers


def command(
    data: options.Data,
    output: options.BundleOut,
    general: options.General = None,
    start: options.Start = "starter",
    texts: options.Texts = None,
    formats: options.Formats = None,
    device: options.Device = None,
    floor: options.Floor = 0.98,
    preset: options.Preset = None,
    recipe: options.RecipeFile = None,
    teacher: options.Teacher = None,
    backbone: options.Backbone = None,
    seed: options.Seed = None,
    run: Annotated[Path | None, Option(help="The run's folder. OUTPUT.run by default.")] = None,
    json: options.Json = False,
) -> None:
    """Distil, calibrate, export and verify: from photos to a bundle. Resumes if it was stopped."""
    silence_followers()
    with running(json):
        from clipdiet.distill.recipe import load_recipe
        from clipdiet.pipeline.build import build

        settings = load_recipe(recipe, preset=preset, teacher=teacher, backbone=backbone, seed=seed)
        built = build(
            data,
            output,
            general=general or (),
            start=start,
            texts=texts,
            recipe=settings,
            formats=formats,
            device=device,
            floor=floor,
            run=run,
        )
    if json:
        return print_json(built)
    tables.skipped(built.skipped)
    tables.exported(built)

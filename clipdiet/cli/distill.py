from pathlib import Path
from typing import Annotated

from typer import Option

from clipdiet.cli import options, tables
from clipdiet.cli.console import print_json, running, say, silence_followers


def command(
    data: options.Data,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")],
    general: options.General = None,
    start: options.Start = "starter",
    texts: options.Texts = None,
    preset: options.Preset = None,
    recipe: options.RecipeFile = None,
    teacher: options.Teacher = None,
    backbone: options.Backbone = None,
    seed: options.Seed = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Train a student, or adapt one without forgetting. Resumes if it was stopped."""
    silence_followers()
    with running(json):
        from clipdiet.distill.recipe import load_recipe
        from clipdiet.pipeline.distill import distill

        settings = load_recipe(recipe, preset=preset, teacher=teacher, backbone=backbone, seed=seed)
        result = distill(
            data,
            output,
            general=general or (),
            start=start,
            texts=texts,
            recipe=settings,
            device=device,
        )
    if json:
        return print_json(result)
    tables.skipped(result.skipped)
    tables.figures(result.figures)
    tables.changes(result.gain, result.forgetting)
    for note in (*result.notes, *result.advice):
        say(note)
    say(f"Trained on {result.photos.train} photos. The run is in {output}.")

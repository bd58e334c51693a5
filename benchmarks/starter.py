"""Train a student from its backbone, on all the general training data.

`tiny` is the starter. With --install the student replaces its preset's in the package, if that is
measurably worse on the run's held-out photos.
"""

from dataclasses import replace
from pathlib import Path

from embeddings import WORK, arguments
from training_data import photo_folders, write_texts

from clipdiet.cli.console import running
from clipdiet.distill.recipe import load_recipe
from clipdiet.export.bundle import Contents, record, write_bundle
from clipdiet.pipeline.distill import distill
from clipdiet.pipeline.export import export
from clipdiet.runs.folder import Run
from clipdiet.runtime import Model
from clipdiet.runtime.bundle import IN_PACKAGE, MANIFEST_FILE, Bundle
from clipdiet.storage import replacing_folder, write_record

SENTENCES = {"tiny": (72_500, 41_000), "small": (0, 5000)}
"""How many of Flickr30k's sentences each takes, and how many of the others."""


def install(run: Path, folder: Path) -> None:
    """Put the run's student in the package: a bundle without the files of any format."""
    formats = "onnx", "tflite"
    exported = Bundle.open(export(run, run.with_suffix(""), formats).bundle)
    with replacing_folder(folder) as fresh:
        bundle = write_bundle(fresh, Contents.read(exported), ())
        manifest = record(bundle, exported.manifest.figures, ())
        write_record(fresh / MANIFEST_FILE, replace(manifest, formats=formats))


def is_better(run: Run, shipped: Path) -> bool:
    held_out = run.held_out_set()
    new, old = (held_out.embed(Model.load(model)) for model in (run.student_folder, shipped))
    print(held_out.only_held_out().figures("shipped", held_out.held_out_part(old)))
    return held_out.prefers(new, old)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--preset", choices=SENTENCES, default="tiny")
    parser.add_argument("--install", action="store_true")
    options, here = parser.parse_args(), Path(__file__).parent
    preset = options.preset
    recipe = load_recipe(here / f"{preset}.toml")
    credits = load_recipe(here / "credits.toml").credits
    used = [x for x in credits if SENTENCES[preset][0] or "Flickr30k" not in x.name]
    recipe = replace(recipe, credits=tuple(used))
    texts = write_texts(options.data, WORK / f"{preset}.txt", *SENTENCES[preset], recipe.nouns)
    run = WORK / f"{preset}.run"
    with running(as_json=False):
        result = distill(photo_folders(options.data), run, start=None, texts=texts, recipe=recipe)
        print(*result.figures, sep="\n")
        shipped = IN_PACKAGE[preset]
        better = is_better(Run.open(run), shipped)
        if options.install and better:
            install(run, shipped)
        print("It is better than the shipped one." if better else "It is no measurable gain.")


if __name__ == "__main__":
    main()

"""Train the starter: a `tiny` student from the backbone, on all the general training data.

It prints the figures of the new model beside those of the one that ships, on the new run's held-out
photos. With --install it replaces clipdiet/starter, if it is measurably better.
"""

import gzip
from pathlib import Path

from embeddings import WORK, arguments
from timm.data import ImageNetInfo

from clipdiet.cli.console import running
from clipdiet.data.folders import spread
from clipdiet.data.prompts import prompt
from clipdiet.distill.recipe import load_recipe
from clipdiet.pipeline.distill import distill
from clipdiet.pipeline.export import export
from clipdiet.pipeline.run import Run
from clipdiet.runtime import Model
from clipdiet.runtime.manifest import STARTER

PHOTOS = ("flickr8k/train", "caltech101/train", "variety")


def sentences(data: Path) -> list[str]:
    """As many as two cores can afford. The file's last 40,000 are the least like Flickr8k's."""
    lines = gzip.decompress((data / "sentences.txt.gz").read_bytes()).decode().splitlines()
    names = ImageNetInfo("imagenet-22k").label_descriptions()
    nouns = [name.partition(",")[0].lower() for name in spread(names, 9000)]
    return [*spread(lines[-40_000:], 20_000), *(prompt(noun, i) for i, noun in enumerate(nouns))]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--install", action="store_true")
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    texts, run = WORK / "sentences.txt", WORK / "starter.run"
    texts.write_text("\n".join(sentences(options.data)), "utf-8")
    recipe = load_recipe(Path(__file__).with_suffix(".toml"))
    with running(as_json=False):
        folders = [options.data / name for name in PHOTOS]
        print(*distill(folders, run, start=None, texts=texts, recipe=recipe).figures, sep="\n")
        better, probe = True, Run.open(run).probe()
        if STARTER.exists():
            new, old = (
                probe.embed(Model.load(m)) for m in (Run.open(run).student().folder, STARTER)
            )
            print(probe.only_held_out().figures("shipped", probe.held_out_part(old)))
            better = probe.prefers(new, old)
        if options.install and better:
            export(run, STARTER, ["onnx", "tflite"])
        print("It is better than the shipped one." if better else "It is no measurable gain.")


if __name__ == "__main__":
    main()

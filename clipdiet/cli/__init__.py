"""The `clipdiet` command. Each file here is one command: parse, call, print."""

import typer

from clipdiet.cli import (
    build,
    calibrate,
    demo,
    distill,
    embed,
    evaluate,
    export,
    index,
    search,
    verify,
)

app = typer.Typer(
    help="CLIP for phones and small boards: distil to INT8, export three formats, search offline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (build, distill, calibrate, export, verify, evaluate, embed, index, search, demo):
    name = module.__name__.rpartition(".")[2]
    app.command("eval" if module is evaluate else name)(module.command)


def main() -> None:
    app(prog_name="clipdiet")
